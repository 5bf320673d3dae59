"""The short way through a pickle gives what the long way gives."""

import pickle
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fr_agent.dumps import pickle_guard
from fr_agent.dumps.decode import decode
from fr_agent.dumps.dialects import Entry, checked
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.errors import DumpError
from fr_agent.sources.dump_files.rank_dump import reduce_dump
from fr_agent.sources.dump_files.settled import DumpLog
from simulator import faulty, torch_pickle
from tests.builders import dump, entry


def entries(read, data):
    try:
        found = checked(read(data).get("entries", []), list[Entry])
    except DumpError:
        return "refused"
    return sorted(found, key=lambda each: each.record_id)


def skipped(data):
    return sum(isinstance(each, Entry) for each in decode_quickly(data)["entries"])


each_pickler = pytest.mark.parametrize("write", [torch_pickle, pickle.dumps])


def loop(write=torch_pickle, **last):
    listed = [entry(n, n + 1, duration_ms=n / 7) for n in range(250, 262)]
    listed[-2] |= last
    return write(dump(listed))


def varying(sizes, write):
    listed = [
        entry(n, n + 1) | {"input_sizes": inputs, "output_sizes": outputs}
        for n, (inputs, outputs) in enumerate(zip(sizes, reversed(sizes), strict=True), 300)
    ]
    return write(dump(listed))


@cache
def simulated(seed):
    return list(faulty(seed).dumps.values())[:3]


@pytest.mark.parametrize("seed", range(20))
def test_simulated_dumps(seed):
    for raw in simulated(seed):
        for data in torch_pickle(raw), pickle.dumps(raw):
            assert entries(decode_quickly, data) == entries(decode, data) != "refused"


def reduced_both_ways(raw, monkeypatch):
    short = reduce_dump(0, raw)
    with monkeypatch.context() as patch:
        patch.setattr(DumpLog, "take_settled", lambda *_: 0)
        return short, reduce_dump(0, raw)


@pytest.mark.parametrize("seed", range(20))
def test_settled_collectives_reduce_as_their_records_would(seed, monkeypatch):
    for raw in simulated(seed):
        short, long = reduced_both_ways(raw, monkeypatch)
        assert short == long


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "gloo"])
@pytest.mark.parametrize("at", [0, 3, 5])
@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"record_id": 4},
        {"collective_seq_id": 2},
        {"state": "scheduled"},
        {"retired": False},
        {"duration_ms": 2.5},
        {"profiling_name": "nccl:send 0->1"},
        {"profiling_name": "nccl:coalesced", "input_sizes": [], "collective_seq_id": 3},
    ],
    ids=str,
)
def test_an_odd_entry_among_settled_ones(backend, at, odd, monkeypatch):
    name = f"{backend}:all_reduce"
    listed = [entry(n, n + 1, name, time_discovered_completed_ns=1002) for n in range(6)]
    listed[at] |= odd
    short, long = reduced_both_ways(dump(listed), monkeypatch)
    assert short == long


def test_a_loop_is_read_the_short_way():
    assert skipped(loop()) == 12


STACK = [{"name": f"f{n}", "filename": "/srv/" * 20, "line": n} for n in range(3)]
STACKS = {
    "one list": lambda: STACK,
    "shared frames": STACK.copy,
    "own frames": lambda: [dict(frame) for frame in STACK],
    "own text": lambda: [frame | {"filename": frame["filename"].upper()} for frame in STACK],
}


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_pythons_pickle_with_stacks_opens_within_the_guards_limit(stack, monkeypatch):
    listed = [
        {"frames": stack()} | entry(n, n + 1, time_created_ns=10**18 + n) for n in range(1100)
    ]
    raw = {"long text": "x" * 70_000} | dump(listed)
    # At ten steps an entry, the real limit is enough for the largest pickle that is read.
    monkeypatch.setattr(pickle_guard, "MAX_STEPS", 10 * len(listed))
    assert decode_quickly(pickle.dumps(raw)) == raw


def test_an_entry_that_another_part_refers_to_is_not_lost():
    raw = pickle.loads(loop(pickle.dumps))
    for shared in raw["entries"][9], raw["entries"][9]["input_sizes"]:
        assert decode_quickly(pickle.dumps(raw | {"also": shared}))["also"] == shared
        data = pickle.dumps(raw | {"entries": [*raw["entries"], shared]})
        assert entries(decode_quickly, data) == entries(decode, data)


def test_entries_elsewhere_and_code_are_not_taken_in():
    raw = pickle.loads(loop(pickle.dumps))
    moved = raw | {"entries": raw["entries"][:1], "old": raw["entries"][1:]}
    assert decode_quickly(pickle.dumps(moved)) == moved
    with pytest.raises(DumpError, match="asks to run code"):
        decode_quickly(loop(pickle.dumps, thread_id=len))


@each_pickler
@given(
    st.sampled_from(
        ["record_id", "collective_seq_id", "time_created_ns", "duration_ms", "retired"]
    ),
    st.integers(-(2**63), 2**63 - 1) | st.floats() | st.just(int.from_bytes(b"u}(", "little")),
)
def test_any_number_in_any_field(write, field, value):
    data = loop(write, **{field: value})
    assert entries(decode_quickly, data) == entries(decode, data)


DIMENSIONS = st.sampled_from([-2, 0, 1, 101, 256, 0x7D75, 70_000, 0x287D75, 1 << 40])


@each_pickler
@given(st.lists(st.lists(st.lists(DIMENSIONS, max_size=2), max_size=2), min_size=8, max_size=40))
def test_any_sizes(write, sizes):
    data = varying(sizes, write)
    assert entries(decode_quickly, data) == entries(decode, data) != "refused"


@each_pickler
@given(st.integers(0, 9999), st.integers(0, 255))
def test_any_damaged_byte(write, at, byte):
    data = bytearray(loop(write))
    data[at % len(data)] = byte
    assert entries(decode_quickly, bytes(data)) == entries(decode, bytes(data))

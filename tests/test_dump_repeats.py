"""The short way through a torch pickle gives what the long way gives."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fr_agent.dumps.decode import decode
from fr_agent.dumps.dialects import Entry, checked
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.errors import DumpError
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


def loop(**last):
    listed = [entry(n, n + 1, duration_ms=n / 7) for n in range(250, 262)]
    listed[-2] |= last
    return torch_pickle(dump(listed))


def varying(sizes):
    listed = [
        entry(n, n + 1) | {"input_sizes": inputs, "output_sizes": outputs}
        for n, (inputs, outputs) in enumerate(zip(sizes, reversed(sizes), strict=True), 300)
    ]
    return torch_pickle(dump(listed))


@pytest.mark.parametrize("seed", range(20))
def test_simulated_dumps(seed):
    for raw in list(faulty(seed).dumps.values())[:3]:
        data = torch_pickle(raw)
        assert entries(decode_quickly, data) == entries(decode, data) != "refused"


def test_a_loop_is_read_the_short_way():
    assert skipped(loop()) == 12


@given(
    st.sampled_from(
        ["record_id", "collective_seq_id", "time_created_ns", "duration_ms", "retired"]
    ),
    st.integers(-(2**63), 2**63 - 1) | st.floats() | st.just(int.from_bytes(b"u}(", "little")),
)
def test_any_number_in_any_field(field, value):
    data = loop(**{field: value})
    assert entries(decode_quickly, data) == entries(decode, data)


DIMENSIONS = st.sampled_from([-2, 0, 1, 101, 256, 0x7D75, 70_000, 0x287D75, 1 << 40])


@given(st.lists(st.lists(st.lists(DIMENSIONS, max_size=2), max_size=2), min_size=8, max_size=40))
def test_any_sizes(sizes):
    data = varying(sizes)
    assert entries(decode_quickly, data) == entries(decode, data) != "refused"


@given(st.integers(0, len(loop()) - 1), st.integers(0, 255))
def test_any_damaged_byte(at, byte):
    data = bytearray(loop())
    data[at] = byte
    assert entries(decode_quickly, bytes(data)) == entries(decode, bytes(data))

"""Decoding dumps: every form that people have, and refusals of everything unsafe."""

import gc
import gzip
import json
import pickle
import tracemalloc

import pytest

from fr_agent.dumps import decode as decoding
from fr_agent.dumps import pickle_guard
from fr_agent.dumps.decode import decode
from fr_agent.errors import DumpError
from tests.dump_folders import small_dump


def holding(opcodes):
    """A pickle of a dict with one value."""
    return b"\x80\x04}\x8c\x01k" + opcodes + b"s."


@pytest.mark.parametrize("protocol", [2, 4])
def test_tuples_of_strings_first_seen_late_still_load(protocol):
    dump = small_dump(200)
    name = dump["entries"][-1]["process_group"][0]
    dump["entries"].append({"process_group": (name, name), 7: 1.5})
    assert decode(pickle.dumps(dump, protocol)) == dump


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_json_loads_as_editors_and_shells_save_it(encoding):
    text = (
        "\r\n"
        + json.dumps(small_dump(), indent=4, ensure_ascii=False).replace("\n", "\r\n")
        + "\r\n"
    )
    assert decode(text.encode(encoding)) == json.loads(text)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(small_dump(), 2),
        pickle.dumps(small_dump(), 4),
        json.dumps(small_dump(), ensure_ascii=False).encode(),
        json.dumps(small_dump()).encode("utf-16"),
        gzip.compress(pickle.dumps(small_dump()), mtime=0),
    ],
    ids=["pickle 2", "pickle 4", "json", "utf-16", "gzip"],
)
def test_a_dump_cut_anywhere_is_called_truncated(data):
    for length in range(4, len(data)):
        with pytest.raises(DumpError, match="truncated"):
            decode(data[:length])


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_cannot_run_code(tmp_path, protocol):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    with pytest.raises(DumpError, match="asks to run code"):
        decode(pickle.dumps({**small_dump(200), "extra": Payload()}, protocol))
    assert not marker.exists()


def test_globals_are_refused_even_without_the_guard(monkeypatch):
    monkeypatch.setattr(pickle_guard, "check", lambda data: None)
    with pytest.raises(DumpError, match="asks to run code"):
        decode(pickle.dumps({"f": len}))


def test_an_opcode_across_a_frames_end_hides_nothing_from_the_guard():
    frame = b"\x95" + (6).to_bytes(8, "little")
    assert decode(b"\x80\x04" + frame + b"}\x8c\x01kJ\x01\0\0\0s.") == {"k": 1}


def doubled(kind, times):
    value = kind()
    for _ in range(times):
        value = kind([value, value])
    return value


def cyclic():
    entries = []
    entries.append(entries)
    return {"entries": entries}


def tuples_chained_through_entries(slot_of):
    """Ordinary-looking entries, each with a tuple that holds the one before it twice."""
    data = b"\x80\x04}\x8c\x01k\x94](" + b"\x8c\x01a\x94" * 255
    previous = b"h\x00"
    for step in range(200):
        put, get = slot_of(step)
        data += b"}\x94(h\x00" + previous * 2 + b"\x86" + put + b"u"
        previous = get
    return data + b"es" + previous + b"Ns."


REFUSED = {
    "empty": (b"", "empty"),
    "empty gzip": (gzip.compress(b""), "empty"),
    "text": (b"step 1 loss 0.3\n", "neither"),
    "text pickle": (pickle.dumps({}, 0), "neither"),
    "list": (pickle.dumps([1]), "holds a list"),
    "two pickles": (pickle.dumps({}) * 2, "other data follows"),
    "two JSON objects": (b"{}{}", "malformed"),
    "latin-1": ('{"a": "größe"}'.encode("latin-1"), "(?i)valid utf-8"),
    "bad checksum": (gzip.compress(b"{}")[:-8] + bytes(8), "gzip stream is damaged"),
    "memo slot": (holding(b"]r\xff\xff\xff\x7f"), "absurd amount of memory"),
    "memo slot as text": (holding(b"]p2000000000\n"), "uses PUT"),
    "memo slot in an entry": (
        tuples_chained_through_entries(lambda step: (b"r\0\0\0\x7f", b"h\x00")),
        "absurd amount of memory",
    ),
    "memo slots in a run": (holding(b"N" + b"\x94" * 3_000_000), "absurd amount of memory"),
    "tuples through runs": (
        holding(
            b")"
            + b"".join(
                b"\x94" * 300 + b"j" + (300 * step + 299).to_bytes(4, "little") + b"\x86"
                for step in range(60)
            )
        ),
        "absurd amount of memory",
    ),
    "unset memo slot": (holding(b"h\x07"), "damaged"),
    "bytes length": (holding(b"\x8e" + (1 << 40).to_bytes(8, "little")), "truncated"),
    "bytearray length": (holding(b"\x96" + (1 << 40).to_bytes(8, "little")), "BYTEARRAY8"),
    "frame length": (b"\x80\x04\x95" + b"\xff" * 8 + b"}.", "truncated"),
    "long number": (pickle.dumps({"k": 1 << 1000}), "number of more than"),
    "deep tuple key": (b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.", "tuple nested too deeply"),
    "shared tuples": (pickle.dumps({"k": doubled(tuple, 60)}), "tuple nested too deeply"),
    "tuples through long slots": (
        tuples_chained_through_entries(
            lambda step: (b"\x94", b"j" + (257 + 2 * step).to_bytes(4, "little"))
        ),
        "tuple nested too deeply",
    ),
    "tuples through a short slot": (
        tuples_chained_through_entries(lambda step: (b"r\x05\0\0\0", b"h\x05")),
        "tuple nested too deeply",
    ),
    "number keys": (pickle.dumps(dict.fromkeys(range(5000))), "keys that are not text"),
    "shared lists": (pickle.dumps({"k": [[[0] * 1000] * 1000] * 1000}), "expands to more than"),
    "cycle": (pickle.dumps(cyclic()), "nested more than"),
    "deep lists": (holding(b"]" * 20_000 + b"a" * 19_999), "nested more than"),
    "deep marked lists": (holding(b"](" * 40 + b"e" * 40), "nested more than"),
    "deep marked dicts": (
        b"\x80\x02" + b"}(\x8c\x01k" * 40 + b"N" + b"u" * 40 + b".",
        "nested more than",
    ),
    "marked cycle": (b"\x80\x02}(\x8c\x01k]q\x00(h\x00eu.", "nested more than"),
    "deep JSON": (b'{"k":' + b"[" * 100_000, "nested more than"),
    "many lists": (holding(b"](" + b"]" * 3_000_000 + b"e"), "lists and dicts"),
    "many JSON lists": (b'{"k":[' + b"[]," * 3_000_000 + b"0]}", "lists and dicts"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_with_its_cause_and_little_memory(name):
    data, cause = REFUSED[name]
    tracemalloc.start()
    try:
        with pytest.raises(DumpError, match=cause):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert gc.isenabled()


def test_a_gzip_bomb_is_expanded_no_further_than_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_DUMP_BYTES", 1 << 20)
    bomb = gzip.compress(b"{") + gzip.compress(b" " * (1 << 20)) * 500
    tracemalloc.start()
    try:
        with pytest.raises(DumpError, match="decompressed dump is larger than the limit of 1 MiB"):
            decode(bomb)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_guard_gives_up_on_endless_odd_items(monkeypatch):
    monkeypatch.setattr(pickle_guard, "MAX_STEPS", 1000)
    with pytest.raises(DumpError, match="more than 1,000 items"):
        decode(pickle.dumps({"k": [None] * 2000}))

"""Reads a torch pickle without unpickling the entries that repeat another but for its numbers.

A training loop has a few kinds of entry. One of each stays in the pickle and goes through `decode`
with all its checks. The rest are cut out, and nothing but their numbers is ever read.
"""

import math
import re
import struct
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple

from fr_agent.dumps.decode import MAX_PICKLE_BYTES, decode
from fr_agent.dumps.dialects import Entry, checked
from fr_agent.dumps.pickle_guard import TORCH_ENTRY, TORCH_VALUE
from fr_agent.errors import DumpError

_START = b"\x80\x02}("
_BETWEEN = b"u}("
_SHORTEST, _LONGEST = 80, 1024  # bytes of an entry
_MAX_MISSES = 300  # in a row, after which the rest is unlikely to repeat either
_MAX_LAYOUTS = 4  # of one length
_PAIR = re.compile(rb"(?:h.|j....)(%s)" % TORCH_VALUE, re.DOTALL | re.VERBOSE)
_NUMBERS = {b"K": "B", b"M": "H", b"J": "i", b"\x8a": "q", b"G": "8s"}
_DOUBLE = struct.Struct(">d")

_Row = tuple[Any, ...]  # an entry's bytes: what lies between its numbers, and they, in turn


class _Irregular(Exception):
    """The dump is not as torch writes them, and has to be read the long way."""


class _Layout:
    """Where an entry's numbers lie."""

    def __init__(self, entry: bytes) -> None:
        self.pairs: list[int] = []  # for each number, which key it belongs to
        self.floats: set[int] = set()
        form, end = "<", 0
        for index, pair in enumerate(_PAIR.finditer(entry, 2)):
            if code := _NUMBERS.get(pair[1][:1]):
                form += f"{pair.end() - struct.calcsize(code) - end}s{code}"
                self.floats |= {index} if code == "8s" else set()
                self.pairs.append(index)
                end = pair.end()
        self.unpack = struct.Struct(f"{form}{len(entry) - end}s").unpack_from
        self.kinds: dict[_Row, list[_Row]] = {}  # the first of each list stays in the pickle


def _cut(data: bytes) -> tuple[bytes, list[_Layout]]:
    layouts: dict[int, list[_Layout]] = {}
    kept, kept_from, find, misses = [], 0, data.find, 0
    end = find(_BETWEEN) + 1
    while (at := end) and misses < _MAX_MISSES and (end := find(_BETWEEN, at) + 1):
        alike = layouts.get(end - at, ())
        for layout in alike:
            row = layout.unpack(data, at)
            if rows := layout.kinds.get(row[::2]):
                rows.append(row)
                if kept_from < at:
                    kept.append(data[kept_from:at])
                kept_from, misses = end, 0
                break
        else:
            misses += 1
            if _SHORTEST <= end - at <= _LONGEST and TORCH_ENTRY.fullmatch(data, at, end):
                _learn(data[at:end], layouts.setdefault(end - at, []))
    return b"".join([*kept, data[kept_from:]]), [one for ones in layouts.values() for one in ones]


def _learn(entry: bytes, alike: list[_Layout]) -> None:
    for layout in alike:
        row, model = layout.unpack(entry), next(iter(layout.kinds))
        # Sizes and names may differ, but each number has the same key and opcode before it.
        if all(ours[-3:] == theirs[-3:] for ours, theirs in zip(row[::2], model, strict=True)):
            layout.kinds[row[::2]] = [row]
            return
    if len(alike) < _MAX_LAYOUTS:
        alike.append(layout := _Layout(entry))
        row = layout.unpack(entry)
        layout.kinds[row[::2]] = [row]


def _expand(layout: _Layout, rows: list[_Row], first: dict[str, Any], model: Entry) -> list[Entry]:
    keys = list(first)
    columns: list[_Row] = list(zip(*rows, strict=True))[1::2]
    fields: list[Any] = [[value] * len(rows) for value in astuple(model)]
    least, most = dict(first), dict(first)
    for index, column in zip(layout.pairs, columns, strict=True):
        if index in layout.floats:
            column = tuple(_DOUBLE.unpack(value)[0] for value in column)
        key = keys[index]
        if first[key] != column[0] or (index in layout.floats and math.isnan(sum(column))):
            raise _Irregular
        if key in Entry.__struct_fields__:
            if type(getattr(model, key)) is not type(column[0]):
                raise _Irregular
            fields[Entry.__struct_fields__.index(key)] = column
            least[key], most[key] = min(column), max(column)
    checked([least, most], list[Entry])  # each field's limits are a range
    return list(map(Entry, *fields))


def decode_quickly(data: bytes) -> dict[str, Any]:
    """As `decode`, but `entries` may already hold Entry objects, in order of id."""
    if not data.startswith(_START) or len(data) > MAX_PICKLE_BYTES:
        return decode(data)
    rest, layouts = _cut(data)
    if len(rest) == len(data):
        return decode(data)
    try:
        dump = decode(rest)
        listed = checked(dump.get("entries"), list[dict[str, Any]])
        entries = checked(listed, list[Entry])
        places = {entry.record_id: at for at, entry in enumerate(entries)}
        for layout in layouts:
            for rows in layout.kinds.values():
                if len(rows) > 1:
                    at = places.pop(rows[0][1])
                    entries += _expand(layout, rows, listed[at], entries[at])[1:]
    except (DumpError, LookupError, _Irregular):
        return decode(data)
    return dump | {"entries": sorted(entries, key=attrgetter("record_id"))}

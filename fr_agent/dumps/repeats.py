"""Reads torch's pickles without unpickling the entries that repeat another but for its numbers.

A training loop has a few kinds of entry. One of each stays in the pickle and goes through `decode`
with all its checks. The rest are cut out, and nothing but their numbers is ever read.
"""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import filterfalse, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import astuple

from fr_agent.dumps.decode import MAX_PICKLE_BYTES, decode
from fr_agent.dumps.dialects import Entry, checked
from fr_agent.dumps.pickle_guard import TORCH_ENTRY, TORCH_VALUE
from fr_agent.errors import DumpError

_START = b"\x80\x02}("
_ENTRY_START, _ENTRY_END = b"}(", b"u"
_BETWEEN = _ENTRY_END + _ENTRY_START
_SHORTEST, _LONGEST = 72, 1024  # bytes of an entry
_FEWEST = 3  # of a kind, below which unpickling them is quicker
_PAIR = re.compile(rb"(?:h.|j....)(%s)" % TORCH_VALUE, re.DOTALL | re.VERBOSE)
_NUMBERS = {b"K": "B", b"M": "H", b"J": "i", b"\x8a": "q", b"G": "d"}

Numbers = list[tuple[int, int, str]]  # which pair of the entry, the offset, and a struct code


class _Irregular(Exception):
    """The dump is not as torch writes them, and has to be read the long way."""


class _Kind(NamedTuple):
    """Pieces that differ only in their numbers. The first stays in the pickle."""

    places: list[int]
    numbers: Numbers


@lru_cache(maxsize=512)  # the ranks of a job have the same kinds
def _scan(piece: bytes) -> Numbers | None:
    """Where a piece's numbers lie. None unless it is a whole entry, but for its two ends."""
    if not TORCH_ENTRY.fullmatch(_ENTRY_START + piece + _ENTRY_END):
        return None
    return [
        (index, pair.end() - struct.calcsize(code), code)
        for index, pair in enumerate(_PAIR.finditer(piece))
        if (code := _NUMBERS.get(pair[1][:1]))
    ]


def _alike(pieces: list[bytes], places: list[int], numbers: Numbers) -> dict[bytes, list[int]]:
    """Groups pieces of one length by their bytes outside `numbers`, blanking whole columns."""
    length, zeros = len(pieces[places[0]]), bytearray(len(places))
    table = bytearray().join(map(pieces.__getitem__, places))
    for _, start, code in numbers:
        for offset in range(start, start + struct.calcsize(code)):
            table[offset::length] = zeros
    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for at, (rest,) in zip(places, struct.iter_unpack(f"{length}s", table), strict=True):
        groups[rest].append(at)
    return groups


def _kinds_of_one_length(pieces: list[bytes], left: list[int]) -> Iterator[_Kind]:
    """Their numbers may lie in several ways, which a few samples show."""
    tried: list[Numbers] = []
    for share in (0.5, 0.99, 0.25, 0.75, 0):
        if len(left) < _FEWEST:
            return
        numbers = _scan(pieces[left[int(share * len(left))]])
        if numbers is None or numbers in tried:
            continue
        tried.append(numbers)
        groups, left = _alike(pieces, left, numbers), []
        for blanked, group in groups.items():
            # If just its numbers were blanked, it reads the same with any others in their place.
            if len(group) >= _FEWEST and _scan(blanked) == numbers:
                yield _Kind(group, numbers)
            else:
                left += group
        left.sort()


def _kinds(pieces: list[bytes]) -> list[_Kind]:
    """`pieces` is the pickle, split between its entries."""
    by_length: defaultdict[int, list[int]] = defaultdict(list)
    for at, length in enumerate(map(len, pieces[1:-1]), 1):
        by_length[length].append(at)
    return [
        kind
        for length, places in by_length.items()
        if _SHORTEST <= length <= _LONGEST
        for kind in _kinds_of_one_length(pieces, places)
    ]


def _decode_rest(pieces: list[bytes], kinds: list[_Kind]) -> dict[str, Any]:
    """The dump without the entries that repeat."""
    repeats = set[int]().union(*(kind.places[1:] for kind in kinds))
    kept = filterfalse(repeats.__contains__, range(len(pieces)))
    return decode(_BETWEEN.join(map(pieces.__getitem__, kept)))


def _columns(pieces: list[bytes], kind: _Kind) -> Iterator[tuple[Any, ...]]:
    form, end = "<", 0
    for _, at, code in kind.numbers:
        form += f"{at - end}x{'8s' if code == 'd' else code}"
        end = at + struct.calcsize(code)
    form += f"{len(pieces[kind.places[0]]) - end}x"
    rows = struct.iter_unpack(form, b"".join(map(pieces.__getitem__, kind.places)))
    for (_, _, code), column in zip(kind.numbers, zip(*rows, strict=True), strict=True):
        if code == "d":
            floats = struct.unpack(f">{len(column)}d", b"".join(column))
            if math.isnan(sum(floats)):
                raise _Irregular
            yield floats
        else:
            yield column


def _expand(
    columns: dict[int, tuple[Any, ...]], first: dict[str, Any], model: Entry
) -> Iterator[Entry]:
    keys = list(first)
    fields: list[Iterable[Any]] = list(map(repeat, astuple(model)))
    least, most = dict(first), dict(first)
    for index, column in columns.items():
        key = keys[index]
        if first[key] != column[0]:
            raise _Irregular
        if key in Entry.__struct_fields__ and column.count(column[0]) < len(column):
            if type(getattr(model, key)) is not type(column[0]):
                raise _Irregular
            fields[Entry.__struct_fields__.index(key)] = column[1:]
            ordered = sorted(column)  # one pass, since most rise
            least[key], most[key] = ordered[0], ordered[-1]
    if isinstance(fields[0], repeat):
        raise _Irregular  # they all have one id
    checked([least, most], list[Entry])  # each field's limits are a range
    return map(Entry, *fields)


def _decode_repeats(data: bytes) -> dict[str, Any]:
    pieces = data.split(_BETWEEN, len(data) // _SHORTEST)
    if not (kinds := _kinds(pieces)):
        raise _Irregular
    dump = _decode_rest(pieces, kinds)
    listed = checked(dump.get("entries"), list[dict[str, Any]])
    entries = checked(listed, list[Entry])
    places = {entry.record_id: at for at, entry in enumerate(entries)}
    if len(places) < len(entries):
        raise _Irregular
    id_pair = list(listed[-1]).index("record_id")
    for kind in kinds:
        pairs = (pair for pair, _, _ in kind.numbers)
        columns = dict(zip(pairs, _columns(pieces, kind), strict=True))
        at = places.pop(columns[id_pair][0])
        entries += _expand(columns, listed[at], entries[at])
    return dump | {"entries": sorted(entries, key=attrgetter("record_id"))}


def decode_quickly(data: bytes) -> dict[str, Any]:
    """As `decode`, but `entries` may already hold Entry objects, in order of id."""
    if len(data) > MAX_PICKLE_BYTES or not data.startswith(_START):
        return decode(data)
    try:
        return _decode_repeats(data)
    except (DumpError, LookupError, _Irregular):
        return decode(data)

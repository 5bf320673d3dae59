"""Reads a pickle without unpickling the entries that repeat another but for its numbers.

A training loop has a few kinds of entry. One of each stays in the pickle and goes through `decode`
with all its checks. The rest are cut out, and nothing but their numbers is ever read.
"""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import filterfalse, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import astuple

from fr_agent.dumps import python_pickles
from fr_agent.dumps.decode import MAX_PICKLE_BYTES, decode
from fr_agent.dumps.dialects import Entry, checked
from fr_agent.dumps.pickle_guard import TORCH_ENTRY, TORCH_VALUE
from fr_agent.dumps.python_pickles import Numbers
from fr_agent.errors import DumpError

_TORCH_START = b"\x80\x02}("
_TORCH_BETWEEN = b"u}("
_SHORTEST, _LONGEST_TORCH, _LONGEST = 72, 1024, 16384  # bytes of an entry
_FEWEST = 3  # of a kind, below which unpickling them is quicker
_PAIR = re.compile(rb"(?:h.|j....)(%s)" % TORCH_VALUE, re.DOTALL | re.VERBOSE)
_NUMBERS = {b"K": "B", b"M": "H", b"J": "i", b"\x8a": "q", b"G": "d"}

# Where a piece's numbers lie, and how many memo slots it fills. None unless it is a whole entry.
_Scan = Callable[[bytes], tuple[Numbers, int] | None]


class _Irregular(Exception):
    """The dump is not as torch or Python writes them, and has to be read the long way."""


class _Kind(NamedTuple):
    """Pieces that differ only in their numbers. The first stays in the pickle."""

    places: list[int]
    numbers: Numbers
    slots: int


def _scan_torch(entry: bytes) -> tuple[Numbers, int] | None:
    if len(entry) > _LONGEST_TORCH or not TORCH_ENTRY.fullmatch(entry):
        return None
    return [
        (index, pair.end() - struct.calcsize(code), code)
        for index, pair in enumerate(_PAIR.finditer(entry, 2))
        if (code := _NUMBERS.get(pair[1][:1]))
    ], 0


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


def _kinds_of_one_length(pieces: list[bytes], left: list[int], scan: _Scan) -> Iterator[_Kind]:
    """Their numbers may lie in several ways, which a few samples show."""
    tried: list[Numbers] = []
    for share in (0.5, 0.99, 0.25, 0.75, 0):
        if len(left) < _FEWEST:
            return
        sample = scan(pieces[left[int(share * len(left))]])
        if not sample or sample[0] in tried:
            continue
        tried.append(numbers := sample[0])
        groups, left = _alike(pieces, left, numbers), []
        for blanked, group in groups.items():
            # If just its numbers were blanked, it reads the same with any others in their place.
            found = len(group) >= _FEWEST and scan(blanked)
            if found and found[0] == numbers:
                yield _Kind(group, *found)
            else:
                left += group
        left.sort()


@lru_cache(maxsize=512)  # the ranks of a job have the same kinds
def _scan_piece(scan: _Scan, between: bytes, piece: bytes) -> tuple[Numbers, int] | None:
    end, start = between[:1], between[1:]
    found = scan(start + piece + end)
    return found and ([(pair, at - len(start), code) for pair, at, code in found[0]], found[1])


def _kinds(pieces: list[bytes], between: bytes, scan_entry: _Scan) -> list[_Kind]:
    """`pieces` is the pickle, split at `between`: an entry's last byte and the next one's start."""
    scan = partial(_scan_piece, scan_entry, between)
    by_length: defaultdict[int, list[int]] = defaultdict(list)
    for at, length in enumerate(map(len, pieces[1:-1]), 1):
        by_length[length].append(at)
    return [
        kind
        for length, places in by_length.items()
        if _SHORTEST <= length <= _LONGEST
        for kind in _kinds_of_one_length(pieces, places, scan)
    ]


def _decode_rest(pieces: list[bytes], between: bytes, kinds: list[_Kind]) -> dict[str, Any]:
    """The dump without the entries that repeat."""
    slots: dict[int, int] = {}
    for kind in kinds:
        slots |= dict.fromkeys(kind.places[1:], kind.slots)
    kept = list(filterfalse(slots.__contains__, range(len(pieces))))
    if between == _TORCH_BETWEEN:
        return decode(between.join(map(pieces.__getitem__, kept)))
    parts, fillers = [pieces[0]], 0
    for before, at in pairwise(kept):
        cut = sum(map(slots.__getitem__, range(before + 1, at)))
        parts += between[:1], python_pickles.filler(cut) if cut else b"", between[1:], pieces[at]
        fillers += cut > 0
    if dump := python_pickles.without_fillers(decode(b"".join(parts)), fillers):
        return dump
    raise _Irregular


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
        elif code.endswith("s"):
            yield tuple(int.from_bytes(value, "little", signed=True) for value in column)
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
    between: bytes | None = None
    scan: _Scan = _scan_torch
    if data.startswith(_TORCH_START):
        between = _TORCH_BETWEEN
    elif data.startswith(python_pickles.STARTS):
        data = python_pickles.without_frames(data)
        between, scan = python_pickles.between_entries(data), python_pickles.scan
    if not between:
        raise _Irregular
    pieces = data.split(between, len(data) // _SHORTEST)
    if not (kinds := _kinds(pieces, between, scan)):
        raise _Irregular
    dump = _decode_rest(pieces, between, kinds)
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
    if len(data) > MAX_PICKLE_BYTES:
        return decode(data)
    try:
        return _decode_repeats(data)
    except (DumpError, LookupError, _Irregular):
        return decode(data)

"""What it takes to cut entries out of a dump that Python's pickler has written, at protocol 4 or 5.

It numbers its memo slots by counting, so what is cut must leave as many slots filled as it did.
Nothing here vouches for any bytes: what is left still goes through the guard.
"""

import marshal
import pickle
import re
from itertools import islice
from typing import Any

STARTS = (b"\x80\x04", b"\x80\x05")

Numbers = list[tuple[int, int, str]]  # which pair of the entry, the offset, and a struct code

_ENTRY_START = pickle.EMPTY_DICT + pickle.MEMOIZE + pickle.MARK
_DICT_AFTER_DICT = re.compile(rb"u\}\x94\((?:h.|j....)", re.DOTALL)
_MAX_FRAMES = 4096  # of 64 KiB each
_SEARCH_BYTES = 32 << 10
_MAX_TRIES = 400  # each place in a stack may take one
_LEAST_PAIRS = 5  # a place in a stack has three
_FILLER = "fr-agent cut entries here"
_FILLER_OPCODES = pickle.SHORT_BINUNICODE + bytes([len(_FILLER)]) + _FILLER.encode()

_NUMBERS = {ord("K"): ("B", 1), ord("M"): ("H", 2), ord("J"): ("i", 4), ord("G"): ("d", 8)}
_WIDTHS = {**dict.fromkeys(b"N\x88\x89]})", 0), ord("h"): 1, ord("j"): 4}
_TAKEN = {ord("a"): 1, ord("s"): 2}
_TUPLES = {0x85: 1, 0x86: 2, 0x87: 3}
_MEMOIZE, _MARK, _TEXT, _LONG = b"\x94(\x8c\x8a"


def without_frames(data: bytes) -> bytes:
    """The pickle's frames only help buffering, and their lengths would be wrong after a cut."""
    parts, at = [data[:2]], 2
    while data.startswith((pickle.FRAME, pickle.BINUNICODE), at) and len(parts) < _MAX_FRAMES:
        framed = data.startswith(pickle.FRAME, at)  # long text lies between frames
        start = at + (9 if framed else 5)
        end = start + int.from_bytes(data[at + 1 : start], "little")
        if end > len(data):
            break
        parts.append(data[start if framed else at : end])
        at = end
    return b"".join([*parts, data[at:]])


def between_entries(data: bytes) -> bytes | None:
    """An entry's last byte, and the next one's as far as its first key."""
    middle = len(data) // 2
    found = _DICT_AFTER_DICT.finditer(data, middle, middle + _SEARCH_BYTES)
    for between in islice(found, _MAX_TRIES):
        end = data.find(between[0], between.end(), between.end() + _SEARCH_BYTES) + 1
        if scan(data[between.start() + 1 : end]):
            return between[0]
    return None


def scan(entry: bytes) -> tuple[Numbers, int] | None:
    """Its values that are numbers, and how many memo slots it fills. None unless it is one dict."""
    if not entry.startswith(_ENTRY_START):
        return None
    stack: list[tuple[int, str] | None] = []
    outer: list[list[tuple[int, str] | None]] = []
    at, slots = len(_ENTRY_START), 1
    try:
        while True:
            code = entry[at]
            at += 1
            if code in _WIDTHS:
                stack.append(None)
                at += _WIDTHS[code]
            elif code == _MEMOIZE:
                slots += 1
            elif code in _NUMBERS:
                stack.append((at, _NUMBERS[code][0]))
                at += _NUMBERS[code][1]
            elif code in (_TEXT, _LONG):
                size = entry[at]
                stack.append(None if code == _TEXT else (at + 1, "q" if size == 8 else f"{size}s"))
                at += 1 + size
            elif code == _MARK:
                outer.append(stack)
                stack = []
            elif code in _TAKEN:
                del stack[-_TAKEN[code] :]
            elif code in _TUPLES:
                stack[-_TUPLES[code] :] = [None]
            elif code in b"eu" and outer:
                stack = outer.pop()
            else:
                break
    except IndexError:
        return None
    if entry[at - 1 :] != pickle.SETITEMS or len(stack) < 2 * _LEAST_PAIRS:
        return None
    return [(pair, *value) for pair, value in enumerate(stack[1::2]) if value], slots


def filler(slots: int) -> bytes:
    """One list item that stands for entries that were cut, and fills their slots."""
    return _FILLER_OPCODES + pickle.MEMOIZE * slots


def without_fillers(dump: dict[str, Any], count: int) -> dict[str, Any] | None:
    """None if a cut was not among the entries, or if anything refers to what was cut."""
    listed = dump.get("entries")
    if not isinstance(listed, list):
        return None
    kept = [entry for entry in listed if entry != _FILLER]
    dump = dump | {"entries": kept}
    whole = len(listed) - len(kept) == count and _FILLER.encode() not in marshal.dumps(dump)
    return dump if whole else None

"""Finds an instruction's line in the bytes of a code object's `co_linetable`, which may be garbage.

CPython describes the formats in Objects/lnotab_notes.txt (3.10) and Objects/locations.md.
"""

from __future__ import annotations

_NO_COLUMNS, _LONG, _NO_LINE = 13, 14, 15
_ONE_LINE = 10  # this kind and the next two advance by 0, 1 and 2 lines
_MAX_VARINT_BYTES = 6


def line_in_3_10(table: bytes, first_line: int, instruction: int) -> int:
    """0 if it has none. `instruction` counts two-byte code units."""
    line, end = first_line, 0
    for length, step in zip(table[::2], table[1::2], strict=False):
        end += length
        if step != 128:
            line += step - 256 if step > 128 else step
        if end > 2 * instruction:
            return line if step != 128 else 0
    return 0


def _signed_varint(data: bytes) -> int:
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 63) << 6 * index
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def line_from_3_11(table: bytes, first_line: int, instruction: int) -> int:
    """0 if it has none. `instruction` counts two-byte code units."""
    line, end = first_line, 0
    for at, byte in enumerate(table):
        if byte < 128:
            continue  # only the first byte of an entry has its top bit set
        kind, end = byte >> 3 & 15, end + (byte & 7) + 1
        if kind in (_NO_COLUMNS, _LONG):
            line += _signed_varint(table[at + 1 : at + 1 + _MAX_VARINT_BYTES])
        elif _ONE_LINE <= kind < _NO_COLUMNS:
            line += kind - _ONE_LINE
        if end > instruction:
            return line if kind != _NO_LINE else 0
    return 0

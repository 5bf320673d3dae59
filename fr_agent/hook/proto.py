"""Just enough protobuf to write ingest.proto's messages, so that the trainer imports none."""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# Field numbers of ReportRequest.
HELLO, GROUP, PULSE, RECORDS, RAW_DUMP, ACTIVITY, ERROR, GOODBYE = range(1, 9)
THROWN, LAUNCHER_NOTE, DESTROYED, ARRIVALS = range(11, 15)

_SMALL = [bytes([value]) for value in range(128)]


def varint(value: int) -> bytes:
    if 0 <= value < 128:
        return _SMALL[value]
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def number(field: int, value: int | None) -> bytes:
    return b"" if value is None else varint(field << 3) + varint(int(value))


def signed(field: int, value: int | None) -> bytes:
    return b"" if value is None else number(field, value << 1 ^ value >> 63)


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | 1) + struct.pack("<d", value)


def nested(field: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return varint(field << 3 | 2) + varint(len(body)) + body


def fixed(field: int, values: Sequence[int]) -> bytes:
    """A repeated fixed64."""
    return nested(field, struct.pack(f"<{len(values)}q", *values))


def text(field: int, value: str | None) -> bytes:
    return b"" if value is None else nested(field, value.encode("utf-8", "backslashreplace"))


def framed(request: bytes) -> bytes:
    """A request as it stands in a spool file."""
    return len(request).to_bytes(4, "big") + request

"""The model's types inside query messages: JSON, compressed with zlib."""

import zlib
from typing import TypeVar

import msgspec

from fr_agent.errors import ProtocolError

T = TypeVar("T")
MAX_UNPACKED_BYTES = 256 << 20


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 3)


def decode(data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise ProtocolError(f"its answer is malformed, or too large: {error}") from error


def unpack(data: bytes, kind: type[T], max_bytes: int = MAX_UNPACKED_BYTES) -> T:
    try:
        return decode(zlib.decompressobj().decompress(data, max_bytes), kind)
    except zlib.error as error:
        raise ProtocolError(f"its answer is malformed: {error}") from error

"""The model's types inside query messages: JSON, compressed with zlib."""

import zlib
from typing import TypeVar

import msgspec

from fr_agent.errors import ProtocolError

T = TypeVar("T")
MAX_UNPACKED_BYTES = 256 << 20


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 3)


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(
            zlib.decompressobj().decompress(data, MAX_UNPACKED_BYTES), type=kind
        )
    except (zlib.error, msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise ProtocolError(f"its answer is malformed, or over 256 MiB: {error}") from error

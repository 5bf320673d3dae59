"""Bytes to a dump's top-level dict: pickle or JSON, plain or gzipped. Nothing in them is run."""

import codecs
import gc
import io
import pickle
import zlib
from typing import Any, Literal, NoReturn

import msgspec

from fr_agent.dumps import pickle_guard
from fr_agent.errors import DumpError
from fr_agent.files import GZIP_MAGIC, HEAD_BYTES, as_text, encoding_of, open_bytes

MAX_DUMP_BYTES = 128 << 20  # before and after decompression
MAX_PICKLE_BYTES = 32 << 20  # about 250,000 entries
MAX_CONTAINERS = 2_500_000  # lists and dicts; an entry has about eight
MAX_ITEMS = 20_000_000  # in all containers, with shared ones counted as often as they appear
MAX_DEPTH = 32

Format = Literal["pickle", "json"]

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def decode(data: bytes) -> dict[str, Any]:
    """The dump's top-level dict, or a DumpError that says what is wrong with the bytes.

    The result is a finite tree within the limits, though it may share lists. Its fields are not
    checked.
    """
    _check_size(data, MAX_DUMP_BYTES, "dump")
    if data.startswith(GZIP_MAGIC):
        data = _gunzip(data)
    form = sniff(data[:HEAD_BYTES])
    if form is None:
        raise _not_a_dump(data[:HEAD_BYTES])
    shallow_tree = form == "pickle" and _check_pickle(data)
    dump = _load_pickle(data) if form == "pickle" else _load_json(data)
    if not isinstance(dump, dict):
        raise DumpError(f"the {form} holds a {type(dump).__name__}, not a Flight Recorder dump")
    if not shallow_tree:
        _check_shape(dump)
    return dump


def sniff(head: bytes) -> Format | None:
    """The format that these first bytes, already decompressed, are the start of."""
    if head.startswith(_PICKLE_STARTS):
        return "pickle"
    return "json" if as_text(head).lstrip().startswith("{") else None


def _not_a_dump(head: bytes) -> DumpError:
    if not head.strip():
        return DumpError("the dump is empty")
    if head in (b"\x80", GZIP_MAGIC[:1]):
        return DumpError("the dump is truncated: it breaks off after 1 byte")
    return DumpError(
        f"the dump is neither a binary pickle nor a JSON object: it starts with {head[:16]!r}"
    )


def _check_size(data: bytes, limit: int, what: str) -> None:
    if len(data) > limit:
        raise DumpError(f"the {what} is larger than the limit of {limit >> 20} MiB")


def _check_containers(data: bytes, openers: bytes) -> None:
    """One byte can ask for sixty. Counting those bytes wherever they are gives an upper bound."""
    if len(data) > MAX_CONTAINERS and sum(map(data.count, openers)) > MAX_CONTAINERS:
        raise DumpError(f"the dump has more than {MAX_CONTAINERS:,} lists and dicts")


def _gunzip(data: bytes) -> bytes:
    try:
        with open_bytes(io.BufferedReader(io.BytesIO(data))) as stream:
            head = stream.read(HEAD_BYTES)
            if (form := sniff(head)) is None:
                raise _not_a_dump(head)
            limit = MAX_PICKLE_BYTES if form == "pickle" else MAX_DUMP_BYTES
            data = head + stream.read(limit)
    except EOFError:
        raise DumpError("the gzip stream is truncated") from None
    except (OSError, zlib.error) as error:
        raise DumpError(f"the gzip stream is damaged: {error}") from None
    _check_size(data, limit, "decompressed dump")
    return data


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise DumpError("the pickle asks to run code")  # a second line behind the guard


def _check_pickle(data: bytes) -> bool:
    _check_size(data, MAX_PICKLE_BYTES, "pickle")
    _check_containers(data, pickle.EMPTY_LIST + pickle.EMPTY_DICT)
    return pickle_guard.check(data)


def _load_pickle(data: bytes) -> object:
    # The buffer must hold everything. Refilling it is slow, and drops bytes where an opcode
    # straddles a frame's end, after which the unpickler would see other opcodes than the guard.
    stream = io.BufferedReader(io.BytesIO(data), len(data))
    try:
        return _DataUnpickler(stream).load()
    except (pickle.UnpicklingError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise DumpError(f"the pickle is damaged: {error}") from None


def _load_json(data: bytes) -> object:
    _check_containers(data, b"[{")
    encoding = encoding_of(data)
    try:
        if encoding != "utf-8":
            # Not final: half a character at the end is then reported as truncated JSON.
            data = codecs.getincrementaldecoder(encoding)().decode(data).encode()
        return msgspec.json.decode(data)
    except RecursionError:
        raise _too_deep() from None
    except UnicodeError:
        raise DumpError(f"the JSON is not valid {encoding}", "Save it as UTF-8.") from None
    except (msgspec.DecodeError, ValueError) as error:
        if "truncated" in str(error):
            raise DumpError("the JSON is truncated") from None
        cause = str(error).removeprefix("JSON is malformed: ")
        raise DumpError(f"the JSON is malformed: {cause}") from None


def _check_shape(dump: dict[str, Any]) -> None:
    """Refuse deep nesting, cycles, and sharing that would take for ever to walk.

    The collector's own functions list a whole level at C speed. What it does not track is flat:
    a scalar, or a tuple or dict of scalars.
    """
    level: list[Any] = [dump]
    items = 0
    for _ in range(MAX_DEPTH):
        items += sum(map(len, level))
        if items > MAX_ITEMS:
            raise DumpError(f"the dump expands to more than {MAX_ITEMS:,} items")
        level = list(filter(gc.is_tracked, gc.get_referents(*level)))
        if not level:
            return
    raise _too_deep()


def _too_deep() -> DumpError:
    return DumpError(f"the dump is nested more than {MAX_DEPTH} levels deep")

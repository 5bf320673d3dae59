"""Turns stacks and exceptions into messages. No local variable is read and no frame is kept."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FrameType, TracebackType

from fr_agent.hook import descriptors, native, pb
from fr_agent.hook.files import Files

MAX_FRAMES = 100
MAX_MESSAGE = 8000
MAX_CAUSES = 32
MAX_SOURCE_BYTES = 4 << 20
_HOOK = os.path.dirname(__file__) + os.sep
_ENDS_THE_JOB = re.compile(r"\braise\b|destroy_process_group|\b_?exit\(|\babort\(")
_NAMED_FILE = re.compile(r"\[Errno \d+\] [^:\n]{1,80}: b?['\"]([^'\"\n]{1,1024})['\"]")
_ids = itertools.count()

Place = tuple[str, str, int]  # function, file, line


def stack(frame: FrameType | None) -> list[Place]:
    places = []
    while frame is not None:
        places.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return places


def _traceback(traceback: TracebackType | None) -> list[Place]:
    places = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        places.append((code.co_name, code.co_filename, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return places[::-1]


@functools.lru_cache(maxsize=256)
def _source(file: str) -> list[str]:
    """A file's lines. linecache would read them through a descriptor that nobody checks."""
    known = getattr(sys.modules.get("linecache"), "cache", {}).get(file, ())
    if len(known) == 4:  # such as a notebook's cell, which is in no file
        return list(known[2])
    text = descriptors.read(file, MAX_SOURCE_BYTES) if os.path.isfile(file) else b""
    return [line.decode(errors="replace") for line in text.splitlines()]


def _line(file: str, number: int) -> str:
    return "".join(_source(file)[number - 1 : number]).strip()[:200] if number > 0 else ""


def frames(field: Callable[..., bytes], places: Iterable[Place], with_source: int) -> bytes:
    """Frame messages; the first `with_source` of them carry their line of code."""
    kept = [place for place in places if not place[1].startswith(_HOOK)]
    if (hidden := len(kept) - MAX_FRAMES) > 0:
        kept[MAX_FRAMES - 20 : -20] = [(f"[{hidden} frames hidden]", "", 0)]
    return b"".join(
        field(
            pb.Frame.function(function),
            pb.Frame.file(file),
            pb.Frame.line(max(line, 0)),
            pb.Frame.source(_line(file, line) if i < with_source else None),
        )
        for i, (function, file, line) in enumerate(kept)
    )


def _message(error: BaseException) -> str:
    try:
        return "\n".join([str(error), *map(str, getattr(error, "__notes__", ()))])
    except Exception:
        return "(its __str__ failed)"


def _summary(kind: str, message: str, places: Iterable[Place]) -> bytes:
    if len(message) > MAX_MESSAGE:
        half = MAX_MESSAGE // 2
        # Of a worker's traceback, the last frame and the start of its message matter most.
        last_frame = message.rfind('\n  File "')
        start = last_frame if half // 2 < last_frame < len(message) - half else len(message) - half
        head, tail = message[: min(half, start)], message[start : start + half]
        hidden = len(message) - len(head) - len(tail)
        message = f"{head} [{hidden} characters hidden] {tail}"
    return (
        pb.Error.type(kind)
        + pb.Error.message(message)
        + frames(pb.Error.frames, places, MAX_FRAMES)
    )


def _type_name(error: BaseException) -> str:
    kind = type(error)
    plain = kind.__module__ in ("builtins", "__main__", "__mp_main__")
    return kind.__qualname__ if plain else f"{kind.__module__}.{kind.__qualname__}"


def _related(error: BaseException) -> Iterator[tuple[str, BaseException]]:
    """The chain and every group member, nearest first."""
    seen, waiting = {id(error)}, [error]
    for current in waiting:
        links = [("caused by", current.__cause__)]
        if not current.__suppress_context__:
            links.append(("while handling", current.__context__))
        elif current.__cause__ is None:  # `from None` may hide that a peer went away
            links.append(("in place of", current.__context__))
        members = getattr(current, "exceptions", ())
        if isinstance(members, tuple | list):
            links += [("including", member) for member in members]
        for relation, other in links:
            if isinstance(other, BaseException) and id(other) not in seen:
                seen.add(id(other))
                waiting.append(other)
                yield relation, other


def failure(kind: str, message: str, source: int, where: str, places: Iterable[Place]) -> bytes:
    """The body of an Error message."""
    return (
        pb.Error.id(f"{os.getpid()}-{next(_ids)}")
        + pb.Error.source(source)
        + pb.Error.unix_ns(time.time_ns())
        + pb.Error.where(where)
        + _summary(kind, message, places)
    )


def exception(error: BaseException, source: int, where: str = "") -> bytes:
    """The body of an Error message. Native frames are found only on the thread that raised."""
    message, places = _message(error), _traceback(error.__traceback__)
    if source in (pb.ERROR_SOURCE_TRAPPED, pb.ERROR_SOURCE_HANDLED) and error.__traceback__:
        places += stack(error.__traceback__.tb_frame.f_back)
    parts = [failure(_type_name(error), message, source, where, places)]
    related = list(_related(error))
    for relation, other in related[:MAX_CAUSES]:
        summary = _summary(_type_name(other), _message(other), _traceback(other.__traceback__))
        parts.append(pb.Error.causes(summary, pb.Error.where(relation)))
        message += _message(other)
    if (hidden := len(related) - MAX_CAUSES) > 0:
        parts.append(pb.Error.causes(pb.Error.type(f"[{hidden} more hidden]")))
    if thrown := native.throw_behind(message):
        parts.append(pb.Error.native(thrown))
    if named := _NAMED_FILE.search(message):  # a loader worker's OSError comes only as text
        with suppress(OSError):  # the working folder may have gone
            parts.append(pb.Error.file(Files().describe(os.path.abspath(named[1]))))
    return b"".join(parts)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def is_handled(error: BaseException, without_source: bool = False) -> bool:
    """Whether an exception in flight is inside an `except` block that will not pass it on.

    Python shows that and a `finally` or `__exit__` alike, so the source decides. It goes by
    indentation, because the ast module is not safe beside the job's own use of it.
    """
    traceback = error.__traceback__
    if traceback is None:
        return True
    frame = traceback.tb_frame
    lines = _source(frame.f_code.co_filename)
    at = (frame.f_lineno or 0) - 1
    if not 0 <= at < len(lines):
        return without_source
    depth = _indent(lines[at]) + 1
    # The handler follows the line that raised. A `with` statement's exit stands before it.
    for header in range(at, max((traceback.tb_lineno or 0) - 1, -1), -1):
        code = lines[header].strip()
        if not code or code.startswith(("#", ")")) or _indent(lines[header]) >= depth:
            continue
        depth = _indent(lines[header])
        if re.match(r"finally\b", code):
            return False
        if re.match(r"except\b", code):
            body = itertools.takewhile(
                lambda line, depth=depth: not line.strip() or _indent(line) > depth,  # type: ignore[misc]
                lines[header + 1 :],
            )
            statements = [line for line in body if _indent(line) <= _indent(lines[at])]
            return not any(_ENDS_THE_JOB.search(s.partition("#")[0]) for s in [code, *statements])
    return False

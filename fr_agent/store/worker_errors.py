"""Puts a worker's exception or death on the worker's own line.

The rank raises either again, on whatever line it has reached.
"""

import re
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from fr_agent.model import WORKER_EXIT, Error
from fr_agent.wire.traceback_text import read_traceback

_FORWARDED = re.compile(r"Caught \S+ (?:in|on) (.{1,200}?)\.\nOriginal ")
_DIED = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d{1,9})[\d, ]*\) "
    r"(?:is killed by signal: ([^.]+)|exited unexpectedly)"
)
_PID = re.compile(r"\(pid (\d{1,9})\)$")
_CUT_OFF = ("ConnectionResetError", "ConnectionRefusedError", "EOFError", "FileNotFoundError")
_NOTICED_SECONDS = 30.0  # the rank may first use the batches that it already has
_SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}


def with_own_line(error: Error) -> Error:
    """For a DataLoader's worker, and a pool's. Their tracebacks come as text."""
    remote = next((c for c in error.causes[:1] if c.type.endswith("RemoteTraceback")), None)
    forwarded = _FORWARDED.match(error.message)
    if not (remote or forwarded):
        return error
    text = remote.message if remote else error.message[forwarded.end() if forwarded else 0 :]
    own = read_traceback(text.rstrip().removesuffix('\n"""'))  # a pool puts it in quotes
    if own is None or not own.frames:
        return error
    return replace(
        error,
        type=own.type,
        message=own.message,
        where=error.where or (forwarded[1] if forwarded else "a pool's worker process"),
        frames=own.frames + error.frames,
        causes=(*own.causes, *error.causes[bool(remote) :]),
    )


def _dead_worker(error: Error, errors: Sequence[Error]) -> tuple[str, Error] | None:
    """The pid of the worker whose death an error reports, and that death."""
    children = {
        found[1]: child
        for child in errors
        if child.source == "child" and (found := _PID.search(child.where))
    }
    texts = (each.message for each in (*reversed(error.causes), error))
    if died := next(filter(None, map(_DIED.match, texts)), None):
        return died[1], children.get(died[1]) or Error(_SIGNALS.get(died[2] or "", WORKER_EXIT), "")
    # The loader may only find that the connection to its worker has gone.
    in_loader = any("/torch/utils/data/dataloader.py" in frame.file for frame in error.frames)
    for pid, child in children.items() if in_loader and error.type in _CUT_OFF else ():
        if child.type in _SIGNALS.values() and abs(error.at - child.at) < _NOTICED_SECONDS:
            return pid, child
    return None


def with_dead_workers(errors: Sequence[Error]) -> list[Error]:
    """A rank's error about its dead worker becomes that death, with the worker's stack if any."""
    result, merged = [], []
    for error in errors:
        if error.source in ("main", "trapped", "thread") and (dead := _dead_worker(error, errors)):
            (pid, death), reported = dead, Error(error.type, error.message, where="reported as")
            merged.append(death)
            error = replace(
                death,
                source=error.source,
                at=error.at,
                where=f"DataLoader worker (pid {pid})",
                causes=(reported, *death.causes),
            )
        result.append(error)
    return [error for error in result if error not in merged]

"""Puts a worker's exception or death on the worker's own line.

The rank raises either again, on whatever line it has reached.
"""

import re
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from fr_agent.model import WORKER_EXIT, Error, Frame

_FORWARDED = re.compile(r"Caught \S+ (?:in|on) (.{1,200}?)\.\nOriginal ")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in (.*)\n(?:    (.*)\n)?', re.M)
_RAISED = re.compile(r"^([A-Za-z_][\w.<>]*)(?:: |$)", re.M)
_LINK = re.compile(
    r"\n\n(The above exception was the direct cause|During handling of the above).*\n\n"
)
_GROUP_MARGIN = re.compile(r"^  [|+] ", re.M)
_DIED = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d{1,9})[\d, ]*\) "
    r"(?:is killed by signal: ([^.]+)|exited unexpectedly)"
)
_PID = re.compile(r"\(pid (\d{1,9})\)$")
_CUT_OFF = ("ConnectionResetError", "ConnectionRefusedError", "EOFError", "FileNotFoundError")
_NOTICED_SECONDS = 30.0  # the rank may first use the batches that it already has
_SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}


def _exception(text: str, relation: str) -> Error | None:
    """One exception as Python prints it. Its message may hold anything, a traceback too."""
    if "Exception Group Traceback" in text.lstrip().partition("\n")[0]:
        text = _GROUP_MARGIN.sub("", text.partition("\n  +-+-")[0])
    if not (raised := _RAISED.search(text)):
        return None
    found = reversed(list(_FRAME.finditer(text, 0, raised.start())))
    frames = tuple(Frame(f[3], f[1], int(f[2]), (f[4] or "").strip()) for f in found)
    message = text[raised.end() :].rstrip().removesuffix('\n"""').rstrip()
    return Error(raised[1], message, where=relation, frames=frames)


def _printed(text: str) -> list[Error | None]:
    """The exceptions in a traceback's text, the last raised first."""
    parts = _LINK.split(text)
    relations = ["caused by" if "direct" in link else "while handling" for link in parts[1::2]]
    return list(map(_exception, parts[::2], [*relations, ""]))[::-1]


def with_own_line(error: Error) -> Error:
    """For a DataLoader's worker, and a pool's. Their tracebacks come as text."""
    remote = next((c for c in error.causes[:1] if c.type.endswith("RemoteTraceback")), None)
    forwarded = _FORWARDED.match(error.message)
    if not (remote or forwarded):
        return error
    text = remote.message if remote else error.message[forwarded.end() if forwarded else 0 :]
    own, *earlier = _printed(text)
    if own is None or not own.frames:
        return error
    return replace(
        error,
        type=own.type,
        message=own.message,
        where=error.where or (forwarded[1] if forwarded else "a pool's worker process"),
        frames=own.frames + error.frames,
        causes=(*filter(None, earlier), *error.causes[bool(remote) :]),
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

"""Keeps the hook's own failures, and its own frames, away from the job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys

from fr_agent.hook.core import switches
from fr_agent.hook.core.builtin import posix, thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

HOOK_FOLDER = f"{__file__.rsplit('/', 2)[0]}/"
# The job's own state causes these, as when it has used up its descriptors, and they pass with it.
_PASSING = (OSError, MemoryError, RecursionError)
_prints = bool(switches.read("DEBUG"))


def _code_of(handler: Any) -> object:
    """Only of the kinds whose attributes run none of the job's code."""
    kind = type(handler).__name__
    if kind in ("partial", "method"):
        return _code_of(handler.func if kind == "partial" else handler.__func__)
    return handler.__code__ if kind == "function" else None


def is_signal_handler(frame: FrameType) -> bool:
    """It is installed as one, or was passed the frame that it interrupted."""
    code, caller = frame.f_code, frame.f_back
    if code.co_filename.startswith(HOOK_FOLDER):
        return False
    if any(_code_of(_signal.getsignal(n)) is code for n in range(1, _signal.NSIG)):
        return True
    if thread.get_native_id() != posix.getpid():
        return False  # reading another thread's variables could free their old values here
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]
    values = (v if type(v) is tuple else (v,) for v in map(frame.f_locals.get, names))
    return caller is not None and any(item is caller for value in values for item in value)


def from_signal_handler(traceback: TracebackType | None) -> bool:
    """The job's handlers run inside our code too, and what they raise is the job's."""
    while traceback is not None:
        if is_signal_handler(traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False


def _account(error: Exception, traceback: TracebackType | None) -> str:
    """Its type and our line. Its text is left out, since it may quote the job's data."""
    place = ""
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        if file.startswith(HOOK_FOLDER):
            place = f" at {file.removeprefix(HOOK_FOLDER)}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return f"it raised {type(error).__name__}{place}"


class Contained:
    """A context that counts an exception and swallows it. FR_AGENT_DEBUG also prints it."""

    failures = 0  # of all of them together

    def __init__(self) -> None:
        self.problem = ""  # the first failure that will not pass by itself
        self.faults = 0  # how many such failures there have been

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        try:
            if from_signal_handler(traceback):
                return False
            Contained.failures += 1
            if not isinstance(error, _PASSING):
                self.faults += 1
                self.problem = self.problem or _account(error, traceback)
            if _prints:
                print("fr-agent hook failed:", file=sys.__stderr__)
                sys.__excepthook__(type(error), error, traceback)
        except Exception:
            pass  # little works while Python shuts down, or without memory
        return True


contained = Contained()


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of the traceback, before a bare `raise`."""
    if error.__traceback__ is not None:
        # Not by assignment, which a frozen dataclass refuses.
        BaseException.with_traceback(error, error.__traceback__.tb_next)

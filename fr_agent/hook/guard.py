"""Keeps the hook's own failures, and its own frames, away from the job."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


def from_signal_handler(traceback: TracebackType | None) -> bool:
    """The job's handlers run inside our code too. Each is passed the frame that it interrupted."""
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        code, caller = frame.f_code, frame.f_back
        if caller is None or code.co_filename.startswith(os.path.dirname(__file__)):
            continue
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]
        for value in map(frame.f_locals.get, names):
            if any(item is caller for item in (value if type(value) is tuple else (value,))):
                return True
    return False


class Contained:
    """A context that counts an exception and swallows it. FR_AGENT_DEBUG also prints it."""

    failures = 0

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception) or from_signal_handler(traceback):
            return False
        self.failures += 1
        if os.environ.get("FR_AGENT_DEBUG"):
            print("fr-agent hook failed:", file=sys.__stderr__)
            sys.__excepthook__(type(error), error, traceback)
        return True


contained = Contained()


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of the traceback, before a bare `raise`."""
    if error.__traceback__ is not None:
        # Not by assignment, which a frozen dataclass refuses.
        BaseException.with_traceback(error, error.__traceback__.tb_next)

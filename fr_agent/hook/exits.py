"""`except Exception: log(); sys.exit(1)` ends a rank with no exception for any hook to see."""

from __future__ import annotations

import _sitebuiltins
import sys
from collections.abc import Callable
from types import FrameType

from fr_agent.hook import frames
from fr_agent.hook.builtin import thread
from fr_agent.hook.guard import from_signal_handler, is_signal_handler, wrap

_CODE = vars(SystemExit)["code"]

failing = False  # the job has asked to exit with a status other than 0


def _fails(status: object) -> bool:
    return status is not None and not (issubclass(type(status), int) and int.__eq__(status, 0))  # type: ignore[operator]


def cause_of(exit: SystemExit) -> Exception | None:
    """The exception in whose handler a failing exit was raised."""
    error = exit.__context__
    if not _fails(_CODE.__get__(exit)) or not isinstance(error, Exception):
        return None
    # A signal's handler may exit in the middle of an `except` block that has no part in it.
    signalled = from_signal_handler(exit.__traceback__) or from_signal_handler(error.__traceback__)
    return None if signalled or not error.__traceback__ else error


def _being_handled(caller: FrameType | None) -> Exception | None:
    """The same for a call of sys.exit."""
    error = sys.exc_info()[1]
    if not isinstance(error, Exception) or not error.__traceback__:
        return None
    while caller and caller is not error.__traceback__.tb_frame:
        if is_signal_handler(caller):
            return None
        caller = caller.f_back
    return None if from_signal_handler(error.__traceback__) else error


def watch(report: Callable[[Exception], None]) -> None:
    """`report` may be told of one exception twice."""

    def exiting(status: object = None) -> None:
        global failing
        if thread.get_ident() == frames.main_thread():
            failing = _fails(status)
            if failing and (error := _being_handled(sys._getframe())):
                report(error)

    wrap(sys, "exit", exiting)
    wrap(_sitebuiltins.Quitter, "__call__", lambda _, code=None: exiting(code))

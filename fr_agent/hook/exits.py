"""`except Exception: log(); sys.exit(1)` ends a rank with no exception for any hook to see."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from fr_agent.hook.guard import contained, from_signal_handler, hide_frame, is_signal_handler

Report = Callable[[Exception], None]
_CODE = vars(SystemExit)["code"]

failing = False  # Python is exiting with a status other than 0


def cause_of(exit: SystemExit) -> Exception | None:
    """The exception in whose handler a failing exit was raised."""
    error = exit.__context__
    if _CODE.__get__(exit) in (None, 0) or not isinstance(error, Exception):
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
    main = threading.current_thread() is threading.main_thread()
    return error if main and not from_signal_handler(error.__traceback__) else None


class _Exit:
    """Stands in for sys.exit. As a function, it would become a method in a class's body."""

    def __init__(self, report: Report) -> None:
        functools.update_wrapper(self, sys.exit)
        self._original, self._report = sys.exit, report

    def __call__(self, status: Any = None, /) -> NoReturn:
        with contained:
            if status not in (None, 0) and (error := _being_handled(sys._getframe().f_back)):
                self._report(error)
        try:
            self._original(status)
        except SystemExit as exit:
            hide_frame(exit)
            raise

    def __reduce__(self) -> str:
        return "exit"


def _watch_code(report: Report) -> None:
    """Python reads `code` from the SystemExit that ends it, and shows that exception to no hook."""
    guard, read, frame = contained, _CODE.__get__, sys._getframe

    def code(exit: SystemExit) -> Any:
        global failing
        with guard:
            if frame().f_back is None:
                failing = read(exit) not in (None, 0)
                if error := cause_of(exit):
                    report(error)
        return read(exit)

    (attributes,) = gc.get_referents(vars(SystemExit))  # the type itself refuses assignment
    attributes["code"] = property(code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def watch(report: Report) -> None:
    """`report` may be told of one exception twice."""
    sys.exit = _Exit(report)
    with contained:
        _watch_code(report)

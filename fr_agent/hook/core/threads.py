"""The hook's own threads, which the job neither lists, joins, profiles nor receives signals on.

Whatever may block on one of them goes through `call` or an `Event`. native/threads.c then knows
when they run, which keeps the garbage collector off them and shows when the GIL is held.
"""

from __future__ import annotations

import ctypes
import sys

from fr_agent.hook.core.builtin import thread, time
from fr_agent.hook.core.guard import contained
from fr_agent.hook.native import address_of, library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

own: dict[int, int] = {}  # kernel thread ids by Python's
_set_profile = sys.setprofile


def is_own() -> bool:
    return thread.get_ident() in own


def call(
    function: int, a: object = 0, b: object = 0, c: object = 0, d: object = 0, e: object = 0
) -> int:
    """Call the C function at an address without the GIL. It takes whole numbers and pointers.

    The result is read as a long. Of an int, only the lower half means anything.
    """
    result: int = library.fr_call(function, a, b, c, d, e)
    return result


class Event:
    """As threading.Event."""

    _wait = address_of("fr_wait")

    def __init__(self) -> None:
        self._flag = ctypes.c_int()
        self._address = ctypes.addressof(self._flag)

    def is_set(self) -> bool:
        return bool(self._flag.value)

    def set(self) -> None:
        library.fr_wake(self._address)

    def clear(self) -> None:
        self._flag.value = 0

    def wait(self, seconds: float | None = None) -> bool:
        deadline = time.monotonic() + (seconds or 0)
        while not self._flag.value:
            left = deadline - time.monotonic()
            if seconds is not None and left <= 0:
                return False
            call(self._wait, self._address, -1 if seconds is None else int(left * 1000) + 1)
        return True


def sleep(seconds: float) -> None:
    Event().wait(seconds)


def _untraced(target: Callable[[], None]) -> None:
    """For Python 3.10, which suspends a thread's tracing only inside a profile function."""

    def profile(*_: object) -> None:
        _set_profile(None)
        target()

    _set_profile(profile)
    len(())


def start(target: Callable[[], None]) -> Event:
    """Run `target` on a new thread. The event is set once it has returned."""
    ended = Event()

    def run() -> None:
        untraced = library.fr_adopt()
        own[thread.get_ident()] = thread.get_native_id()
        try:
            with contained:
                target() if untraced else _untraced(target)
        finally:
            own.pop(thread.get_ident(), None)
            ended.set()
            library.fr_leave()

    if library.fr_spawn(thread.start_new_thread, run) is None:
        raise RuntimeError("cannot start a thread")
    return ended

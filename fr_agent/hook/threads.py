"""The hook's own threads, which the job neither lists, joins, nor receives signals on."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable

from fr_agent.hook.guard import contained

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}

Lock = _thread.LockType
own: dict[int, int] = {}  # kernel thread ids by Python's


def start(target: Callable[[], None]) -> Lock:
    """Run `target` on a new thread. The lock is held until it returns."""
    running = _thread.allocate_lock()
    running.acquire()

    def run() -> None:
        own[_thread.get_ident()] = _thread.get_native_id()
        with contained:
            target()
        own.pop(_thread.get_ident(), None)
        running.release()

    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        _thread.start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return running

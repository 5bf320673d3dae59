"""Has the native library write a rank's stacks when it dies, or when a thread keeps the GIL.

No thread is signalled and no ptrace is needed.
"""

from __future__ import annotations

import sys
from _signal import SIGRTMAX  # type: ignore[import-not-found]
from collections.abc import Callable
from faulthandler import register, unregister

from fr_agent.hook import native
from fr_agent.hook.spool_files import Spool

STACK_SIGNAL: int = SIGRTMAX - 3  # never sent: the library calls its handler to write a stack

each_beat: list[Callable[[bool], None]] = []  # told whether this beat is the last


class Heartbeat:
    def __init__(self, spool: Spool) -> None:
        self._files = spool.journal, spool.stacks, spool.dump, spool.lock
        self._lent: list[int] = []
        self._chooses_threads = native.library.fr_find_python(sys.version_info[1], STACK_SIGNAL)
        self._watching = native.variable("fr_watching")
        self.asked = native.variable("fr_asked")  # for the exceptions in flight, by a fatal signal

    def lend_descriptors(self, wakeup: int) -> None:
        """Tell the signal handlers where to write, and again whenever a file was reopened."""
        numbers = [*(file.fileno() for file in self._files), wakeup]
        if numbers != self._lent:
            register(STACK_SIGNAL, numbers[1], all_threads=not self._chooses_threads)
            native.library.fr_start(*numbers)
            self._lent = numbers

    def abandon(self) -> None:
        """In a forked child, whose copies of the descriptors are about to be closed."""
        unregister(STACK_SIGNAL)

    def stop(self) -> None:
        self._watching.value = 0

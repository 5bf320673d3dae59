"""Shows the native library that Python threads can run.

When the beats stop, a thread keeps the GIL, and the library writes the Python stacks without it. No
thread is signalled and no ptrace is needed.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable

from fr_agent.hook import native, threads
from fr_agent.hook.guard import contained
from fr_agent.hook.spool_files import File, Spool

STACK_SIGNAL = signal.SIGRTMAX - 3  # never sent: the library calls its handler to write a stack
_BEAT_SECONDS = 0.25

each_beat: list[Callable[[bool], None]] = []  # told whether this beat is the last


class Heartbeat:
    def __init__(
        self,
        stacks: File,
        spool: Spool | None = None,
        each_second: Callable[[], None] | None = None,
        when_dying: Callable[[], None] | None = None,
    ) -> None:
        """`spool` is a rank's, whose fatal signals are then caught. Its children have none."""
        self._files = (spool.journal, spool.dump, spool.lock) if spool else (None, None, None)
        self._lent: list[int] = []
        self._library = native.load()
        self._chooses_threads = bool(
            self._library and self._library.fr_find_python(sys.version_info[1], STACK_SIGNAL)
        )
        self._owns_faulthandler = bool(
            spool and not self._library and not faulthandler.is_enabled()
        )
        self._stacks, self._each_second, self._when_dying = stacks, each_second, when_dying
        self._beat, self._asked = native.variable("fr_beat"), native.variable("fr_asked")
        self._stopped = False
        self._lend_descriptors()
        self._beat.value = 1  # the job may take the GIL for good before the thread first runs
        threads.start(self._run)

    def _lend_descriptors(self) -> None:
        """Tell the signal handlers where to write, and again whenever a file was reopened."""
        numbers = [file.fileno() if file else -1 for file in (self._stacks, *self._files)]
        if numbers == self._lent:
            return
        stacks, journal, dump, lock = numbers
        faulthandler.register(STACK_SIGNAL, stacks, all_threads=not self._chooses_threads)
        if self._library:
            self._library.fr_start(journal, stacks, dump, lock)
        elif self._owns_faulthandler:
            faulthandler.enable(stacks)
        self._lent = numbers

    def abandon(self) -> None:
        """In a forked child, whose copies of the descriptors are about to be closed."""
        faulthandler.unregister(STACK_SIGNAL)
        if self._owns_faulthandler:
            faulthandler.disable()

    def stop(self) -> None:
        self._stopped = True
        self._beat.value = 0
        self._run_tasks()

    def _run_tasks(self) -> None:
        for task in each_beat:
            with contained:
                task(self._stopped)

    def _run(self) -> None:
        beats, pause = 1, native.pauser()
        while not self._stopped:
            beats = beats % 1_000_000_000 + 1
            self._beat.value = beats
            before = time.monotonic()
            pause(_BEAT_SECONDS)
            if self._asked.value and self._when_dying:
                with contained:
                    self._when_dying()
                self._asked.value = 0
            with contained:
                if not self._stopped:
                    self._lend_descriptors()
                if time.monotonic() - before > 3 * _BEAT_SECONDS and not self._stopped:
                    os.ftruncate(self._stacks.fileno(), 0)  # whoever held the GIL has let go
                if self._each_second and beats % 4 == 0:
                    self._each_second()
            if not self._stopped:
                self._run_tasks()

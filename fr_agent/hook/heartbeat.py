"""Shows the native library that Python threads can run.

When the beats stop, a thread keeps the GIL, and the library writes the Python stacks without it. No
thread is signalled and no ptrace is needed.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from collections.abc import Callable

from fr_agent.hook import native, threads
from fr_agent.hook.guard import contained

STACK_SIGNAL = signal.SIGRTMAX - 3  # its handler writes the stacks; only a dying thread is sent it
_BEAT_SECONDS = 0.25


class Heartbeat:
    def __init__(
        self,
        stacks: int,
        each_second: Callable[[], None] | None = None,
        when_dying: Callable[[], None] | None = None,
    ) -> None:
        self._stacks, self._each_second, self._when_dying = stacks, each_second, when_dying
        self._beat, self._asked = native.variable("fr_beat"), native.variable("fr_asked")
        self._stopped = False
        faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)
        threads.start(self._run)

    def stop(self) -> None:
        self._stopped = True
        self._beat.value = 0

    def _run(self) -> None:
        beats, pause = 0, native.pauser()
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
                if time.monotonic() - before > 3 * _BEAT_SECONDS and not self._stopped:
                    os.ftruncate(self._stacks, 0)  # whoever held the GIL has let go
                if self._each_second and beats % 4 == 0:
                    self._each_second()

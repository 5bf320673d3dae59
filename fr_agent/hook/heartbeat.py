"""Gets the Python stacks out of a process in which one thread keeps the GIL.

A thread of ours beats while it can run. When the beats stop, that same thread, by then waiting for
the GIL, is sent a signal whose handler is faulthandler's, which needs no GIL. No training thread is
signalled and no ptrace is needed. The native library sends it; without one, a kernel timer does.
"""

from __future__ import annotations

import _thread
import ctypes
import faulthandler
import os
import signal
import struct
import time
from collections.abc import Callable

from fr_agent.hook import native, threads
from fr_agent.hook.guard import contained

STACK_SIGNAL = signal.SIGRTMAX - 3
_BEAT_SECONDS = 0.25
_SIGEV_THREAD_ID = 4


class _Timer:
    """Signals the calling thread unless it is wound up again in time."""

    def __init__(self) -> None:
        self._librt = ctypes.PyDLL("librt.so.1")
        self._id = ctypes.c_void_p()
        event = struct.pack("Piii44x", 0, STACK_SIGNAL, _SIGEV_THREAD_ID, _thread.get_native_id())
        if self._librt.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)):
            raise OSError("cannot create a timer")

    def wind(self, seconds: int) -> None:
        self._librt.timer_settime(self._id, 0, struct.pack("4l", 0, 0, seconds, 0), None)


class Heartbeat:
    def __init__(self, stacks: int, each_second: Callable[[], None] | None = None) -> None:
        self._stacks, self._each_second = stacks, each_second
        self._beat = native.variable("fr_beat")
        self._timer: _Timer | None = None
        self._stopped = False
        faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)
        threads.start(self._run)

    def stop(self) -> None:
        self._stopped = True
        self._beat.value = 0
        if self._timer:
            self._timer.wind(0)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {STACK_SIGNAL})
        native.variable("fr_beat_thread").value = _thread.get_native_id()
        self._timer = None if native.library else _Timer()
        beats = 0
        while not self._stopped:
            beats = beats % 1_000_000_000 + 1
            self._beat.value = beats
            if self._timer:
                self._timer.wind(1)
            before = time.monotonic()
            time.sleep(_BEAT_SECONDS)
            with contained:
                if time.monotonic() - before > 3 * _BEAT_SECONDS and not self._stopped:
                    os.ftruncate(self._stacks, 0)  # whoever held the GIL has let go
                if self._each_second and beats % 4 == 0:
                    self._each_second()
        signal.pthread_sigmask(signal.SIG_BLOCK, {STACK_SIGNAL})

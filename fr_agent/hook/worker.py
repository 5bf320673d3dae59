"""In a rank's child, such as a loader worker: leaves its stack where the rank's hook finds it."""

from __future__ import annotations

import faulthandler
import os
import sys
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from fr_agent.hook import describe, descriptors, frames, heartbeat, native, process, spool, threads
from fr_agent.hook.guard import wrap
from fr_agent.hook.spool_files import File


def _catch(*numbers: int) -> None:
    for number in numbers:
        native.library.fr_catch_in_worker(number)


def _as_text(stack: list[frames.Place]) -> bytes:
    """As native/stacks.c writes it. faulthandler leaves the main thread out if there are many."""
    lines = ["Thread 0x0 (main thread):\n"]
    for function, file, line in stack[: describe.MAX_FRAMES]:
        lines.append(f'  File "{file}", line {line} in {function}\n')
    return "".join(lines).encode("ascii", "backslashreplace")


class Worker:
    def __init__(self, token: str) -> None:
        process.catch_exceptions()
        self._path = spool.path(token, os.getpid())
        frames.find_main()
        self._last: list[frames.Place] = []
        self._written: bool | None = False  # None if the file holds something else
        self._stopped = threads.Event()
        try:
            self._file = File(self._path, descriptors.STACKS)
        except OSError:
            return  # there is no spool to write to
        self._faults = native.variable("fr_faults")
        self._faults_seen = self._faults.value
        chooses = native.library.fr_find_python(sys.version_info[1], heartbeat.STACK_SIGNAL)
        faulthandler.register(heartbeat.STACK_SIGNAL, self._file.fileno(), not chooses)
        native.library.fr_start(-1, self._file.fileno(), -1, -1, -1)
        threads.start(self._run)
        _catch(SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGILL)
        # A loader's worker replaces three of these handlers, with ones that pass nothing on.
        torch = sys.modules.get("torch.utils.data._utils.signal_handling")
        if hasattr(torch, name := "_set_worker_signal_handlers"):
            wrap(torch, name, lambda *_: None, lambda *_: _catch(SIGSEGV, SIGBUS, SIGFPE))

    def stop(self) -> None:
        self._stopped.set()
        spool.remove(self._path)

    def _run(self) -> None:
        while not self._stopped.wait(1.0):
            self._sample()

    def _sample(self) -> None:
        """Write the stack once it has stood still for a second, and erase it when it moves."""
        if process.current:  # it has turned out to be a rank
            self.stop()
            return
        stack = frames.stacks((frames.main_thread(),)).get(frames.main_thread(), [])
        still, self._last = stack == self._last, stack
        if self._faults.value != self._faults_seen:
            # The file has a crash's stack. It is erased only if the worker survives that.
            self._faults_seen, self._written = self._faults.value, None
        elif still != self._written:
            self._written = still
            os.ftruncate(self._file.fileno(), 0)
            if still:
                os.write(self._file.fileno(), _as_text(stack))

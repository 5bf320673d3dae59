"""In a rank's child, such as a loader worker: leaves its stack where the rank's hook finds it."""

from __future__ import annotations

import os
import sys
import threading
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from fr_agent.hook import describe, descriptors, native, process, spool
from fr_agent.hook.guard import wrap
from fr_agent.hook.heartbeat import Heartbeat
from fr_agent.hook.spool_files import File


def _catch(*numbers: int) -> None:
    if native.library:
        for number in numbers:
            native.library.fr_catch_in_worker(number)


def _as_text(stack: list[describe.Place]) -> bytes:
    """As native/stacks.c writes it. faulthandler leaves the main thread out if there are many."""
    lines = ["Thread 0x0 (main thread):\n"]
    for function, file, line in stack[: describe.MAX_FRAMES]:
        lines.append(f'  File "{file}", line {line} in {function}\n')
    return "".join(lines).encode("ascii", "backslashreplace")


class Worker:
    def __init__(self, token: str) -> None:
        process.catch_exceptions()
        self._path = spool.path(token, os.getpid())
        self._main = threading.get_ident()
        self._last: list[describe.Place] = []
        self._written: bool | None = False  # None if the file holds something else
        self._heartbeat: Heartbeat | None = None
        try:
            self._file = File(self._path, descriptors.STACKS)
        except OSError:
            return  # there is no spool to write to
        native.load()
        self._faults = native.variable("fr_faults")
        self._faults_seen = self._faults.value
        self._heartbeat = Heartbeat(self._file, each_second=self._sample)
        _catch(SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGILL)
        # A loader's worker replaces three of these handlers, with ones that pass nothing on.
        torch = sys.modules.get("torch.utils.data._utils.signal_handling")
        if hasattr(torch, name := "_set_worker_signal_handlers"):
            wrap(torch, name, lambda *_: None, lambda *_: _catch(SIGSEGV, SIGBUS, SIGFPE))

    def stop(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            spool.remove(self._path)

    def _sample(self) -> None:
        """Write the stack once it has stood still for a second, and erase it when it moves."""
        if process.current:  # it has turned out to be a rank
            self.stop()
            return
        stack = describe.stack(sys._current_frames().get(self._main))
        still, self._last = stack == self._last, stack
        if self._faults.value != self._faults_seen:
            # The file has a crash's stack. It is erased only if the worker survives that.
            self._faults_seen, self._written = self._faults.value, None
        elif still != self._written:
            self._written = still
            os.ftruncate(self._file.fileno(), 0)
            if still:
                os.write(self._file.fileno(), _as_text(stack))

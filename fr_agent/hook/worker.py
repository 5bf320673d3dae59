"""In a rank's child, such as a loader worker: leaves its stack where the rank's hook finds it."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading

from fr_agent.hook import describe, descriptors, process, spool
from fr_agent.hook.heartbeat import Heartbeat
from fr_agent.hook.spool_files import File


class Worker:
    def __init__(self, token: str) -> None:
        process.catch_exceptions()
        self._path = spool.path(token, os.getpid())
        self._main = threading.get_ident()
        self._last: list[describe.Place] = []
        self._written = False
        self._heartbeat: Heartbeat | None = None
        try:
            self._file = File(self._path, descriptors.STACKS)
        except OSError:
            return  # there is no spool to write to
        self._heartbeat = Heartbeat(self._file, each_second=self._sample)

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
        if still != self._written:
            self._written = still
            os.ftruncate(self._file.fileno(), 0)
            if still:
                faulthandler.dump_traceback(self._file.fileno(), all_threads=True)

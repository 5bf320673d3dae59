"""In a rank's child, such as a loader worker: tells the rank where its stacks are.

It starts no thread: the kernel refuses some calls, such as unshare(CLONE_NEWUSER), to a process
that has several.
"""

from __future__ import annotations

import faulthandler
import os
import sys
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV

from fr_agent.hook import child_file, descriptors, native, process, spool, stack_reader
from fr_agent.hook.builtin import posix
from fr_agent.hook.guard import wrap
from fr_agent.hook.heartbeat import STACK_SIGNAL
from fr_agent.hook.spool_files import File


def _catch(*numbers: int) -> None:
    for number in numbers:
        native.library.fr_catch_in_worker(number)


class Worker:
    def __init__(self, token: str, name: str) -> None:
        process.catch_exceptions()
        self._path = spool.path(token, posix.getpid())
        try:
            number = File(self._path, descriptors.STACKS).fileno()
        except OSError:
            return  # there is no spool to write to
        chooses_threads = native.library.fr_find_python(sys.version_info[1], STACK_SIGNAL)
        faulthandler.register(STACK_SIGNAL, number, all_threads=not chooses_threads)
        native.library.fr_start_worker(number, os.fsencode(self._path))
        _catch(SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGILL)
        # A loader's worker replaces three of these handlers, with ones that pass nothing on.
        torch = sys.modules.get("torch.utils.data._utils.signal_handling")
        if hasattr(torch, function := "_set_worker_signal_handlers"):
            wrap(torch, function, lambda *_: None, lambda *_: _catch(SIGSEGV, SIGBUS, SIGFPE))
        descriptors.write(number, child_file.heading(stack_reader.own_addresses(), name))

    def stop(self) -> None:
        spool.remove(self._path)
        if deaths := sys.modules.get("fr_agent.hook.child_deaths"):
            deaths.look(urgent=True)

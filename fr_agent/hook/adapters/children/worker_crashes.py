"""In a rank's child, such as a loader worker: tells the rank where its stacks are.

It starts no thread: the kernel refuses some calls, such as unshare(CLONE_NEWUSER), to a process
that has several.
"""

from __future__ import annotations

import os
from _signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV  # type: ignore[import-not-found]

from fr_agent.hook import native
from fr_agent.hook.adapters.children import child_file, stack_reader
from fr_agent.hook.adapters.python.native_stacks import lend_stack_writer
from fr_agent.hook.core import events, loader
from fr_agent.hook.core.adapter import Adapter
from fr_agent.hook.core.builtin import posix
from fr_agent.hook.transport import descriptors, spool
from fr_agent.hook.transport.spool_files import File

adapter = Adapter(
    __name__,
    "In a rank's worker, leaves the stack of a crash, and tells the rank where its stacks lie",
    ran_on="Python 3.10 to 3.14",
    misses="the stacks of workers",
)
_HANDLERS = adapter.change(
    "In a worker, handlers for SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE and `SIGRTMAX-3`",
    "Write the stack, and pass the signal on. The last is never sent",
)


def catch(*numbers: int) -> None:
    """Again, after a library has replaced the handlers."""
    for number in numbers if _HANDLERS.is_made else ():
        native.library.fr_catch_in_worker(number)


@adapter.on(events.WORKER)
def _begin(token: str, name: str) -> None:
    path = spool.path(token, posix.getpid())
    try:
        number = File(path, descriptors.STACKS).fileno()
    except OSError:
        return  # there is no spool to write to
    lend_stack_writer(number)
    native.library.fr_start_worker(number, os.fsencode(path))
    _HANDLERS.record(native.library.fr_restore_worker_handlers)
    catch(SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGILL)
    descriptors.write(number, child_file.heading(stack_reader.own_addresses(), name))


@adapter.on(events.ENDING)
def _end() -> None:
    for token in loader.lasting.get(events.WORKER, ())[:1]:
        spool.remove(spool.path(token, posix.getpid()))


adapter.on(events.FORKED)(_HANDLERS.undo)

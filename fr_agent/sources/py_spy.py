"""The stack of a process that cannot give its own, where ptrace is allowed."""

import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterator, Sequence

import msgspec

from fr_agent.model import Frame, Thread
from fr_agent.sources.source import Source, Target
from fr_agent.store.process import Facts
from fr_agent.wire.stack_text import HOLDS_GIL, MAIN, OTHER

TIMEOUT_SECONDS = 5
_MAX_FRAMES = 128
_MAX_THREADS = 128


class Variable(msgspec.Struct, frozen=True):
    """It may hold a secret, so it is never stored or shown."""

    name: str
    addr: int
    repr: str | None = None


class DumpedFrame(msgspec.Struct, frozen=True):
    name: str
    filename: str
    line: int
    locals: tuple[Variable, ...] | None = None


class DumpedThread(msgspec.Struct, frozen=True):
    owns_gil: bool
    frames: tuple[DumpedFrame, ...]
    thread_id: int = 0
    os_thread_id: int | None = None

    @property
    def stack(self) -> tuple[Frame, ...]:
        theirs = (f for f in self.frames[:_MAX_FRAMES] if "/fr_agent/hook/" not in f.filename)
        return tuple(Frame(f.name.rpartition(".")[2], f.filename, f.line) for f in theirs)


class PySpy(Source):
    name = "py_spy"
    _asked: frozenset[object] = frozenset()

    def observe(self, targets: Sequence[Target]) -> Iterator[Facts]:
        """Reads a process once each time that it stops or falls silent."""
        needy = {(t.pid, t.needs_stacks): t for t in targets if t.pid and t.needs_stacks}
        asked, self._asked = self._asked, frozenset(needy)
        for target in (target for key, target in needy.items() if key not in asked):
            began = time.time()
            if threads := read_stacks(target.pid, target.needs_stacks == "silent"):
                yield Facts(target.hello, began, threads=threads)


def program() -> str | None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("py-spy", path=path)


def dump(pid: int, variables: bool = False) -> list[DumpedThread]:
    """A process's threads, the main one first. It reads its memory without pausing it.

    Gives nothing where that is not allowed, and now and then when the process runs meanwhile.
    """
    command = [program() or "py-spy", "dump", "--nonblocking", "--json", "--pid", str(pid)]
    command += ["--locals"] * variables
    try:
        done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, check=True)
        listed = msgspec.json.decode(done.stdout, type=list[DumpedThread])
    except (OSError, subprocess.SubprocessError, ValueError, msgspec.MsgspecError):
        return []
    # Python lists the main thread last.
    running = (thread for thread in reversed(listed) if thread.frames)
    return [t for t in running if not t.frames[-1].filename.endswith("/hook/threads.py")]


def read_stacks(pid: int, only_if_gil_held: bool = False) -> tuple[Thread, ...]:
    dumped = dump(pid)
    if only_if_gil_held and not any(thread.owns_gil for thread in dumped):
        return ()
    threads = [
        Thread(
            MAIN if not index else HOLDS_GIL if thread.owns_gil and only_if_gil_held else OTHER,
            thread.stack,
            main=not index,
        )
        for index, thread in enumerate(dumped)
    ]
    return tuple(sorted(threads, key=lambda thread: thread.name != HOLDS_GIL)[:_MAX_THREADS])

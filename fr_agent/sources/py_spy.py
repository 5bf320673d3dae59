"""The stack of a process that cannot give its own, where ptrace is allowed."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Iterator, Sequence

from fr_agent.model import Frame, Thread
from fr_agent.sources.source import Source, Target
from fr_agent.store.process import Facts
from fr_agent.wire.stack_text import HOLDS_GIL, MAIN, OTHER

_TIMEOUT_SECONDS = 5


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


def read_stacks(pid: int, only_if_gil_held: bool = False) -> tuple[Thread, ...]:
    """Reads its memory without pausing it. Gives nothing where that is not allowed."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    program = shutil.which("py-spy", path=path)
    if program is None:
        return ()
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
        listed = json.loads(done.stdout)
        held = [thread["owns_gil"] for thread in listed]
        if only_if_gil_held and not any(held):
            return ()
        stacks = [
            [
                Frame(f["name"].rpartition(".")[2], f["filename"], f["line"])
                for f in thread["frames"][:128]
            ]
            for thread in listed
        ]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        return ()
    # Python lists the main thread last.
    every = zip(reversed(stacks), reversed(held), strict=True)
    theirs = [(s, gil) for s, gil in every if s and not s[-1].file.endswith("/hook/threads.py")]
    threads = [
        Thread(
            MAIN if not index else HOLDS_GIL if holds_gil and only_if_gil_held else OTHER,
            tuple(frame for frame in stack if "/fr_agent/hook/" not in frame.file),
            main=not index,
        )
        for index, (stack, holds_gil) in enumerate(theirs)
    ]
    return tuple(sorted(threads, key=lambda thread: thread.name != HOLDS_GIL)[:128])

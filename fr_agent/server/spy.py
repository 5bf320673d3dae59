"""The stack of a process that cannot give its own, where ptrace is allowed."""

import json
import os
import shutil
import subprocess
import sysconfig

from fr_agent.model import Frame, Thread

_TIMEOUT_SECONDS = 5


def find_py_spy() -> str | None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("py-spy", path=path)


def read_stacks(pid: int, only_if_gil_held: bool = False) -> tuple[Thread, ...]:
    """Reads its memory without pausing it. Gives nothing where that is not allowed."""
    program = find_py_spy()
    if program is None:
        return ()
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True)
        listed = json.loads(done.stdout)
        if only_if_gil_held and not any(thread["owns_gil"] for thread in listed):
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
    theirs = [s for s in reversed(stacks) if s and not s[-1].file.endswith("/hook/threads.py")]
    return tuple(
        Thread(
            "another thread" if index else "main thread",
            tuple(frame for frame in stack if "/fr_agent/hook/" not in frame.file),
            main=not index,
        )
        for index, stack in enumerate(theirs[:128])
    )

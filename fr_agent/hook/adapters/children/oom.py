"""Whether a process's cgroup has lately counted an OOM kill. The daemon uses it too."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable

from fr_agent.hook.core.builtin import time

Read = Callable[[str], bytes]  # a file's contents, or nothing

_SAMPLE_SECONDS = 1.0
_SAMPLES = 4  # a large process takes seconds to die
_COUNT = re.compile(rb"(?m)^oom_kill (\d+)")


def _counter_file(read: Read, pid: int | str) -> str:
    ours = read("/proc/self/cgroup").splitlines()
    for line in read(f"/proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.decode(errors="surrogateescape").split(":", 2)
        if ".." in group or (controllers and "memory" not in controllers.split(",")):
            continue
        # Inside a container, the mount may be the reader's own group, and counts only for that.
        for place in (group, "") if line in ours else (group,):
            old = f"/sys/fs/cgroup/memory{place}/memory.oom_control"
            path = old if controllers else f"/sys/fs/cgroup{place}/memory.events"
            if read(path):
                return path
    return ""


class OomKills:
    def __init__(self, read: Read, pid: int | str = "self") -> None:
        self._read, self._file = read, _counter_file(read, pid)
        self._counts: deque[int] = deque(maxlen=_SAMPLES)
        self._sampled_at = 0.0

    def _count(self) -> int | None:
        found = self._file and _COUNT.search(self._read(self._file))
        return int(found[1]) if found else None

    def sample(self) -> None:
        """Call it at least once a second while the process lives."""
        since = time.monotonic() - self._sampled_at
        if since < _SAMPLE_SECONDS:
            return
        self._sampled_at += since
        if since > _SAMPLES * _SAMPLE_SECONDS:
            self._counts.clear()
        if (count := self._count()) is not None:
            self._counts.append(count)

    def rose(self) -> bool:
        count = self._count()
        return count is not None and count > min(self._counts, default=count)

"""Whether this process's cgroup has lately counted an OOM kill."""

from __future__ import annotations

import os
import re
from collections import deque

from fr_agent.hook.core.builtin import time
from fr_agent.hook.transport import descriptors

_SAMPLE_SECONDS = 1.0
_SAMPLES = 4  # a large process takes seconds to die


def _counter_file() -> str:
    for line in os.fsdecode(descriptors.read("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if ".." in group or (controllers and "memory" not in controllers.split(",")):
            continue
        # Inside a container, the mount may already be the process's own group.
        for place in (group, ""):
            old = f"/sys/fs/cgroup/memory{place}/memory.oom_control"
            path = old if controllers else f"/sys/fs/cgroup{place}/memory.events"
            if os.path.exists(path):
                return path
    return ""


class OomKills:
    def __init__(self) -> None:
        self._file = _counter_file()
        self._counts: deque[int] = deque(maxlen=_SAMPLES)
        self._sampled_at = 0.0

    def _count(self) -> int | None:
        found = self._file and re.search(rb"(?m)^oom_kill (\d+)", descriptors.read(self._file))
        return int(found[1]) if found else None

    def sample(self) -> None:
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

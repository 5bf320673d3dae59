import os
from contextlib import suppress
from pathlib import Path

import pytest


@pytest.fixture
def small_cgroup():
    """A memory cgroup of 100 MB, inside this process's own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    old = [path for _, controllers, path in lines if "memory" in controllers]
    parent = f"/sys/fs/cgroup/memory{old[0]}" if old else f"/sys/fs/cgroup{lines[-1][2]}"
    group = Path(parent, f"fr-agent-test-{os.getpid()}")
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(100 << 20))
    except OSError as error:
        with suppress(OSError):
            group.rmdir()
        pytest.skip(f"cannot make a memory cgroup: {error}")
    yield group
    group.rmdir()

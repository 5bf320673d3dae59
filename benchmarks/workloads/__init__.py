"""Programs that rig.workload runs. Each takes its options as JSON and prints its result as JSON."""

import sys
import time
from collections.abc import Callable
from pathlib import Path


def hook_cpu_seconds() -> float:
    """The CPU time of the hook's Python threads so far. It does not import the hook."""
    threads = sys.modules.get("fr_agent.hook.core.threads")
    ids = list(threads.own.values()) if threads else []
    return (
        sum(int(Path(f"/proc/self/task/{n}/schedstat").read_text().split()[0]) for n in ids) / 1e9
    )


def cost(work: Callable[[], object]) -> dict[str, float]:
    began, process, hook = time.perf_counter(), time.process_time(), hook_cpu_seconds()
    work()
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "process_percent": (time.process_time() - process) / seconds * 100,
        "hook_percent": (hook_cpu_seconds() - hook) / seconds * 100,
    }

"""The hook's CPU, memory and losses at 500 collectives a second, and its CPU when idle.

One Gloo rank with a full ring sleeps between collectives, and then issues none. The cost is the
whole process's CPU time and peak resident memory, less those of the run without the hook in the
same round. The time of the hook's Python threads alone, which is less noisy, is given beside it.
Records lost are the larger of the daemon's own count, and those issued less those it received.
"""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.rig import serve, workload
from benchmarks.table import Row, alternate, excess, spread

Result = dict[str, Any]


def run(quick: bool) -> list[Row]:
    rounds, seconds, idle_seconds = (1, 3, 2) if quick else (2, 8, 4)

    def measure(hooked: bool) -> Result:
        if not hooked:
            return workload("collectives", None, seconds=seconds / 2, idle_seconds=1)
        with serve() as daemon:
            result = workload("collectives", daemon, seconds=seconds, idle_seconds=idle_seconds)
            # One record is the hook's own, of init_process_group.
            missing = result["issued"] + 1 - daemon.count("records_received")
            return result | {"lost": max(daemon.count("records_lost"), missing)}

    runs = alternate([False, True], rounds, measure)

    def added(figure: Callable[[Result], float]) -> tuple[list[float], list[float]]:
        baselines = [figure(result) for result in runs[False]]
        return excess([figure(result) for result in runs[True]], baselines), baselines

    def cpu(what: str, phase: str, limit: float) -> Row:
        extra, baselines = added(lambda result: result[phase]["process_percent"])
        own = [result[phase]["hook_percent"] for result in runs[True]]
        return Row(
            what,
            f"{spread(extra, '%', '+.2f')}; its threads alone {spread(own, '%', '.2f')}",
            f"no hook: {spread(baselines, '%', '.2f')}",
            f"at most {limit}% of a core",
            max(median(extra), median(own)) <= limit,
        )

    memory, baselines = added(lambda result: result["megabytes"])
    rate = median(result["rate"] for result in runs[True])
    lost, issued = (sum(result[key] for result in runs[True]) for key in ("lost", "issued"))
    return [
        cpu(f"Hook's CPU at {rate:.0f} collectives a second", "busy", 5),
        Row(
            "Hook's peak memory",
            spread(memory, " MB", "+.1f"),
            f"no hook: {spread(baselines, ' MB', '.0f')}",
            "at most 40 MB",
            median(memory) <= 40,
        ),
        Row("Records that the hook lost", f"{lost:,} of {issued:,}", "", "none", lost == 0),
        cpu("Hook's CPU when idle", "idle", 0.15),
    ]

"""Step time of a real DDP job, with and without the hook.

Up to two Gloo ranks train with a full Flight Recorder ring, each on a core of its own and with one
core left free. So a two-core machine runs one rank: two would hide each other's pauses. A first
run, which is not counted, sizes the batch for steps of about 70 ms. A run's figure is its mean
step, so the hook's rare dumps count in full. Runs alternate, and each is compared with the other
run of its round.

A shared machine's speed drifts by more than the target. The time for which the training thread is
held up does not drift with it, so it is given too.
"""

import os
from contextlib import nullcontext
from statistics import median

from benchmarks.rig import serve, workload
from benchmarks.table import Row, alternate, excess, spread
from fr_agent.text import count


def run(quick: bool) -> list[Row]:
    rounds, steps = (1, 15) if quick else (8, 85)
    ranks = 2 if len(os.sched_getaffinity(0)) > 2 else 1
    batch = 128 if quick else workload("ddp", None, ranks=ranks, steps=1)["batch"]

    def measure(hooked: bool) -> tuple[float, float]:
        with serve() if hooked else nullcontext() as daemon:
            result = workload("ddp", daemon, ranks=ranks, steps=steps, batch=batch)
        return result["step_seconds"] * 1e3, 100 * result["off_cpu_seconds"] / result[
            "step_seconds"
        ]

    both = alternate([False, True], rounds, measure)
    runs, off = (
        {hooked: [run[at] for run in its] for hooked, its in both.items()} for at in (0, 1)
    )
    added = [
        (hooked / bare - 1) * 100 for bare, hooked in zip(runs[False], runs[True], strict=True)
    ]
    return [
        Row(
            f"Step time of a DDP job of {count(ranks, 'rank')}",
            f"{spread(added, '%', '+.1f')}: {spread(runs[True], ' ms')}",
            f"no hook: {spread(runs[False], ' ms')}",
            "at most +1%",
            median(added) <= 1,
        ),
        Row(
            "Share of a step in which its thread does not run",
            spread(excess(off[True], off[False]), "%", "+.2f"),
            f"no hook: {spread(off[False], '%', '.2f')}",
        ),
    ]

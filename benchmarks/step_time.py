"""Step time of a real DDP job, with and without the hook.

Up to two Gloo ranks train with a full Flight Recorder ring, each on a core of its own and with one
core left free. So a two-core machine runs one rank: two would hide each other's pauses. A first
run, which is not counted, sizes the batch for steps of about 70 ms. A run's figure is its mean
step, so the hook's rare dumps count in full. Runs alternate, and each is compared with the other
run of its round.
"""

import os
from contextlib import nullcontext
from statistics import median

from benchmarks.rig import serve, workload
from benchmarks.table import Row, alternate, spread
from fr_agent.text import count


def run(quick: bool) -> list[Row]:
    rounds, steps = (1, 15) if quick else (8, 85)
    ranks = 2 if len(os.sched_getaffinity(0)) > 2 else 1
    batch = 128 if quick else workload("ddp", None, ranks=ranks, steps=1)["batch"]

    def step_ms(hooked: bool) -> float:
        with serve() if hooked else nullcontext() as daemon:
            result = workload("ddp", daemon, ranks=ranks, steps=steps, batch=batch)
        return float(result["step_seconds"] * 1e3)

    runs = alternate([False, True], rounds, step_ms)
    added = [(on / off - 1) * 100 for off, on in zip(runs[False], runs[True], strict=True)]
    return [
        Row(
            f"Step time of a DDP job of {count(ranks, 'rank')}",
            f"{spread(added, '%', '+.1f')}: {spread(runs[True], ' ms')}",
            f"no hook: {spread(runs[False], ' ms')}",
            "at most +1%",
            median(added) <= 1,
        )
    ]

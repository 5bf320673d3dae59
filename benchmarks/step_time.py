"""Step time of a real DDP job, with and without the hook.

Two Gloo ranks train with a full Flight Recorder ring. Their training threads keep off the last
core, so on a two-core machine they share one. A first run, which is not counted, sizes the batch
for steps of about 70 ms. A run's figure is its mean step, so the hook's rare dumps count in full.
Runs alternate, and each is compared with the other run of its round.
"""

from contextlib import nullcontext
from statistics import median

from benchmarks.rig import serve, workload
from benchmarks.table import Row, alternate, spread


def run(quick: bool) -> list[Row]:
    rounds, steps = (1, 15) if quick else (4, 85)
    batch = 128 if quick else workload("ddp", None, ranks=2, steps=1)["batch"]

    def step_ms(hooked: bool) -> float:
        with serve() if hooked else nullcontext() as daemon:
            result = workload("ddp", daemon, ranks=2, steps=steps, batch=batch)
        return float(result["step_seconds"] * 1e3)

    runs = alternate([False, True], rounds, step_ms)
    added = [(on / off - 1) * 100 for off, on in zip(runs[False], runs[True], strict=True)]
    return [
        Row(
            "Step time of a DDP job",
            f"{spread(added, '%', '+.1f')}: {spread(runs[True], ' ms')}",
            f"no hook: {spread(runs[False], ' ms')}",
            "at most +1%",
            median(added) <= 1,
        )
    ]

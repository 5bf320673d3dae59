"""Pauses of a Python loop that issues 500 collectives a second.

Between collectives the loop spins in Python, so it always wants the GIL. Each collective gives one
sample: the longest time between two readings of the clock, the collective's own time included. A
run's figure is the 99.9th percentile of its samples. The hook's dumps are about as rare as that, so
the longest pause is given too. Three variants alternate: no hook, the hook with a real daemon, and
a thread that calls `_dump_fr_trace` and `pickle.loads` four times a second.
"""

import math
from contextlib import nullcontext
from statistics import median

from benchmarks.rig import serve, workload
from benchmarks.table import Row, alternate, excess, spread


def run(quick: bool) -> list[Row]:
    rounds, seconds = (1, 2) if quick else (3, 12)

    def pauses_ms(variant: str) -> list[float]:
        poll = variant == "polling"
        with serve() if variant == "hook" else nullcontext() as daemon:
            # Polling's pauses are frequent, so a shorter run shows them.
            length = 2 if poll else seconds
            result = workload("collectives", daemon, seconds=length, spin=True, poll=poll)
        return sorted(pause * 1e3 for pause in result["pauses"])

    runs = alternate(["none", "hook", "polling"], rounds, pauses_ms)
    tail = {name: [p[math.ceil(len(p) * 0.999) - 1] for p in its] for name, its in runs.items()}
    longest = {name: [p[-1] for p in its] for name, its in runs.items()}
    added = excess(tail["hook"], tail["none"])

    def others(figures: dict[str, list[float]]) -> str:
        none, polling = spread(figures["none"], " ms"), spread(figures["polling"], " ms")
        return f"no hook: {none}; polling: {polling}"

    return [
        Row(
            "Pauses at 500 collectives a second, 99.9th percentile",
            f"{spread(added, ' ms', '+.1f')}: {spread(tail['hook'], ' ms')}",
            others(tail),
            "at most +2 ms",
            median(added) <= 2,
        ),
        Row("Longest pause", spread(longest["hook"], " ms"), others(longest)),
    ]

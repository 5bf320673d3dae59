"""What one operation costs through `Recorder`: `record`, `started` and `completed`.

A process reports 5,000 operations a second to a real daemon, in timed batches. The caller's cost
is the batches' wall time over all operations, so the loop, garbage collection and any wait for the
GIL count. The reporter's cost is the CPU time of the hook's thread, which encodes and sends them
and holds the GIL meanwhile. Every operation must reach the daemon.
"""

from statistics import median

from benchmarks.rig import BenchmarkError, serve, workload
from benchmarks.table import Row, spread

RATE = 5000


def run(quick: bool) -> list[Row]:
    with serve() as daemon:
        runs = [
            workload("operations", daemon, seconds=1 if quick else 2, rate=RATE)
            for _ in range(1 if quick else 3)
        ]
        issued, received = sum(r["issued"] for r in runs), daemon.count("records_received")
    if received < issued:
        raise BenchmarkError(f"the daemon received {received} of {issued} operations")
    caller, reporter = ([r[key] for r in runs] for key in ("caller_us", "reporter_us"))
    return [
        Row(
            "`Recorder`, the caller's time per operation",
            spread(caller, " µs", ".2f"),
            target="at most 5 µs",
            met=median(caller) <= 5,
        ),
        Row(
            f"`Recorder`, the reporter thread's CPU per operation at {RATE:,} a second",
            spread(reporter, " µs"),
        ),
    ]

"""`fr-agent analyze` against PyTorch's `torchfrtrace`, on the same 512 dumps of 2,000 entries.

The dumps, time and memory are as in benchmarks/analyze.py. torchfrtrace takes minutes, so it runs
once, between runs of `analyze`. It uses one core, and `analyze` up to eight.
"""

from statistics import median

from benchmarks import offline
from benchmarks.rig import scratch
from benchmarks.table import Row, spread
from simulator import large

TARGET = 15  # times faster


def run(quick: bool) -> list[Row]:
    size = 16 if quick else 512
    job = large(size, offline.ENTRIES)
    with scratch() as folder:
        job.write(folder)
        ours = [offline.analyze(folder, job.culprit)]
        theirs, named = offline.torchfrtrace(folder, job.culprit)
        ours += [offline.analyze(folder, job.culprit) for _ in range(1 if quick else 2)]
    seconds, megabytes = [c.seconds for c in ours], [c.megabytes for c in ours]
    faster, share = theirs.seconds / median(seconds), median(megabytes) / theirs.megabytes
    what = f"`analyze`, {size} ranks of {offline.ENTRIES:,} entries"
    return [
        Row(
            f"{what}: time",
            f"{spread(seconds, ' s')}, {faster:.1f} times faster; names the culprit",
            f"torchfrtrace: {spread([theirs.seconds], ' s')}; "
            + ("lists the culprit" if named else "does not list the culprit"),
            f"{TARGET} times faster",
            faster >= TARGET,
        ),
        Row(
            f"{what}: peak memory",
            f"{spread(megabytes, ' MB', '.0f')}, {share:.0%} as much",
            f"torchfrtrace: {spread([theirs.megabytes], ' MB', '.0f')}",
            "at most 25%",
            share <= 0.25,
        ),
    ]

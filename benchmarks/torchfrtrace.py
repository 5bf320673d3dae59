"""`fr-agent analyze` against PyTorch's `torchfrtrace`, on the same dumps of 2,000 entries.

One set is 512 dumps as torch writes them. The other is 256 with stacks, from `pickle.dumps`.
The dumps, time and memory are as in benchmarks/analyze.py. torchfrtrace takes minutes, so it runs
once, between runs of `analyze`. It uses one core, and `analyze` up to eight.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks import offline
from benchmarks.rig import scratch
from benchmarks.table import Row, spread
from simulator import LargeJob, large


def run(quick: bool) -> list[Row]:
    return [
        *_compare(512, f"of {offline.ENTRIES:,} entries", LargeJob.write, 15, quick),
        *_compare(256, "with stacks, from `pickle.dumps`", offline.write_from_python, 30, quick),
    ]


def _compare(
    size: int, kind: str, write: Callable[[LargeJob, Path], None], target: int, quick: bool
) -> list[Row]:
    size = 16 if quick else size
    job = large(size, offline.ENTRIES)
    with scratch() as folder:
        write(job, folder)
        ours = [offline.analyze(folder, job.culprit)]
        theirs, named = offline.torchfrtrace(folder, job.culprit)
        ours += [offline.analyze(folder, job.culprit) for _ in range(1 if quick else 2)]
    seconds, megabytes = [c.seconds for c in ours], [c.megabytes for c in ours]
    faster, share = theirs.seconds / median(seconds), median(megabytes) / theirs.megabytes
    what = f"`analyze`, {size} ranks {kind}"
    return [
        Row(
            f"{what}: time",
            f"{spread(seconds, ' s')}, {faster:.1f} times faster; names the culprit",
            f"torchfrtrace: {spread([theirs.seconds], ' s')}; "
            + ("lists the culprit" if named else "does not list the culprit"),
            f"{target} times faster",
            faster >= target,
        ),
        Row(
            f"{what}: peak memory",
            f"{spread(megabytes, ' MB', '.0f')}, {share:.0%} as much",
            f"torchfrtrace: {spread([theirs.megabytes], ' MB', '.0f')}",
            "at most 25%",
            share <= 0.25,
        ),
    ]

"""How `fr-agent analyze` grows with the number of ranks.

The dumps are those of a simulated tensor- and data-parallel job with one stalled rank, 2,000
entries each. They are written just before they are read, and the largest set takes about 1.5 GB of
the temporary folder. Time is the whole command's. Memory is the sum of the peaks of the command
and its workers. Every run must blame the stalled rank alone. Growth counts as linear if a rank of
the largest job costs at most 1.25 times the time and memory of a rank of any smaller one.

benchmarks/torchfrtrace.py compares the same input.
"""

from statistics import median

from benchmarks import offline
from benchmarks.rig import scratch
from benchmarks.table import Row, spread
from simulator import large


def run(quick: bool) -> list[Row]:
    rounds = {48: 1, 128: 1} if quick else {512: 2, 1536: 1, 5120: 1}
    rows, seconds_each, megabytes_each = [], [], []
    for size, count in rounds.items():
        job = large(size, offline.ENTRIES)
        with scratch() as folder:
            job.write(folder)
            costs = [offline.analyze(folder, job.culprit) for _ in range(count)]
        seconds, megabytes = [c.seconds for c in costs], [c.megabytes for c in costs]
        seconds_each.append(median(seconds) / size)
        megabytes_each.append(median(megabytes) / size)
        measured = f"{spread(seconds, ' s')}; {spread(megabytes, ' MB', '.0f')}"
        rows.append(Row(f"`analyze`, {size:,} ranks of {offline.ENTRIES:,} entries", measured))
    time, memory = (each[-1] / min(each[:-1]) for each in (seconds_each, megabytes_each))
    growth = Row(
        f"`analyze`, cost per rank at {max(rounds):,} ranks",
        f"{time:.2f} times the time, {memory:.2f} times the memory",
        "the cheapest smaller job",
        "linear: at most 1.25 times",
        max(time, memory) <= 1.25,
    )
    return [*rows, growth]

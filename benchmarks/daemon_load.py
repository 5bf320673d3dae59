"""The daemon under 8 ranks of 1,000 records a second each, with every exporter on.

A light sender plays the ranks. It sends what is new in a 2,000-entry ring, in nccl2's form,
whenever the hook's own `Cadence` calls for one, and pulses and stacks as often as the hook does.
All eight dump at once, as a job's ranks do. Metrics are scraped about once a second, traces go to
an OTLP receiver on loopback, and the incident page and GPU sampling are on; without a GPU the
sampler has nothing to read. CPU is taken over windows that each span whole dump periods, after a
warm-up. Memory is the peak of the daemon and its children.
"""

import importlib
import time
from contextlib import closing
from itertools import pairwise
from statistics import median

from benchmarks.rig import BenchmarkError, Daemon, serve, wait_for
from benchmarks.sender import CYCLE, RANKS, RATE, RING, Ranks, Traffic, activity, pulse
from benchmarks.table import Row, spread
from fr_agent.hook.adapters.pytorch.cadence import Cadence

_DUMP_CPU_SECONDS = 0.002  # what a dump costs a real rank, which Cadence takes into account
_WARM_UP_DUMPS = 2


def _play(
    daemon: Daemon, ranks: Ranks, dumps: int
) -> tuple[int, list[tuple[float, float]], list[float]]:
    """The records sent, the time and the daemon's CPU before each dump, and the scrapes' times."""
    traffic, cadence = Traffic(), Cadence(RING, sampled=False)
    marks: list[tuple[float, float]] = []
    scrapes_ms, sent = [], 0
    began = pulsed_at = scraped_at = time.monotonic()
    while len(marks) < dumps:
        now = time.monotonic()
        issued = RING + int((now - began) * RATE) // CYCLE * CYCLE
        cadence.observe({0: (issued, issued)}, now)
        if now - pulsed_at >= 0.35:
            pulsed_at = now
            ranks.send(pulse(behind=True))
        if cadence.due(now, time.time(), stall_after=10):
            marks.append((now, daemon.cpu_seconds()))
            cadence.end(cadence.begin(now, time.time()), _DUMP_CPU_SECONDS)
            ranks.send(traffic.ring_dump(sent, issued))
            sent = issued
        if now - scraped_at >= 0.95:
            ranks.send(activity())
            scraped_at, asked_at = now, time.monotonic()
            daemon.scrape()
            scrapes_ms.append((time.monotonic() - asked_at) * 1e3)
        time.sleep(max(now + cadence.tick_seconds(now) - time.monotonic(), 0))
    return issued * RANKS, marks, scrapes_ms


def run(quick: bool) -> list[Row]:
    windows, period = (1, 3) if quick else (4, 4)
    # Imported by name, since test helpers have no types.
    collector = importlib.import_module("tests.servers.otlp").OtlpReceiver("grpc")
    with (
        collector,
        serve(collector.environment) as daemon,
        closing(Ranks(daemon.socket)) as ranks,
    ):
        sent, marks, scrapes_ms = _play(daemon, ranks, _WARM_UP_DUMPS + windows * period + 1)
        wait_for(lambda: daemon.count("records_received") >= sent, 5)
        missing = sent - daemon.count("records_received")
        lost = max(daemon.count("records_lost"), missing) + daemon.count("records_shed")
        megabytes = daemon.peak_megabytes()
        if findings := daemon.findings():
            raise BenchmarkError(f"the job is healthy, yet: {findings[0]['summary']}")
        if not wait_for(lambda: collector.spans, 10):
            raise BenchmarkError("no span reached the collector")
    cpu = [
        (used - before) / (end - start) * 100
        for (start, before), (end, used) in pairwise(marks[_WARM_UP_DUMPS::period])
    ]
    return [
        Row(
            f"Daemon's CPU at {RANKS} ranks of {RATE:,} records a second",
            spread(cpu, "%"),
            target="at most 25% of a core",
            met=median(cpu) <= 25,
        ),
        Row("Daemon's peak memory", f"{megabytes:.0f} MB", "", "at most 150 MB", megabytes <= 150),
        Row("Records that the daemon lost", f"{lost:,} of {sent:,}", "", "none", lost == 0),
        Row("Scrape", spread(scrapes_ms, " ms"), "", "each under 100 ms", max(scrapes_ms) < 100),
    ]

"""The Prometheus exporter. docs/metrics.md lists every series."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fr_agent import __version__
from fr_agent.export.metrics.gpus import gpu_series
from fr_agent.export.metrics.jobs import job_series
from fr_agent.export.metrics.series import Series
from fr_agent.export.metrics.traffic import Traffic
from fr_agent.health import Event, Health
from fr_agent.model import Gpu, JobState, Record, Source

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_HEALTH: dict[Event, str] = {
    "records_received": "Records taken from ranks.",
    "records_lost": "Records overwritten in a trainer before they were read.",
    "records_shed": "Records dropped by the daemon, beyond its intake limit.",
    "messages_malformed": "Messages refused as malformed.",
    "messages_oversized": "Messages refused as too large.",
    "streams_refused": "Ranks' streams that were refused.",
    "queries_refused": "Queries that were refused.",
    "hook_errors": "Errors that hooks contained and reported.",
    "internal_errors": "Errors that the daemon contained.",
    "incidents_saved": "Incidents written to disk.",
    "incidents_failed": "Incidents that could not be written.",
    "spans_exported": "Spans delivered to the trace collector.",
    "spans_dropped": "Spans that were not delivered.",
}


class Metrics(Collector):
    """Keeps the latest published state, and turns it into series only when scraped."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._traffic = Traffic()
        # Each of these is replaced whole, so a scrape reads them without a lock.
        self._jobs: Sequence[JobState] = ()
        self._gpus: tuple[str, Mapping[str, Gpu], Mapping[tuple[str, int], int]] = ("off", {}, {})
        self._diagnoses = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def records(self, source: Source, records: Sequence[Record]) -> None:
        self._traffic.add(source, records)

    def publish(self, jobs: Sequence[JobState]) -> None:
        self._jobs = tuple(jobs)
        self._diagnoses += 1
        self._traffic.keep({job.snapshot.job for job in jobs})

    def publish_gpus(
        self, status: str, gpus: Mapping[str, Gpu], xids: Mapping[tuple[str, int], int]
    ) -> None:
        """Take the sampler's status, the GPUs by UUID, and Xid counts by UUID and code."""
        self._gpus = (status, dict(gpus), dict(xids))

    def close(self) -> None:
        """Nothing is queued: Prometheus pulls."""

    def render(self) -> bytes:
        """The body of /metrics, of type CONTENT_TYPE."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        series = Series()
        series.gauge("build_info", "The agent's version.", {"version": __version__}, 1)
        series.counter("diagnoses", "Rounds of diagnosis completed.", {}, self._diagnoses)
        for event, number in self._health.counts().items():
            series.counter(event, _HEALTH.get(event, f"Count of {event}."), {}, number)
        job_series(series, self._jobs)
        self._traffic.write(series)
        gpu_series(series, *self._gpus)
        return series.families()

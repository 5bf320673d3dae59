"""Collectives and incidents as OpenTelemetry traces."""

import os
import threading
import time
from collections.abc import Callable, Sequence

from fr_agent.config import Settings
from fr_agent.export.traces.environment import requested_transport
from fr_agent.export.traces.incident import incident_spans
from fr_agent.export.traces.job import SETTLE_SECONDS, JobTracer
from fr_agent.export.traces.queue import Collector, SpanQueue
from fr_agent.health import Health
from fr_agent.model import Finding, JobState, Record, Source

MAX_JOBS = 256
MAX_REMEMBERED_SPANS = 4_096


class Traces:
    """An `Exporter`. With `collectives` off it sends only incidents."""

    def __init__(
        self,
        collector: Collector,
        settings: Settings,
        health: Health,
        collectives: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._collectives, self._clock = settings, collectives, clock
        self._queue = SpanQueue(collector, health)
        self._lock = threading.Lock()
        self._jobs: dict[tuple[str, str], JobTracer] = {}
        self._incident_spans: dict[str, None] = {}  # the ids already sent, oldest first

    def records(self, source: Source, records: Sequence[Record]) -> None:
        if self._collectives:
            with self._lock:
                self._tracer(source.job, source.attempt).records(source, records, self._clock())

    def publish(self, jobs: Sequence[JobState]) -> None:
        if not self._collectives:
            return
        with self._lock:
            now = self._clock()
            listed = {(state.snapshot.job, state.snapshot.attempt): state for state in jobs}
            for key, tracer in list(self._jobs.items()):
                # A job's first records can come in before the first state that lists it.
                if key not in listed and now - tracer.used_at >= SETTLE_SECONDS:
                    self._jobs.pop(key).flush()
            for key, state in listed.items():
                if key in self._jobs and self._jobs[key].ended and not state.snapshot.ended:
                    self._jobs.pop(key).flush()  # run again under the same name
                if key in self._jobs or not state.snapshot.ended:
                    self._tracer(*key).observe(state.snapshot, now)

    def incident(self, state: JobState, finding: Finding) -> None:
        """Send a finding that opened or was revised. A revision adds only what is new."""
        spans = {span.id: span for span in incident_spans(state, finding)}
        with self._lock:
            sent = self._incident_spans
            new = [span for span in spans.values() if span.id not in sent]
            if self._queue.put("incident", new):
                for span_id in spans:
                    sent.pop(span_id, None)
                    sent[span_id] = None
            for span_id in list(sent)[:-MAX_REMEMBERED_SPANS]:
                del sent[span_id]

    def close(self) -> None:
        with self._lock:
            while self._jobs:
                self._jobs.popitem()[1].flush()
        self._queue.close()

    def _tracer(self, job: str, attempt: str) -> JobTracer:
        if (job, attempt) not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:
                self._jobs.pop(min(self._jobs, key=lambda key: self._jobs[key].used_at)).flush()
            tracer = JobTracer(job, attempt, self._settings, self._queue.put, self._clock())
            self._jobs[job, attempt] = tracer
        return self._jobs[job, attempt]


def traces_from_environment(
    settings: Settings, health: Health, collectives: bool = True
) -> Traces | None:
    """The exporter that the OTEL_* variables ask for, or None. Raises ConfigError."""
    transport = requested_transport(os.environ)
    if transport is None:
        return None
    # The SDK takes time and memory to import, which a daemon without traces should not pay.
    from fr_agent.export.traces.backend import Backend

    return Traces(Backend(transport), settings, health, collectives)

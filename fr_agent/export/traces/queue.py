"""A bounded queue of spans, emptied by one thread, most important first.

The SDK's batch processor has one queue and drops without a count, so routine spans could push
out an incident unnoticed.
"""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from typing import Protocol, get_args

from fr_agent.export.traces.span import MAX_TEXT, Priority, Span, clip
from fr_agent.health import Count, Health
from fr_agent.text import printable

log = logging.getLogger(__name__)

# Sizes are estimates of the memory that spans take.
QUEUE_BYTES = 4 << 20  # for each priority
BATCH_BYTES = 400_000  # far enough below gRPC's 4 MiB for text that grows when it is escaped
SPAN_BYTES = 1_000
LINGER_SECONDS = 0.5
CLOSE_SECONDS = 3.0
MAX_PAUSE_SECONDS = 30.0
INCIDENT_TRIES = 12
WARN_EVERY_SECONDS = 600.0


class Collector(Protocol):
    rejected: int  # spans of the last batch that it took, and did not keep

    def send(self, spans: Sequence[Span]) -> str:
        """Returns why it failed, or nothing."""

    def close(self) -> None: ...


def _size(span: Span) -> int:
    texts = (value for value in span.attributes.values() if isinstance(value, str))
    return SPAN_BYTES + len(span.error) + sum(min(len(text), MAX_TEXT) for text in texts)


class SpanQueue:
    """Every span that is put ends up counted as either exported or dropped."""

    def __init__(self, collector: Collector, health: Health) -> None:
        self._collector, self._health = collector, health
        self._changed = threading.Condition()
        self._queues: dict[Priority, deque[tuple[Span, int]]] = {
            priority: deque() for priority in get_args(Priority)
        }
        self._bytes = dict.fromkeys(self._queues, 0)
        self._unsettled = 0  # queued or in flight
        self._closing = threading.Event()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="fr-agent-traces", daemon=True)
        self._thread.start()

    def put(self, priority: Priority, spans: Sequence[Span]) -> bool:
        """Takes all of the spans or none, and never waits."""
        if not spans:
            return True
        sized = [(span, _size(span)) for span in spans]
        size = sum(size for _, size in sized)
        with self._changed:
            room = self._bytes[priority] + size <= QUEUE_BYTES or not self._queues[priority]
            if self._closing.is_set() or not room:
                self._health.add(Count.spans_dropped, len(spans))
                return False
            self._queues[priority].extend(sized)
            self._bytes[priority] += size
            self._unsettled += len(spans)
            self._changed.notify()
        return True

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(CLOSE_SECONDS)
        with self._changed:
            if self._abandoned:
                return
            self._abandoned = True
            self._health.add(Count.spans_dropped, self._unsettled)
        self._collector.close()

    def _run(self) -> None:
        failures = incident_tries = 0
        while taken := self._take():
            priority, batch = taken
            last_chance = self._closing.is_set()
            problem = self._collector.send([span for span, _ in batch])
            if priority == "incident":
                incident_tries = (incident_tries + 1) % INCIDENT_TRIES if problem else 0
            with self._changed:
                if self._abandoned:
                    return
                if priority == "incident" and incident_tries and not last_chance:
                    self._queues[priority].extendleft(reversed(batch))
                    self._bytes[priority] += sum(size for _, size in batch)
                else:
                    self._unsettled -= len(batch)
                    lost = len(batch) if problem else min(self._collector.rejected, len(batch))
                    self._health.add(Count.spans_dropped, lost)
                    self._health.add(Count.spans_exported, len(batch) - lost)
            failures = min(failures + 1, 16) if problem else 0
            if problem:
                self._warn(problem)
                self._closing.wait(min(2**failures / 4, MAX_PAUSE_SECONDS))

    def _take(self) -> tuple[Priority, list[tuple[Span, int]]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._unsettled or self._closing.is_set())
            # A request costs far more than a span, so let a few gather.
            self._changed.wait_for(self._urgent, LINGER_SECONDS)
            for priority, queue in self._queues.items():
                batch, size = [], 0
                while queue and size < BATCH_BYTES:
                    batch.append(queue.popleft())
                    size += batch[-1][1]
                if batch:
                    self._bytes[priority] -= size
                    return priority, batch
        return None

    def _urgent(self) -> bool:
        full = sum(self._bytes.values()) >= BATCH_BYTES
        return full or bool(self._queues["incident"]) or self._closing.is_set()

    def _warn(self, problem: str) -> None:
        if self._health.may_log("spans", WARN_EVERY_SECONDS):
            log.warning(
                "Cannot export traces: %s. Lost spans are counted; this is logged at most every "
                "%d minutes.",
                printable(clip(problem, 400)),
                WARN_EVERY_SECONDS // 60,
            )

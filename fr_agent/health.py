"""The agent's counts of its own work, losses and errors."""

import threading
from typing import Literal, get_args

Event = Literal[
    "records_received",
    "records_lost",  # overwritten in a trainer before they were read
    "records_shed",  # dropped here, beyond the intake limit
    "messages_malformed",
    "messages_oversized",
    "streams_refused",
    "queries_refused",
    "hook_errors",
    "internal_errors",
    "incidents_saved",
    "incidents_failed",
    "spans_exported",
    "spans_dropped",
]


class Health:
    """Counters that any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[Event, int] = dict.fromkeys(get_args(Event), 0)

    def add(self, event: Event, amount: int = 1) -> None:
        with self._lock:
            self._counts[event] += amount

    def counts(self) -> dict[Event, int]:
        with self._lock:
            return dict(self._counts)

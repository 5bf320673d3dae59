"""Times the groups that have work pending and complete none of it. Issuing more is not progress."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
REPORTED_FROM_SECONDS = 1.0


class Stalls(Generic[K]):
    def __init__(self) -> None:
        self.seconds: dict[K, float] = {}
        self.began_at: dict[K, float] = {}
        self.since_completion = 0.0
        self._observed_at = float("-inf")

    def observe(self, pending: Iterable[K], completing: Collection[K], now: float) -> None:
        # A reading counts for a second at most, so that a suspended job does not wake up stalled.
        elapsed, self._observed_at = min(now - self._observed_at, 1.0), now
        self.since_completion = 0.0 if completing else self.since_completion + elapsed
        going_on = {key: s + elapsed for key, s in self.seconds.items() if key not in completing}
        self.seconds = {key: going_on.get(key, 0.0) for key in pending}
        self.began_at = {
            key: self.began_at[key] if key in going_on else now for key in self.seconds
        }

    def lasting(self) -> dict[K, float]:
        return {key: s for key, s in self.seconds.items() if s >= REPORTED_FROM_SECONDS}

"""Decides when a Flight Recorder is worth a dump: seldom, but before its ring wraps."""

from __future__ import annotations

TICK_SECONDS = 0.2
_SHORTEST_TICK_SECONDS = 0.01
_ROUTINE_SECONDS = 2.0
_QUIET_SECONDS = 0.4
_ROUTINE_CPU_SHARE = 0.02
_MOST_CPU_SHARE = 0.25  # beyond this, losing records is better than slowing the job


class Cadence:
    def __init__(self, ring_size: int, sampled: bool) -> None:
        self._ring_size, self._sampled = ring_size, sampled
        self.counters: dict[int, tuple[int, int]] = {}
        self._marks: dict[int, tuple[int, ...]] = {}
        self._unread = 0
        self._rate = 0.0
        self._observed_at = self._changed_at = self._dumped_at = float("-inf")
        self._slot = 0
        self._cost = 0.0
        self.version = 0  # rises whenever the counters change
        self.settled_version = 0  # the version that a dump is known to show in full

    def observe(self, counters: dict[int, tuple[int, int]], now: float) -> bool:
        """Take a reading, and return whether anything has changed."""
        issued = 0
        changed = counters != self.counters
        for key, (enqueued, _) in counters.items() if changed else ():
            # Legacy NCCL shows its collective and p2p sequences in turn, so two are followed.
            marks = self._marks.get(key, (-1,))
            nearest = max((mark for mark in marks if mark <= enqueued), default=enqueued - 1)
            issued += min(enqueued - nearest, self._ring_size)
            others = [mark for mark in marks if mark != nearest]
            self._marks[key] = (enqueued, *others[:1])
        self._rate = max(issued / max(now - self._observed_at, 1e-3), self._rate * 0.8)
        self._unread += issued
        self.counters, self._observed_at = counters, now
        if changed:
            self.version += 1
            self._changed_at = now
        return changed

    def tick_seconds(self, now: float) -> float:
        if self._sampled or now - self._changed_at > _ROUTINE_SECONDS:
            return TICK_SECONDS
        rate = max(self._rate, 500.0)
        return min(TICK_SECONDS, max(self._ring_size / 4 / rate, _SHORTEST_TICK_SECONDS))

    def due(self, now: float, wall: float, stall_after: float) -> bool:
        quiet, since = now - self._changed_at, now - self._dumped_at
        if self.settled_version == self.version:
            return False
        if self._sampled:
            return quiet >= stall_after / 2 and since >= stall_after / 2
        if since < self._cost / _MOST_CPU_SHARE:
            return False
        filling = self._unread + 2 * self._rate * self.tick_seconds(now) >= 0.9 * self._ring_size
        # On the wall clock's grid, so that every rank of a job pays at the same moment.
        routine = wall // _ROUTINE_SECONDS != self._slot and since >= 1.0
        affordable = since >= self._cost / _ROUTINE_CPU_SHARE
        return (
            (filling and self._unread > 0)
            or (routine and affordable)
            or (quiet >= _QUIET_SECONDS and since >= 2 * _QUIET_SECONDS)
        )

    def begin(self, now: float, wall: float) -> int:
        """Note that a dump begins, and return the version that it settles, or -1."""
        self._unread, self._dumped_at, self._slot = 0, now, int(wall // _ROUTINE_SECONDS)
        # An entry retires just after its counter moves, so only a later dump is sure to show it.
        return self.version if now - self._changed_at >= 0.1 else -1

    def end(self, version: int, cpu_seconds: float) -> None:
        self._cost = cpu_seconds
        self.settled_version = max(self.settled_version, version)

    def forget(self) -> None:
        """The daemon has lost what it was sent."""
        self.version += bool(self.counters)

"""Finds hints of a straggler or a desync in the nodes' summaries of a job that keeps running.

A hint blames nobody. It only makes the reader fetch the ranks' states and diagnose them.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from fr_agent.cluster.peer_set import Blocks
from fr_agent.diagnose.thresholds import HINT_SHARE
from fr_agent.model import BLOCK

_RECENT_BLOCKS = 4
_LATE_BLOCKS = 2  # of the recent ones, for which the same node must have come last
_MAX_OPEN = 8192
_MAX_REMEMBERED = 4096
_FIRST_BACKOFF_SECONDS = 2.0
_MAX_BACKOFF_SECONDS = 120.0


@dataclass
class _OpenBlock:
    """One block of one group, over the nodes that have reported it."""

    opened_at: float
    calls: int
    sites: int
    duration_ns: int
    earliest_ns: int  # the bounds allow for each clock's error
    latest_ns: int
    last: str  # the node that came last
    missing: int  # members


class Trends:
    def __init__(self) -> None:
        self._open: dict[tuple[Hashable, int], _OpenBlock] = {}  # oldest first
        self._came_last: dict[Hashable, deque[str]] = {}  # by group; empty where nobody was late
        # By hint: until when it is ignored, and for how long that was.
        self._backoffs: dict[Hashable, tuple[float, float]] = {}
        self.hinted = self.differs = False  # until the next poll

    def hint(self, about: Hashable, now: float) -> bool:
        """One that is repeated counts less and less often."""
        until, seconds = self._backoffs.get(about, (0.0, 0.0))
        if now < until:
            return False
        forgotten = now - until > _MAX_BACKOFF_SECONDS
        seconds = _FIRST_BACKOFF_SECONDS if forgotten or not seconds else 2 * seconds
        seconds = min(seconds, _MAX_BACKOFF_SECONDS)
        if len(self._backoffs) >= _MAX_REMEMBERED:
            del self._backoffs[next(iter(self._backoffs))]
        self._backoffs[about], self.hinted = (now + seconds, seconds), True
        return True

    def add(self, blocks: Blocks, now: float) -> None:
        label, clock_error_ns = blocks.label, blocks.clock_error_ns
        for group in blocks.groups:
            key = blocks.placement.attempt, group.group, group.device_timed
            base_ns, error_ns = (0, 0) if group.device_timed else (blocks.sent_ns, clock_error_ns)
            columns = group.calls, group.sites, group.arrivals, group.duration_microseconds
            for number, calls, sites, arrival, lasted in zip(group.numbers, *columns, strict=False):
                at_ns = base_ns - arrival * 1000
                earliest, latest = at_ns + error_ns, at_ns - error_ns
                block = self._open.get((key, number))
                if block is None:
                    block = self._open[key, number] = _OpenBlock(
                        now, calls, sites, lasted * 1000, earliest, latest, label, group.size
                    )
                if calls != block.calls or (sites and block.sites and sites != block.sites):
                    self.differs |= self.hint((key, calls != block.calls), now)
                block.sites = block.sites or sites
                block.earliest_ns = min(block.earliest_ns, earliest)
                if latest > block.latest_ns:
                    block.latest_ns, block.last = latest, label
                block.missing -= group.members
                if block.missing <= 0 or len(self._open) > _MAX_OPEN:
                    self._close((key, number), now)

    def close_older(self, seconds: float, now: float) -> None:
        """A node may leave a block out, or may not be followed."""
        while self._open and now - self._open[key := next(iter(self._open))].opened_at > seconds:
            self._close(key, now)

    def _close(self, key: tuple[Hashable, int], now: float) -> None:
        block = self._open.pop(key)
        late = (block.latest_ns - block.earliest_ns) * BLOCK > HINT_SHARE * block.duration_ns
        if len(self._came_last) >= _MAX_REMEMBERED and key[0] not in self._came_last:
            del self._came_last[next(iter(self._came_last))]
        recent = self._came_last.setdefault(key[0], deque(maxlen=_RECENT_BLOCKS))
        recent.append(block.last if late else "")
        if late and recent.count(block.last) >= _LATE_BLOCKS:
            self.hint(block.last, now)

"""How long the reporter may sleep. Each time it wakes, it takes the GIL from the job."""

from __future__ import annotations

from typing import NamedTuple

from fr_agent.hook.core import periods

UNCHANGED, MOVED, STOPPED = range(3)  # what native/pace.c saw of the counters
_IDLE_SECONDS = 2.0
_SETTLED_SECONDS = 1.0  # by then the last records have been read


class Need(NamedTuple):
    """What a source asks of the next wait."""

    seconds: float = float("inf")  # the longest that it may last, even while all is followed
    followed: bool = False  # native/pace.c sees whatever the source would see
    most: int = 1 << 30  # by how much the counters may rise before it has to end


class Pace(NamedTuple):
    seconds: float  # until the next tick
    step_seconds: float = 0.0  # between looks at the counters meanwhile, if there are any
    most: int = 0  # by how much they may rise; 0 while the job stands still


def choose(needs: list[Need], moved: bool, still: float, stall_after: float) -> Pace:
    usual = periods.IDLE_TICK if still > _IDLE_SECONDS else periods.TICK
    soonest = min([need.seconds for need in needs], default=usual)
    if soonest < usual or not all(need.followed for need in needs):
        return Pace(min(usual, soonest))
    if moved:
        return Pace(
            periods.STEADY_TICK, periods.TICK, min([need.most for need in needs], default=1)
        )
    if still < _SETTLED_SECONDS:
        return Pace(usual)
    # A pulse goes out as the stall becomes a hang, and a short `stall_after` gets more of them.
    until_hang = stall_after - still if still < stall_after else float("inf")
    seconds = min(periods.RESTING_TICK, max(stall_after / 10, usual), until_hang + 0.01)
    return Pace(seconds, periods.IDLE_TICK)

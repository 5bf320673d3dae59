"""In a log, ranks time out or lose a peer, and none has failed by itself."""

from collections.abc import Iterator
from dataclasses import replace

from fr_agent.diagnose.cause import Cause, Point
from fr_agent.diagnose.job import SYMMETRIC
from fr_agent.diagnose.rules import missing_rank, stuck_collective
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View

KIND = missing_rank.KIND
Sides = list[tuple[Point, list[int]]]  # ranks by the operation that timed out, the most first


def _sides(victims: list[RankState]) -> Sides:
    found: dict[Point, list[int]] = {}
    for rank in victims:
        if last := rank.facts.last:
            found.setdefault(Point(last.group, last.seq, last.call.op), []).append(rank.number)
    return sorted(found.items(), key=lambda side: (-len(side[1]), side[1]))


def _has_work_pending(rank: RankState) -> bool:
    return any(each.issued > each.finished for each in rank.facts.progress.values())


def _is_absent(rank: RankState, at: Point) -> bool:
    """Its own counters show it, or it alone did not answer when every rank was asked to."""
    counters = rank.facts.progress.get(at.group)
    done = counters is not None and at.op not in ("send", "recv") and counters.issued >= at.seq
    return rank.facts.current and not done


def _behind(sides: Sides) -> list[int]:
    """The few that have not finished a collective which the rest of their group has."""
    if len(sides) != 2:
        return []
    (ahead, most), (earlier, few) = sides
    same_group = bool(ahead.group) and ahead.group == earlier.group
    lags = same_group and earlier.seq < ahead.seq and earlier.op in SYMMETRIC
    return few if lags and len(few) < len(most) else []


def _cause(view: View, sides: Sides) -> Cause[Sides]:
    waiting = {n for n, rank in view.ranks.items() if rank.victim or _has_work_pending(rank)}
    outside = [number for number in range(view.snapshot.world_size) if number not in waiting]
    at = sides[0][0] if sides and sides[0][0].group else None
    cause = Cause(KIND, "not_in_the_log", sides, waiting=sorted(waiting), at=at, last_resort=True)
    alone = view.states(outside) if len(outside) == 1 else []
    if alone and sides and _is_absent(alone[0], sides[0][0]):
        return replace(cause, reason="absent_by_the_log", culprits=outside, last_resort=False)
    if not outside:
        reason = "behind_by_the_log" if _behind(sides) else "all_timed_out"
        return replace(cause, kind=stuck_collective.KIND, reason=reason, suspects=_behind(sides))
    # A launcher stops most ranks before they can print, unless all time out together.
    ended = [n for event in view.snapshot.events for n in event.ranks if n not in waiting]
    answered = [rank.number for rank in view.states(outside) if rank.facts.progress]
    likely = outside if len(outside) <= len(waiting) else answered
    return replace(cause, suspects=sorted(set(ended)) or likely, unknown=outside)


def find(view: View) -> Iterator[Cause[Sides]]:
    explained = view.snapshot.origin != "logs" or view.origins.failures
    if not explained and view.victims and not any(each.at_front for each in view.disagreements):
        yield _cause(view, _sides(view.victims))

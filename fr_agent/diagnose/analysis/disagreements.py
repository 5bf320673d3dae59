"""Finds the first position in each group at which ranks asked for different things."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.job import JobStates
from fr_agent.diagnose.state.rank import Life
from fr_agent.dumps.calls import op_of
from fr_agent.model import History


@dataclass(frozen=True)
class Disagreement:
    group: str
    seq: int
    sides: list[tuple[str, list[int]]]  # ranks by what they called, the most first
    tie: bool
    unseen: list[int]
    at_front: bool  # it is what stopped the job

    @property
    def ranks(self) -> list[int]:
        return sorted(number for _, numbers in self.sides for number in numbers)

    @property
    def named(self) -> list[int]:
        """The minority, or in a tie everyone."""
        return self.ranks if self.tie else sorted(set(self.ranks) - set(self.sides[0][1]))


def _agree(one: str, other: str) -> bool:
    """A signature without sizes agrees with any of its operation, and an empty one with all."""
    return one == other or not one or not other or one == op_of(other) or other == op_of(one)


def _first_difference(one: History, other: History) -> int | None:
    if one.seqs == other.seqs and one.signatures == other.signatures:
        return None
    low, high = max(one.seqs[0], other.seqs[0]), min(one.seqs[-1], other.seqs[-1])
    a, b = (slice(bisect_left(h.seqs, low), bisect_right(h.seqs, high)) for h in (one, other))
    if one.seqs[a] == other.seqs[b] and one.signatures[a] == other.signatures[b]:
        return None
    theirs = dict(zip(other.seqs[b], other.signatures[b], strict=False))
    ours = zip(one.seqs[a], one.signatures[a], strict=False)
    return next((seq for seq, said in ours if not _agree(said, theirs.get(seq, ""))), None)


def _first_in_group(histories: list[History]) -> int | None:
    # Rings wrap at different points, so all are compared with those that reach furthest each way.
    newest = max(histories, key=lambda history: history.seqs[-1])
    oldest = min(histories, key=lambda history: history.seqs[0])
    references = [newest] if oldest.seqs[0] == newest.seqs[0] else [newest, oldest]
    differences = (_first_difference(one, other) for one in references for other in histories)
    return min((seq for seq in differences if seq is not None), default=None)


def _sides(seq: int, histories: dict[int, History]) -> list[tuple[str, list[int]]]:
    called: dict[str, list[int]] = {}
    for number, history in sorted(histories.items()):
        at = bisect_left(history.seqs, seq)
        if history.seqs[at : at + 1] == [seq] and history.signatures[at]:
            called.setdefault(history.signatures[at], []).append(number)
    return sorted(called.items(), key=lambda side: (-len(side[1]), side[1]))


def _vote(
    job: JobStates, group: str, seq: int, histories: dict[int, History]
) -> Disagreement | None:
    """None while ranks that are yet to come could change the majority."""
    sides = _sides(seq, histories)
    voters = job.states(number for _, numbers in sides for number in numbers)
    rest = sorted(set(job.members(group)) - {rank.number for rank in voters})
    unseen = [n for n in rest if n not in job.ranks or job.ranks[n].life is Life.UNKNOWN]
    to_come = [rank for rank in job.states(rest) if not rank.ended and not rank.stalled]
    tie = len(sides[0][1]) - len(sides[1][1]) <= len(unseen) + len(to_come)
    if tie and to_come and not any(rank.stalled for rank in voters):
        return None
    finished = [rank.progress_in(group).finished for rank in voters]
    at_front = min(finished) < seq or max(finished) <= seq + limits.MISMATCH_FRONT
    return Disagreement(group, seq, sides, tie, unseen, at_front)


def find(job: JobStates) -> list[Disagreement]:
    by_group: dict[str, dict[int, History]] = {}
    for number, rank in job.snapshot.ranks.items():
        for group, progress in rank.progress.items():
            if progress.history.seqs:
                by_group.setdefault(group, {})[number] = progress.history
    found: dict[tuple[int, ...], Disagreement] = {}
    for group, histories in by_group.items():
        seq = _first_in_group(list(histories.values()))
        if seq is not None and (disagreement := _vote(job, group, seq, histories)):
            found.setdefault(tuple(disagreement.named), disagreement)
    # Once one rank has strayed, its other groups fall out of step with no majority to show it.
    blamed = {number for each in found.values() if not each.tie for number in each.named}
    kept = [each for each in found.values() if not each.tie or blamed.isdisjoint(each.named)]
    return kept[: limits.MAX_CAUSES]

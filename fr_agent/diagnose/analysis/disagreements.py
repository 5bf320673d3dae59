"""Finds the first position in each group at which ranks asked for different things."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.analysis import call_sites, splits
from fr_agent.diagnose.analysis.call_sites import Lines, site_at
from fr_agent.diagnose.job import SYMMETRIC, JobStates
from fr_agent.diagnose.state.rank import Life, RankState
from fr_agent.dumps.calls import op_of
from fr_agent.model import History

Histories = dict[int, History]  # by rank


class About(Enum):
    CALL = auto()  # the operation, its size or its type
    ROOT = auto()
    OPERATOR = auto()
    SPLITS = auto()
    LINE = auto()  # equal calls came from different code


@dataclass(frozen=True)
class Disagreement:
    about: About
    group: str
    seq: int
    sides: list[tuple[str, list[int]]]  # ranks by what they called, the most first
    tie: bool
    unseen: list[int]
    at_front: bool  # it is what stopped the job
    pair: splits.Unequal | None = None  # in global ranks: one transfer of an all_to_all

    @property
    def is_critical(self) -> bool:
        return self.about is About.CALL or self.at_front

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


def _signature_at(history: History, seq: int) -> str:
    at = bisect_left(history.seqs, seq)
    return history.signatures[at] if history.seqs[at : at + 1] == [seq] else ""


def _is_stopped(rank: RankState) -> bool:
    return rank.victim or (rank.stalled and bool(rank.waits))


class _Group:
    def __init__(self, job: JobStates, lines: Lines, key: str, histories: Histories) -> None:
        self._job, self._lines, self._key, self._histories = job, lines, key, histories
        # Rings wrap at different points, so all are compared with those that reach furthest.
        newest = max(histories.values(), key=lambda history: history.seqs[-1])
        oldest = min(histories.values(), key=lambda history: history.seqs[0])
        references = [newest] if oldest.seqs[0] == newest.seqs[0] else [newest, oldest]
        self._pairs = [(a, b) for a in references for b in histories.values() if a is not b]

    def _at_front(self, about: About, seq: int, voters: list[RankState]) -> bool:
        finished = [rank.progress_in(self._key).finished for rank in voters]
        near = min(finished) < seq or max(finished) <= seq + limits.MISMATCH_FRONT
        if about is About.CALL:
            return near
        # These may go through and only spoil the result.
        near = min(finished) < seq if about is About.OPERATOR else near and about is not About.LINE
        return near and any(map(_is_stopped, voters))

    def _vote(
        self, about: About, seq: int, said: Callable[[History, int], str]
    ) -> Disagreement | None:
        """None while ranks that are yet to come could change the majority."""
        job, called = self._job, dict[str, list[int]]()
        for number, history in sorted(self._histories.items()):
            called.setdefault(said(history, seq), []).append(number)
        called.pop("", None)
        sides = sorted(called.items(), key=lambda side: (-len(side[1]), side[1]))
        voters = job.states(number for _, numbers in sides for number in numbers)
        rest = sorted(set(job.members(self._key)) - {rank.number for rank in voters})
        unseen = [n for n in rest if n not in job.ranks or job.ranks[n].life is Life.UNKNOWN]
        to_come = [rank for rank in job.states(rest) if not rank.ended and not rank.stalled]
        tie = len(sides[0][1]) - len(sides[1][1]) <= len(unseen) + len(to_come)
        if tie and to_come and not any(rank.stalled for rank in voters):
            return None
        at_front = self._at_front(about, seq, voters)
        return Disagreement(about, self._key, seq, sides, tie, unseen, at_front)

    def _argument(self, about: About, history: History, seq: int) -> str:
        site = self._lines.sites.get(site_at(history, seq))
        if site is None or about is About.OPERATOR:
            return f"{site.op} with {site.operator}" if site and site.operator else ""
        members = self._job.members(self._key)
        known = site.root is not None and site.root < len(members)
        return f"{site.op} with root {members[site.root or 0]}" if known else ""

    def _line(self, depth: int, history: History, seq: int) -> str:
        line = self._lines.of(site_at(history, seq), depth)
        return " from ".join(f"{function} ({file}:{number})" for function, file, number in line)

    def _is_desync(self, pair: tuple[History, History], ids: tuple[int, int], depth: int) -> bool:
        """Ranks in different roles use different lines too, but not each other's."""
        lines, sites = self._lines, [self._lines.sites[id] for id in ids]
        joining = any("/algorithms/join.py" in f.file for site in sites for f in site.frames)
        if sites[0].op == "barrier" or joining or not lines.differ(*ids, depth):
            return False
        if sites[0].op in SYMMETRIC and lines.of(ids[0], 1)[0][:2] != lines.of(ids[1], 1)[0][:2]:
            return True
        return lines.is_used(ids[0], pair[1], depth) and lines.is_used(ids[1], pair[0], depth)

    def _is_root(self, history: History, id: int) -> bool:
        root, members = self._lines.sites[id].root, self._job.members(self._key)
        return (
            root is not None
            and root < len(members)
            and self._histories.get(members[root]) is history
        )

    def _site_differences(self) -> Iterator[tuple[int, About, Callable[[History, int], str]]]:
        known = self._lines.sites
        for pair in self._pairs:
            for seq, a, b in call_sites.differences(*pair):
                if a not in known or b not in known or known[a].op != known[b].op:
                    continue
                for about in (About.ROOT, About.OPERATOR):
                    said = partial(self._argument, about)
                    if len({said(history, seq) for history in pair} - {""}) == 2:
                        yield seq, about, said
                by_role = self._is_root(pair[0], a) or self._is_root(pair[1], b)
                for depth in () if by_role or self._lines.is_backward(a) else call_sites.DEPTHS:
                    if self._is_desync(pair, (a, b), depth):
                        yield seq, About.LINE, partial(self._line, depth)

    def _in_splits(self, seq: int, theirs: splits.BySplit) -> Disagreement | None:
        members, pairs = self._job.members(self._key), splits.unequal(theirs)
        if not pairs:
            return None
        voters = self._job.states(members[n] for n in theirs)
        odd, first = splits.odd_one(theirs, pairs), pairs[0]
        if odd is None and len(theirs) < len(members) and not any(map(_is_stopped, voters)):
            return None
        disputed = sorted({members[n] for pair in pairs for n in pair[:2]})
        named = disputed if odd is None else [members[odd]]
        rest = (
            []
            if odd is None
            else [("all_to_all", [r.number for r in voters if r.number != named[0]])]
        )
        pair = first._replace(sender=members[first.sender], receiver=members[first.receiver])
        sides, at_front = [*rest, ("all_to_all", named)], self._at_front(About.SPLITS, seq, voters)
        return Disagreement(About.SPLITS, self._key, seq, sides, odd is None, [], at_front, pair)

    def _split_differences(self) -> Iterator[Disagreement | None]:
        members, by_seq = self._job.members(self._key), dict[int, splits.BySplit]()
        ranks = self._job.snapshot.ranks
        if any(ranks[number].progress[self._key].splits for number in self._histories):
            for local, number in enumerate(members):
                its = ranks[number].progress[self._key].splits if number in self._histories else {}
                for seq, each in its.items():
                    if len(each.sent) == len(each.expected) == len(members):
                        by_seq.setdefault(seq, {})[local] = each
        return (self._in_splits(*item) for item in sorted(by_seq.items()) if len(item[1]) > 1)

    def _left_behind(self) -> Disagreement | None:
        """A few ranks still wait after the rest have left, because they once made an extra call."""
        ranks, histories = self._job.states(self._histories), self._histories
        gone = [rank.number for rank in ranks if rank.facts.left_at and rank.left_by_itself]
        if 2 * len(gone) <= len(self._job.members(self._key)):
            return None
        waiters = (r for r in ranks if any(wait.group == self._key for wait in r.waits))
        if (waiter := next((rank for rank in waiters if rank.number not in gone), None)) is None:
            return None
        ours, theirs = histories[waiter.number], histories[gone[0]]
        seq = self._lines.first_slip(ours, theirs, ours.seqs[-1])
        found = seq and self._vote(About.LINE, seq, partial(self._line, limits.COMPARED_FRAMES))
        proven = found and not found.tie and waiter.number in found.named
        return replace(found, at_front=True) if found and proven else None

    def first(self) -> Disagreement | None:
        """One in the calls themselves, else one that stopped the job, else the earliest."""
        seqs = [seq for pair in self._pairs if (seq := _first_difference(*pair)) is not None]
        if seqs:
            return self._vote(About.CALL, min(seqs), _signature_at)
        if extra := self._left_behind():
            return extra
        earliest: dict[About, tuple[int, Callable[[History, int], str]]] = {}
        for seq, about, said in self._site_differences():
            if about not in earliest or seq < earliest[about][0]:
                earliest[about] = seq, said
        found = [self._vote(about, *where) for about, where in earliest.items()]
        found.append(next(filter(None, self._split_differences()), None))
        return min(
            filter(None, found),
            key=lambda each: (not each.at_front, each.seq, each.about.value),
            default=None,
        )


def find(job: JobStates, lines: Lines) -> list[Disagreement]:
    by_group: dict[str, Histories] = {}
    for number, rank in job.snapshot.ranks.items():
        for group, progress in rank.progress.items():
            if progress.history.seqs:
                by_group.setdefault(group, {})[number] = progress.history
    every = (_Group(job, lines, *group).first() for group in by_group.items() if len(group[1]) > 1)
    found: dict[tuple[int, ...], Disagreement] = {}
    for each in sorted(filter(None, every), key=lambda each: not each.is_critical):
        found.setdefault(tuple(each.named), each)
    # Once one rank has strayed, its other groups fall out of step with no majority to show it.
    blamed = {n for each in found.values() if each.is_critical and not each.tie for n in each.named}
    kept = [each for each in found.values() if not each.tie or blamed.isdisjoint(each.named)]
    return kept[: limits.MAX_CAUSES]

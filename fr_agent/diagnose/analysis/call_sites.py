"""Compares where ranks issued the same collectives."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from os.path import basename

from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.state import stacks
from fr_agent.model import BACKWARD, CallSite, History

Line = tuple[tuple[str, str, int], ...]  # functions, files and line numbers, innermost first
DEPTHS = (1, limits.COMPARED_FRAMES)


def site_at(history: History, seq: int) -> int:
    at = bisect_left(history.seqs, seq)
    return history.sites[at] if history.sites and history.seqs[at : at + 1] == [seq] else 0


def paired(one: History, other: History) -> tuple[list[int], list[int], list[int]]:
    """The positions that both have, and each one's sites there."""
    if not one.sites or not other.sites:
        return [], [], []
    low, high = max(one.seqs[0], other.seqs[0]), min(one.seqs[-1], other.seqs[-1])
    a, b = (slice(bisect_left(h.seqs, low), bisect_right(h.seqs, high)) for h in (one, other))
    if one.seqs[a] == other.seqs[b]:
        return one.seqs[a], one.sites[a], other.sites[b]
    return one.seqs[a], one.sites[a], [site_at(other, seq) for seq in one.seqs[a]]


def differences(one: History, other: History) -> Iterator[tuple[int, int, int]]:
    """Each pair of sites that differ, behind the first position at which they met, in order."""
    seqs, ours, theirs = paired(one, other)
    if ours != theirs:
        first = dict(zip(zip(ours[::-1], theirs[::-1], strict=True), seqs[::-1], strict=True))
        yield from sorted((seq, a, b) for (a, b), seq in first.items() if a and b and a != b)


class Lines:
    """The user's lines of each call site."""

    def __init__(self, sites: dict[int, CallSite]) -> None:
        self.sites = sites
        self._lines: dict[int, Line] = {}

    def of(self, id: int, depth: int) -> Line:
        """Empty where the site is not known."""
        if id not in self._lines:
            frames = stacks.user_frames(self.sites[id].frames) if id in self.sites else []
            self._lines[id] = tuple((f.function, basename(f.file), f.line) for f in frames)
        return self._lines[id][:depth]

    def differ(self, one: int, other: int, depth: int) -> bool:
        ours, theirs = self.of(one, depth), self.of(other, depth)
        return bool(ours and theirs) and ours != theirs

    def in_other_functions(self, one: int, other: int) -> bool:
        return len({line[:2] for id in (one, other) for line in self.of(id, 1)}) == 2

    def is_backward(self, id: int) -> bool:
        return id in self.sites and self.sites[id].op == BACKWARD

    def _slips(self, one: History, other: History, seq: int, depth: int) -> bool:
        """Whether one rank makes soon afterwards the call that the other makes here."""
        ours, theirs = site_at(one, seq), site_at(other, seq)
        return self.differ(ours, theirs, depth) and any(
            self.of(site_at(history, seq + ahead), depth) == self.of(wanted, depth)
            for history, wanted in ((one, theirs), (other, ours))
            for ahead in range(1, limits.LONGEST_SLIP + 1)
        )

    def first_slip(self, one: History, other: History, until: int) -> int | None:
        """Where one rank added or skipped a call. Ranks with different roles never line up so."""
        slips = (
            seq
            for seq, _, _ in differences(one, other)
            if seq < until and any(self._slips(one, other, seq, depth) for depth in DEPTHS)
        )
        return next(slips, None)

    def extra_call(self, one: History, other: History) -> int | None:
        """Where `one` made calls that `other` did not, if it has been that far ahead ever since."""
        seq = self.first_slip(one, other, one.seqs[-1])
        if seq is None:
            return None

        def differs(at: int, lead: int) -> bool:
            return self.differ(site_at(one, at + lead), site_at(other, at), 1)

        rest, leads = range(seq, other.seqs[-1] + 1), range(1, limits.LONGEST_SLIP + 1)
        shifted = any(not any(differs(at, lead) for at in rest) for lead in leads)
        # In a loop with one call, the other arm of an `if` looks just like an extra call.
        shown = self.in_other_functions(site_at(one, seq), site_at(other, seq))
        return seq if shifted and (shown or any(differs(at, 0) for at in rest[1:])) else None

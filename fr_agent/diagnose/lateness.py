"""Measures who comes late to one group's collectives, and whether that is persistent."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, compress, islice, pairwise
from operator import mul, sub

from fr_agent.diagnose import frames
from fr_agent.diagnose.standing import Job, is_symmetric
from fr_agent.model import History

WINDOW_SECONDS = 30.0
MIN_OPERATIONS = 20
_LEAST_WINDOW = 64
# The sum of the differences over their root sum of squares. One long pause gives 1, lateness
# that rotates stays near 0, and twenty equal delays in a row just reach this.
_PERSISTENCE = 4.4
_NOTICEABLE = 0.02  # of the time


@dataclass
class Arrivals:
    key: str
    seqs: list[int]
    signatures: list[str]
    seconds: float
    created_ns: list[int]  # on one of its ranks
    arrivals: dict[int, list[int]]  # by rank, in nanoseconds on a common scale
    totals: dict[int, int]
    error_ns: int
    earliest: int
    latest_total: int

    def share(self, nanoseconds: float) -> float:
        return nanoseconds / 1e9 / self.seconds

    def waited(self, number: int) -> float:
        return self.share(self.latest_total - self.totals[number])


@dataclass
class Late:
    group: Arrivals
    share: float  # of the time
    seconds: float  # each time
    at: int  # the index of its worst operation
    since_ns: int
    until_ns: int


def _by_waits(arrivals: dict[int, list[int]]) -> dict[int, list[int]]:
    """Each rank's waits, negated. A wait ends when the last rank comes or the waiter goes on.

    So overlapping operations count once, and a rank that a broadcast held up is not late after it.
    """
    latest = list(map(max, *arrivals.values()))
    return {
        number: list(map(sub, column, map(min, latest, [*column[1:], latest[-1]])))
        for number, column in arrivals.items()
    }


def _pending_share(history: History, since_ns: int) -> float | None:
    """The share of its time for which a rank had an operation of the group on its stream."""
    start = bisect_left(history.created_ns, since_ns)
    spans = zip(history.created_ns[start:], history.elapsed_ns[start:], strict=True)
    ends = [(created, created + elapsed) for created, elapsed in spans if elapsed]
    if len(ends) < MIN_OPERATIONS // 2:
        return None
    pending = sum(
        max(end - max(created, before), 0) for (_, before), (created, end) in pairwise(ends)
    )
    return pending / max(ends[-1][1] - ends[0][1], 1)


def _only_synchronises(job: Job, group: Arrivals, number: int) -> bool:
    """A rank that reads a loss issues later than those that run ahead, with its stream as busy."""
    rank = job.ranks[number]
    history = rank.progress[group.key].history
    if history.device_timed or not (rank.last and rank.last.streamed):
        return False
    since_ns = history.created_ns[bisect_left(history.seqs, group.seqs[0])]
    return (_pending_share(history, since_ns) or 0) > 1 - job.thresholds.straggler_share


def _nobody_blocks(job: Job, group: Arrivals, share: float) -> bool:
    """Ranks that post early and work on would have been caught waiting by now, if they waited."""
    early = [job.ranks[n] for n in islice(group.totals, 64) if group.waited(n) >= share / 2]
    if not all(rank.main_thread and rank.last and not rank.last.streamed for rank in early):
        return False
    samples = [stack for rank in early for stack in rank.samples[-max(int(group.seconds), 1) :]]
    return share * len(samples) >= 3 and not any(map(frames.may_communicate, samples))


def measure(job: Job, key: str, histories: dict[int, History]) -> Arrivals | None:
    ranks = [job.ranks[number] for number in histories]
    low = max(history.seqs[0] for history in histories.values())
    high = min(rank.progress[key].finished for rank in ranks)
    model = histories[ranks[0].rank]
    start, end = bisect_left(model.seqs, low), bisect_right(model.seqs, high)
    if end - start < MIN_OPERATIONS:
        return None
    recent = bisect_left(model.created_ns, model.created_ns[end - 1] - int(WINDOW_SECONDS * 1e9))
    start = max(start, min(recent, end - _LEAST_WINDOW))
    seqs, signatures = model.seqs[start:end], model.signatures[start:end]
    seconds = (model.created_ns[end - 1] - model.created_ns[start]) / 1e9
    # On a stream, the root of a broadcast or reduce may come and go at its own time.
    streamed = any(rank.last and rank.last.streamed for rank in ranks[:8])
    counted = {s for s in set(signatures) if is_symmetric(s) or not streamed}
    mask = [signature in counted for signature in signatures]
    errors = [rank.clock_error_ns for rank in ranks]
    same_clock = len({rank.host for rank in ranks}) == 1 and bool(ranks[0].host)
    timed = all(history.device_timed for history in histories.values())
    by_end = timed or (not same_clock and None in errors and all(model.elapsed_ns[start:end]))
    arrivals = {}
    for rank in ranks:
        history = histories[rank.rank]
        at = bisect_left(history.seqs, seqs[0])
        if history.seqs[at : at + len(seqs)] != seqs:
            return None
        # All end together, so the rank with the shortest time came last.
        column = (history.elapsed_ns if by_end else history.created_ns)[at : at + len(seqs)]
        column = list(compress(column, mask))
        offset = 0 if same_clock else rank.clock_offset_ns
        arrivals[rank.rank] = (
            [-t for t in column] if by_end else [t - offset for t in column] if offset else column
        )
    first = arrivals[ranks[0].rank]
    if len(first) < MIN_OPERATIONS or seconds <= 0:
        return None
    if not by_end and not same_clock and None in errors:
        # An offset that is not known looks just like constant lateness, so only the rest counts.
        for number, column in arrivals.items():
            offset = sorted(map(sub, column, first))[len(first) // 2]
            arrivals[number] = [t - offset for t in column]
    totals = {number: sum(column) for number, column in arrivals.items()}
    if not by_end and max(totals.values()) - min(totals.values()) > _NOTICEABLE * seconds * 1e9:
        arrivals = _by_waits(arrivals)
        totals = {number: sum(column) for number, column in arrivals.items()}
    error = 0 if by_end or same_clock else 2 * max(error or 0 for error in errors)
    seqs, signatures = list(compress(seqs, mask)), list(compress(signatures, mask))
    earliest = min(totals, key=totals.__getitem__)
    return Arrivals(
        key,
        seqs,
        signatures,
        seconds,
        list(compress(model.created_ns[start:end], mask)),
        arrivals,
        totals,
        error,
        earliest,
        max(totals.values()),
    )


def lateness(job: Job, group: Arrivals, number: int) -> Late | None:
    total = group.totals[number] - group.totals[group.earliest] - group.error_ns * len(group.seqs)
    worst = group.latest_total - group.totals[group.earliest]
    if group.share(total) < job.thresholds.straggler_share or 2 * total < worst:
        return None
    gaps = list(map(sub, group.arrivals[number], group.arrivals[group.earliest]))
    squares = sum(map(mul, gaps, gaps))
    typical = squares / sum(map(abs, gaps)) / 1e9
    if total / math.sqrt(squares) < _PERSISTENCE or typical < job.thresholds.straggler_seconds:
        return None
    # Delays that came in a block and have moved on to another rank are over.
    sums, recent = list(accumulate(gaps)), len(gaps) // 4
    if sums[-1] - sums[-recent - 1] < total / 16 or _only_synchronises(job, group, number):
        return None
    if _nobody_blocks(job, group, group.share(total)):
        return None
    since = max((i for i, so_far in enumerate(sums) if so_far <= total / 50), default=0)
    until = next(i for i, so_far in enumerate(sums) if so_far >= 0.98 * total)
    by_call: Counter[str] = Counter()
    for signature, gap in zip(group.signatures, gaps, strict=True):
        by_call[signature] += gap
    call = by_call.most_common(1)[0][0]
    at = max((i for i, s in enumerate(group.signatures) if s == call), key=gaps.__getitem__)
    times = group.created_ns
    return Late(group, group.share(total), typical, at, times[since], times[until])

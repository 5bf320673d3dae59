"""Finds the first position in each group at which ranks asked for different things."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from fr_agent.diagnose import frames
from fr_agent.diagnose.standing import Job
from fr_agent.model import Evidence, Finding, History, Position, Side
from fr_agent.text import name_ranks, sentence

MAX_DISAGREEMENTS = 16
_FRONT = 8  # positions from the last finished one, within which it is what stopped the job


@dataclass
class Disagreement:
    group: str
    at_front: bool
    finding: Finding


def _agree(one: str, other: str) -> bool:
    """A signature without sizes agrees with any of its operation, and an empty one with all."""
    if one == other or not one or not other:
        return True
    return one == other.partition(" ")[0] or other == one.partition(" ")[0]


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


def find(job: Job) -> list[Disagreement]:
    histories: dict[str, dict[int, History]] = {}
    for number, rank in job.ranks.items():
        for group, progress in rank.progress.items():
            if progress.history.seqs:
                histories.setdefault(group, {})[number] = progress.history
    found: dict[tuple[int, ...], Disagreement] = {}
    for group, by_rank in histories.items():
        if len(by_rank) < 2:
            continue
        # Rings wrap at different points, so those that reach furthest each way are yardsticks.
        newest = max(by_rank.values(), key=lambda history: history.seqs[-1])
        oldest = min(by_rank.values(), key=lambda history: history.seqs[0])
        yardsticks = [newest] if oldest.seqs[0] == newest.seqs[0] else [newest, oldest]
        differences = [_first_difference(y, h) for y in yardsticks for h in by_rank.values()]
        seq = min((seq for seq in differences if seq is not None), default=None)
        if seq is not None and (disagreement := _describe(job, group, seq, by_rank)):
            finding = disagreement.finding
            found.setdefault(tuple(finding.culprit_ranks or finding.suspect_ranks), disagreement)
    # Once one rank has strayed, its other groups fall out of step with no majority to show it.
    blamed = {number for d in found.values() for number in d.finding.culprit_ranks}
    kept = [d for d in found.values() if blamed.isdisjoint(d.finding.suspect_ranks)]
    return kept[:MAX_DISAGREEMENTS]


def is_settling(job: Job, disagreements: list[Disagreement]) -> bool:
    """A record can come before the stack that shows its line, and any error behind it."""
    if not job.snapshot.live or any(rank.errors or rank.exit for rank in job.ranks.values()):
        return False
    named = [n for d in disagreements for n in d.finding.culprit_ranks or d.finding.suspect_ranks]
    ages = (
        job.now - (record.created_ns - job.ranks[number].clock_offset_ns) / 1e9
        for number in named[:64]
        for record in job.ranks[number].pending[:1]
        if job.still(number) < job.thresholds.settle_seconds and not record.streamed
    )
    return any(0 <= age < job.thresholds.settle_seconds for age in ages)


def _describe(job: Job, group: str, seq: int, by_rank: dict[int, History]) -> Disagreement | None:
    said: dict[str, list[int]] = {}
    for number, history in by_rank.items():
        if signature := _signature_at(history, seq):
            said.setdefault(signature, []).append(number)
    sides = [Side(sorted(numbers), text) for text, numbers in said.items()]
    sides.sort(key=lambda side: (-len(side.ranks), side.ranks))
    members, spoke = job.members(group), {number for side in sides for number in side.ranks}
    rest = [number for number in members if number not in spoke]
    unseen = [n for n in rest if n not in job.ranks or job.ranks[n].status == "silent"]
    to_come = [
        n for n in rest if n in job.ranks and job.ranks[n].status != "ended" and not job.stalled(n)
    ]
    lead = len(sides[0].ranks) - len(sides[1].ranks)
    if lead <= len(to_come) + len(unseen) and to_come and not any(map(job.stalled, spoke)):
        return None  # the vote is not in yet
    tie = lead <= len(unseen) + len(to_come)
    culprits = [] if tie else sorted(spoke - set(sides[0].ranks))
    finished = min(job.ranks[number].progress[group].finished for number in spoke)
    moved_on = any(job.ranks[number].progress[group].finished > seq + _FRONT for number in spoke)
    at_front = finished < seq or not moved_on
    waiting = [n for n in sorted(spoke - set(culprits)) if at_front and job.waits_of(job.ranks[n])]
    at = Position(group, seq, f"#{seq} of {job.label(group)}")
    if tie:
        told = "; ".join(f"{name_ranks(side.ranks)} called {side.text}" for side in sides[:4])
        summary = f"Ranks disagree at {at.text}, and no side is a proven majority: {told}."
        advice = "make every rank issue the same operation, size and type here."
    else:
        rank = job.ranks[sides[1].ranks[0]]
        own = next(
            (r for r in [*rank.pending, rank.last] if r and (r.group, r.seq) == (group, seq)), None
        )
        raised = next((e.frames for e in rank.errors if e.source == "main"), ())
        stack = (own.frames or raised or frames.main_frames(rank)) if own else ()
        place = frames.place(stack) if own and (own.frames or own is rank.last) else ""
        told = " and ".join(f"{job.name(side.ranks)} called {side.text}" for side in sides[1:4])
        summary = (
            f"{sentence(told)}{f' in {place}' if place else ''}, where "
            f"{name_ranks(sides[0].ranks)} called {sides[0].text} ({at.text})."
        )
        advice = f"fix {place or 'that call'}, or the branch that only this rank takes before it."
    finding = Finding(
        kind="mismatch",
        severity="critical",
        culprit_ranks=culprits,
        waiting_ranks=waiting,
        suspect_ranks=sorted(spoke) if tie else [],
        summary=summary,
        advice=advice,
        evidence=Evidence(
            at,
            sides=sides[:32],
            tie=tie,
            unknown_ranks=unseen,
            blocked_seconds=job.blocked_seconds(
                n for n in spoke if at_front and job.ranks[n].pending
            ),
        ),
        blame="code",
        cause=f"mismatch {group}",
    )
    return Disagreement(group, at_front, finding)

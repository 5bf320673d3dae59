"""A snapshot made ready for the detectors: what can be believed of each rank, and how to say it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fr_agent.diagnose import frames, symptoms
from fr_agent.model import SETUP_RECORDER, Finding, Position, Progress, Rank, Record, Snapshot
from fr_agent.text import name_ranks

# No member can finish one of these until every member has begun it.
SYMMETRIC = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})
_UNUSED = Progress(0, 0)


@dataclass(frozen=True)
class Thresholds:
    stall_after: float = 10.0
    settle_seconds: float = 0.8  # after a failure, for the other ranks' evidence to arrive
    timeout_share: float = 0.8  # of the group's timeout, from which even a working rank is late
    straggler_seconds: float = 0.005  # the least lateness that counts
    straggler_share: float = 0.1  # of the job's time


def is_symmetric(signature: str) -> bool:
    return signature.partition(" ")[0] in SYMMETRIC


def progress_in(rank: Rank, group: str) -> Progress:
    """A rank with no record of a group has never used it, unless records are missing."""
    return rank.progress.get(group) or (_UNUSED if rank.whole else Progress())


class Job:
    def __init__(self, snapshot: Snapshot, now: float, thresholds: Thresholds) -> None:
        self.snapshot, self.now, self.thresholds = snapshot, now, thresholds
        self.ranks = snapshot.ranks
        self._members: dict[str, Sequence[int]] = {}
        self._least_issued: dict[str, float] = {}

    def members(self, group: str) -> Sequence[int]:
        if group not in self._members:
            known = self.snapshot.groups.get(group)
            self._members[group] = known.ranks if known else ()
        return self._members[group]

    @cached_property
    def victims(self) -> dict[int, symptoms.Nature]:
        suffered = ((n, symptoms.suffered(rank)) for n, rank in self.ranks.items() if rank.errors)
        return {number: nature for number, nature in suffered if nature}

    def still(self, number: int) -> float:
        return self.ranks[number].still_seconds if self.snapshot.live else math.inf

    def stalled(self, number: int) -> bool:
        return self.still(number) >= self.thresholds.stall_after

    def waits_of(self, rank: Rank) -> list[Record]:
        """The operations that a rank can be believed to wait for, oldest first."""
        if rank.rank in self.victims:
            last = rank.last
            # Some backends retire a failed operation just as they do a finished one.
            failed = last and last.state == "retired" and not rank.pending
            in_store = any(map(symptoms.is_store_timeout, rank.errors))
            return [last] if last and failed and not in_store else rank.pending
        if rank.status == "running" and rank.leaving:
            # The job's last operations may have ended just after its last dump.
            return [record for record in rank.pending if self._lacks_a_member(record)]
        if rank.status == "running":
            return rank.pending if rank.current else []
        if rank.status == "gil":  # a blocking wait would have let go of the GIL
            return [record for record in rank.pending if record.streamed and rank.current]
        return rank.pending if rank.status == "ended" and symptoms.was_stopped(rank) else []

    def _lacks_a_member(self, record: Record) -> bool:
        group = record.group
        if group not in self._least_issued:
            known = (self.ranks[n] for n in self.members(group) if n in self.ranks)
            issued = (progress_in(rank, group).issued for rank in known if rank.current)
            self._least_issued[group] = min((n for n in issued if n >= 0), default=math.inf)
        return record.call.kind == "collective" and self._least_issued[group] < record.seq

    def label(self, group: str) -> str:
        known = self.snapshot.groups.get(group)
        return known.label if known else group

    def position(self, record: Record) -> Position:
        op, label = record.call.op, self.label(record.group)
        if record.call.kind != "collective":
            return Position(record.group, 0, f"a {op} in {label}")
        if record.group.startswith(f"{SETUP_RECORDER}/"):
            return Position(record.group, record.seq, op if "init" in op else f"{op} for {label}")
        return Position(record.group, record.seq, f"{op} #{record.seq} of {label}")

    def name(self, numbers: Collection[int]) -> str:
        """`rank 2 (node7)`."""
        hosts = sorted({self.ranks[n].host for n in numbers if n in self.ranks} - {""})
        shown = ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
        return name_ranks(numbers) + (f" ({shown})" if hosts else "")

    def blocked_seconds(self, numbers: Iterable[int]) -> float:
        """How long the longest of these waits has lasted, among ranks that still live."""
        ranks = (self.ranks[number] for number in numbers)
        return max((r.still_seconds for r in ranks if r.status != "ended"), default=0.0)

    def complete(self, finding: Finding) -> None:
        """Fill in what every finding has."""
        named = [
            self.ranks[n] for n in finding.culprit_ranks or finding.suspect_ranks if n in self.ranks
        ]
        evidence = finding.evidence
        finding.detected_at, finding.attempt = self.now, self.snapshot.attempt
        finding.cause = finding.cause or f"{finding.kind} {finding.culprit_ranks}"
        evidence.stacks = evidence.stacks or frames.stacks(named)
        if finding.culprit_ranks:
            evidence.hosts = sorted({rank.host for rank in named} - {""})
            evidence.gpus = sorted({rank.gpu.uuid for rank in named if rank.gpu})
        involved = [*named, *(self.ranks[number] for number in finding.waiting_ranks[:1024])]
        evidence.streams = {rank.rank: rank.stream for rank in involved if rank.gpu}
        verdict = {
            "code": "Code, not machine",
            "machine": "Machine, not code",
            "unknown": "Not enough evidence to say code or machine",
        }[finding.blame]
        finding.advice = f"{verdict}: {finding.advice}"

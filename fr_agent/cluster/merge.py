"""Joins the parts of a job that several daemons hold into one snapshot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.cluster.client import Answer
from fr_agent.model import Node, Rank, Snapshot

_START_SKEW_SECONDS = 30.0  # one node's ranks may fail before another's have begun
_CLOCK_SKEW_SECONDS = 0.1

JobKey = tuple[str, str, int, str]  # name, attempt, world size and rendezvous


def key_of(snapshot: Snapshot) -> JobKey:
    return snapshot.name, snapshot.attempt, snapshot.world_size, snapshot.rendezvous


def _on_our_clock(rank: Rank, answer: Answer) -> Rank:
    rank.clock_offset_ns, rank.clock_error_ns = answer.clock_offset_ns, answer.clock_error_ns
    shift = answer.clock_offset_ns / 1e9
    if rank.errors:
        rank.errors = tuple(replace(error, at=error.at - shift) for error in rank.errors)
    rank.exit = rank.exit and replace(rank.exit, at=rank.exit.at - shift)
    rank.stopping_at = rank.stopping_at and rank.stopping_at - shift
    rank.left_at = rank.left_at and rank.left_at - shift
    if rank.gpu and rank.gpu.events:
        rank.gpu = replace(
            rank.gpu, events=tuple(replace(e, at=e.at - shift) for e in rank.gpu.events)
        )
    return rank


def _ended_at(snapshot: Snapshot) -> float:
    return max(
        (rank.exit.at if rank.exit else math.inf for rank in snapshot.ranks.values()), default=0
    )


@dataclass
class Merged:
    snapshot: Snapshot
    nodes: dict[str, Node] = field(default_factory=dict)  # by address
    ended_at: float = 0.0

    def fits(self, part: "Merged", skew_seconds: float = _START_SKEW_SECONDS) -> bool:
        """The same attempt ran on both at the same time, with different ranks."""
        ours, theirs = self.snapshot, part.snapshot
        together = (
            max(ours.started_at, theirs.started_at)
            <= min(self.ended_at, part.ended_at) + skew_seconds
        )
        return together and not any(number in ours.ranks for number in theirs.ranks)

    def add(self, part: "Merged") -> None:
        ours, theirs = self.snapshot, part.snapshot
        ours.ranks |= theirs.ranks
        ours.groups |= theirs.groups
        ours.sites |= theirs.sites
        ours.stall_after = max(ours.stall_after, theirs.stall_after)
        ours.notes += tuple(note for note in theirs.notes if note not in ours.notes)
        ours.local_world_size += theirs.local_world_size
        ours.started_at = min(ours.started_at, theirs.started_at)
        self.nodes |= part.nodes
        self.ended_at = max(self.ended_at, part.ended_at)


def merge(answers: Sequence[Answer], now: float) -> dict[JobKey, Merged]:
    """The latest run of each attempt of each job. It takes over the answers' snapshots."""
    parts = []
    for answer in answers:
        for snapshot in answer.snapshots:
            for rank in snapshot.ranks.values():
                _on_our_clock(rank, answer)
            snapshot.started_at -= answer.clock_offset_ns / 1e9
            snapshot.job, snapshot.taken_at = key_of(snapshot)[0], now
            node = Node(answer.address, "", answer.host, tuple(snapshot.ranks))
            parts.append(Merged(snapshot, {answer.address: node}, _ended_at(snapshot)))
    # Parts that ran at the same time come first, so that a quick rerun gets none of the last run.
    runs: dict[JobKey, list[Merged]] = {}
    for part in sorted(parts, key=lambda part: part.snapshot.started_at):
        known = runs.setdefault(key_of(part.snapshot), [])
        if run := next((r for r in reversed(known) if r.fits(part, _CLOCK_SKEW_SECONDS)), None):
            run.add(part)
        else:
            known.append(part)
    jobs: dict[JobKey, Merged] = {}
    for part in (run for known in runs.values() for run in reversed(known)):
        job = jobs.setdefault(key_of(part.snapshot), part)
        if job is not part and job.fits(part):
            job.add(part)
    # Rank 0's node may call the rendezvous `localhost` where the others use its name.
    for key, part in list(jobs.items()):
        host, _, port = key[3].rpartition(":")
        if 0 in part.snapshot.ranks and part.snapshot.ranks[0].host == host:
            alike = [j for k, j in jobs.items() if k[:3] == key[:3] and k[3].endswith(f":{port}")]
            if len(others := [j for j in alike if j is not part and j.fits(part)]) == 1:
                others[0].add(jobs.pop(key))
    return jobs


def add_unreachable(job: Merged, silent: Sequence[Node], remembered: dict[str, Node]) -> None:
    """List the daemons that did not answer, with this job's ranks as far as they are known."""
    snapshot = job.snapshot
    if len(snapshot.ranks) >= snapshot.world_size:
        return
    reasons = {node.address: node.reason for node in silent}
    # A pod that has gone also leaves its Service's name.
    known = [
        replace(node, reason=reasons.get(address, "it is no longer listed, or has lost the job"))
        for address, node in remembered.items()
        if address not in job.nodes and (address in reasons or not snapshot.ended)
    ]
    placed = {number for node in known for number in node.ranks} | snapshot.ranks.keys()
    rest = tuple(number for number in range(snapshot.world_size) if number not in placed)
    never_seen = [node for node in silent if node.address not in remembered] if rest else []
    if len(never_seen) == 1:
        never_seen = [replace(never_seen[0], ranks=rest)]
    snapshot.unreachable = (*known, *never_seen)

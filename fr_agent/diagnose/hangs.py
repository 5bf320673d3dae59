"""Follows waits to their sources, and says what kind of dead end each is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fr_agent.diagnose import absences, deadlocks, stuck
from fr_agent.diagnose.mismatches import Disagreement
from fr_agent.diagnose.standing import Job
from fr_agent.diagnose.waits import Graph, Operation
from fr_agent.model import Finding

MAX_CAUSES = 16  # further ones share the last finding


@dataclass
class Stalls:
    findings: list[Finding] = field(default_factory=list)
    graph: Graph | None = None


def find(job: Job, disagreements: Sequence[Disagreement], failed: set[int]) -> Stalls:
    """`failed` are ranks whose own failure has a finding already."""
    troubled = failed or job.victims or any(r.status == "ended" for r in job.ranks.values())
    if not troubled and not any(rank.pending and job.stalled(n) for n, rank in job.ranks.items()):
        return Stalls()
    graph = Graph(job, failed)
    starts = [number for number in graph.operations if troubled or job.stalled(number)]
    explained = {d.group for d in disagreements if d.at_front}
    absent: list[int] = []
    ends: list[Operation] = []
    findings = []
    for part in graph.dead_ends(starts):
        ranks = [node for node in part if isinstance(node, int)]
        operations = [node for node in part if isinstance(node, Operation)]
        if any(operation.record.group in explained for operation in operations):
            continue
        if not operations:
            waits = graph.waited_for_in(ranks[0]) + graph.unfinished.get(ranks[0], [])
            if ranks[0] not in failed and not any(op.record.group in explained for op in waits):
                absent.append(ranks[0])
        elif not ranks or any(operation.unknown for operation in operations):
            ends += [operation for operation in operations if not ranks or operation.unknown]
        elif elsewhere := deadlocks.not_really_waiting(job, graph, ranks, operations):
            absent += elsewhere
        elif all(map(job.stalled, ranks)) or any(job.victims.get(n) == "timeout" for n in ranks):
            findings.append(deadlocks.describe(job, graph, ranks))
    unproven = [number for number in absent if not absences.is_proven(job, graph, number)]
    proven = sorted(set(absent) - set(unproven))
    for culprits in _by_operation(graph, proven):
        findings += absences.describe(job, graph, culprits, after_failure=bool(failed))
    # With a cause in hand, the ranks that wait for it need no second explanation.
    accounted = set(graph.upstream(failed)[0])
    accounted.update(number for finding in findings for number in finding.waiting_ranks)
    if not explained:
        findings += stuck.describe(job, graph, ends, unproven, accounted)
    return Stalls(findings, graph)


def _by_operation(graph: Graph, ranks: list[int]) -> list[list[int]]:
    """Ranks that are missing from the same operation are one cause."""
    leader = {number: number for number in ranks}

    def top(number: int) -> int:
        while leader[number] != number:
            leader[number] = leader[leader[number]]
            number = leader[number]
        return number

    first_seen: dict[Operation, int] = {}
    for number in ranks:
        for operation in graph.waited_for_in(number) + graph.unfinished.get(number, []):
            leader[top(number)] = top(first_seen.setdefault(operation, number))
    causes: dict[int, list[int]] = {}
    for number in ranks:
        causes.setdefault(top(number), []).append(number)
    listed = list(causes.values())
    rest = [number for cause in listed[MAX_CAUSES - 1 :] for number in cause]
    return listed[: MAX_CAUSES - 1] + ([sorted(rest)] if rest else [])

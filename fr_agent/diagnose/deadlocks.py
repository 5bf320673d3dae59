"""Findings for waits that form a cycle."""

from fr_agent.diagnose import frames
from fr_agent.diagnose.absences import wait_list
from fr_agent.diagnose.standing import Job
from fr_agent.diagnose.waits import Graph, Operation
from fr_agent.model import SETUP_RECORDER, Evidence, Finding, Rank, Side
from fr_agent.text import name_ranks, sentence


def not_really_waiting(
    job: Job, graph: Graph, ranks: list[int], operations: list[Operation]
) -> list[int]:
    """Ranks that close a cycle only with work that they posted before getting stuck elsewhere."""
    absent = {number for operation in operations for number in operation.absent}
    stances = {number: graph.stance(number) for number in ranks}
    least, most = min(stances.values()), max(stances.values())
    if least < most:
        return [number for number in ranks if stances[number] == least and number in absent]
    # A blocking wait takes no CPU, so a rank that works has a thread that may yet end the cycle.
    blocking = [n for n in ranks if n in absent and not graph.operations[n][0].record.streamed]
    free = [n for n in blocking if least < frames.Stance.BLOCKED or _has_free_thread(job.ranks[n])]
    return [number for number in free if job.ranks[number].working]


def _has_free_thread(rank: Rank) -> bool:
    """Whether a thread beside the main one may be what works."""
    return any(
        not thread.main and thread.frames and not frames.is_parked(thread.frames)
        for thread in rank.threads
    )


def describe(job: Job, graph: Graph, cycle: list[int]) -> Finding:
    # What ranks have queued further back widens the cycle, so the oldest operations decide.
    cores = [p for p in graph.dead_ends(cycle, oldest_only=True) if len(p) > 1]
    core = [node for part in cores for node in part if isinstance(node, int)] or cycle
    by_operation: dict[Operation, list[int]] = {}
    for number in sorted(core):
        by_operation.setdefault(graph.operations[number][0], []).append(number)
    ordered = sorted(by_operation.items(), key=lambda side: (-len(side[1]), side[1]))
    sides = [Side(numbers, job.position(operation.record).text) for operation, numbers in ordered]
    tie = 2 * len(sides[0].ranks) <= len(core) or len(sides) == 1
    culprits = sorted(core if tie else set(core) - set(sides[0].ranks))
    waiting, operations = graph.upstream(culprits)
    usual = ordered[0][0].record
    told = [f"{name_ranks(side.ranks)} in {side.text}" for side in sides[:4]]
    place = frames.place(frames.main_frames(job.ranks[culprits[0]]))
    finding = Finding(
        kind="deadlock",
        severity="critical",
        culprit_ranks=culprits,
        waiting_ranks=sorted(waiting),
        summary=f"Ranks wait for each other, and no order is the majority's: {'; '.join(told)}.",
        advice="make every rank issue these operations in the same order.",
        evidence=Evidence(
            position=job.position(usual),
            waits=wait_list(job, operations),
            sides=sides[:32],
            tie=tie,
            blocked_seconds=job.blocked_seconds(core),
        ),
        blame="code",
    )
    if not all(operation.record.created_ns for operation in by_operation):
        # Counters give neither order nor peers, and without them a cycle proves nothing.
        finding.kind, finding.blame = "stuck_collective", "unknown"
        finding.culprit_ranks, finding.suspect_ranks = [], sorted(core)
        finding.summary = (
            f"{sentence(name_ranks(core))} wait, but their dumps do not show for whom."
        )
        finding.advice = "take dumps with entries, and a ring long enough to hold all pending ones."
    elif not tie:
        at = f" at {place}" if place else ""
        finding.summary = (
            f"{sentence(job.name(culprits))} went into {sides[1].text}{at}, "
            f"while {name_ranks(sides[0].ranks)} wait for it in {sides[0].text}."
        )
        if usual.group.startswith(f"{SETUP_RECORDER}/"):
            finding.kind = "missing_rank"
            finding.advice = "every rank must call new_group, for every group, in the same order."
    return finding

"""Findings for ranks that others wait for and that wait for nobody."""

from collections.abc import Sequence

from fr_agent.diagnose import frames, symptoms
from fr_agent.diagnose.standing import Job
from fr_agent.diagnose.waits import Graph, Operation
from fr_agent.model import Evidence, Finding, Rank, Wait
from fr_agent.text import name_ranks, sentence

MAX_WAITS = 32
_EXIT_GRACE_SECONDS = 1.0
_ELSEWHERE_SECONDS = 2.0
_USUAL_TIMEOUT_MS = 600_000  # for operations that have none


def wait_list(job: Job, operations: Sequence[Operation]) -> list[Wait]:
    return [
        Wait(
            sorted(set(op.waiting) - set(op.needs)),
            job.position(op.record),
            sorted(op.needs + op.unknown),
        )
        for op in operations
        if not set(op.waiting) <= set(op.needs)
    ][:MAX_WAITS]


def is_proven(job: Job, graph: Graph, number: int) -> bool:
    """Whether a dead end is this rank's doing, as opposed to something that cannot be seen."""
    rank = job.ranks[number]
    if unfinished := graph.unfinished.get(number):
        # In one group alone, a link that failed at the very end would look the same.
        groups = {op.record.group for op in unfinished if op.record.call.signature}
        settled = all(job.stalled(peer) for op in unfinished for peer in op.finished[:64])
        halted = rank.stream in ("idle", "lost") and unfinished[0].record.streamed
        return settled and job.stalled(number) and (len(groups) > 1 or halted)
    hidden_wait = rank.status == "running" and not rank.pending and frames.in_unrecorded_wait(rank)
    return not (hidden_wait and job.stalled(number))


def timeout_nears(job: Job, operations: Sequence[Operation]) -> bool:
    share = job.thresholds.timeout_share
    return any(
        job.victims.get(number) == "timeout"
        or (op.record.timeout_ms or _USUAL_TIMEOUT_MS) / 1000 * share <= job.still(number)
        for op in operations
        for number in op.waiting
    )


def _working(job: Job, rank: Rank) -> str:
    if not job.stalled(rank.rank):
        return "it is busy in other groups"
    # A CPU job, or a stopped one, may sit beside a GPU that someone else keeps busy.
    its_own = rank.status != "stopped" and rank.last is not None and rank.last.streamed
    return rank.working or (
        "its GPU is computing" if its_own and rank.stream == "computing" else ""
    )


def _whereabouts(rank: Rank) -> str:
    place = frames.place(frames.main_frames(rank))
    if rank.status == "stopped":
        return "its process is stopped" + (f", last seen in {place}" if place else "")
    if rank.status == "gil":
        return "a thread holds the GIL" + (f", and it is in {place}" if place else "")
    if not place:
        return ""
    text = f"it {'was' if rank.status == 'ended' else 'is'} in {place}"
    if frames.waits_for_loader(rank):
        places = dict.fromkeys(frames.place(stack) for _, stack in frames.busy_workers(rank))
        text += f", waiting for a loader worker in {' and '.join(list(places)[:3])}" * bool(places)
    for error in rank.errors:
        if error.source == "handled":
            return f"{text}, handling {error.type}: {error.message[:200]}"
    return text


def _where_all_are(ranks: list[Rank]) -> str:
    found: dict[str, list[int]] = {}
    for rank in ranks[:1024]:
        found.setdefault(_whereabouts(rank), []).append(rank.rank)
    if len(ranks) == 1:
        return "".join(f"; {text}" for text in found if text)
    shown = [(text, numbers) for text, numbers in found.items() if text][:3]
    return "".join(f"; {name_ranks(numbers)}: {text}" for text, numbers in shown)


def _shortfall(job: Job, graph: Graph, culprits: list[int], operation: Operation) -> str:
    """What they failed to do, said of the operation for which it is true of most of them."""
    record, at = operation.record, job.position(operation.record).text
    covered = sorted(set(culprits) & set(operation.absent))
    first = covered[0] if covered else culprits[0]
    progress = job.ranks[first].progress.get(record.group)
    if unfinished := [op for number in culprits for op in graph.unfinished.get(number, [])]:
        theirs = max(unfinished[:256], key=lambda op: len(set(op.waiting) & set(culprits)))
        covered, at = sorted(set(theirs.waiting) & set(culprits)), job.position(theirs.record).text
        told = f"did not finish {at}, which {name_ranks(theirs.finished)} finished"
    elif record.call.kind != "collective":
        wanted = "recv" if record.call.kind == "send" else "send"
        peer, group = name_ranks(operation.waiting), job.label(record.group)
        told = f"never reached the {wanted} that {peer} waits for in {group}"
    elif first in operation.waiting:
        told = f"queued {at} but never started it"
    elif progress is not None and progress.issued >= record.seq:
        told = f"never finished {at}"
    else:
        told = f"never reached {at}"
    some = covered and len(covered) < len(culprits)
    return f"hold up the job: {name_ranks(covered)} {told}" if some else told


def _is_blocked(job: Job, graph: Graph, number: int) -> bool:
    rank, first = job.ranks[number], graph.operations[number][0].record
    # One that polls for a collective, or leaves it to a thread, has nothing else to do either.
    idle = job.stalled(number) and not rank.exerting
    polls = first.call.kind == "collective" and idle and not frames.in_loader(rank)
    return polls or graph.stance(number) > frames.Stance.ELSEWHERE


def describe(job: Job, graph: Graph, numbers: list[int], after_failure: bool) -> list[Finding]:
    """One cause's finding, or none while the wait is still ordinary."""
    ranks = [job.ranks[number] for number in numbers]
    waiting, operations = graph.upstream(numbers)
    operations = operations or graph.unfinished[numbers[0]]
    direct = [op for op in operations if not set(numbers).isdisjoint(op.absent)] or operations
    # Name one that lacks most of them, and that is first in line for those who wait in it.
    operation = max(
        direct,
        key=lambda op: (
            len(set(numbers) & set(op.absent)),
            any(graph.operations[n][0] is op for n in op.waiting),
        ),
    )
    evidence = Evidence(
        position=job.position(operation.record),
        waits=wait_list(job, operations),
        blocked_seconds=job.blocked_seconds(waiting),
    )
    stalled = any(map(job.stalled, waiting)) or numbers[0] in graph.unfinished
    overdue = job.snapshot.live and timeout_nears(job, operations)
    blocked = any(_is_blocked(job, graph, number) for number in waiting[:1024])
    gone = [r for r in ranks if r.status == "ended" and r.rank not in job.victims]
    left = [rank for rank in gone if not symptoms.was_stopped(rank)]
    if left and not after_failure:
        alive = [n for n in waiting if job.ranks[n].status != "ended" and n not in job.victims]
        if len(alive) < len(waiting) or (
            blocked and evidence.blocked_seconds >= _EXIT_GRACE_SECONDS
        ):
            return [_left_early(job, left, waiting, evidence)]
        return []
    if gone and evidence.blocked_seconds >= job.thresholds.stall_after and not after_failure:
        return [_left_early(job, gone, waiting, evidence)]
    ranks = [rank for rank in ranks if rank.rank not in job.victims]
    if not ranks or not (stalled or overdue) or (after_failure and (gone or not stalled)):
        return []
    idle = [rank for rank in ranks if job.stalled(rank.rank)]
    longest = max(map(job.still, waiting), default=0.0)
    if (
        not overdue
        and not idle
        and all(longest - r.still_seconds < _ELSEWHERE_SECONDS for r in ranks)
    ):
        return []  # they stopped a moment after the others, and will be stalled a moment later
    # One that is idle may be waiting for one that works, on a file lock for example.
    busy = next((rank for rank in ranks if job.stalled(rank.rank) and _working(job, rank)), None)
    busy = busy or next(
        (r for r in ranks if longest - r.still_seconds >= _ELSEWHERE_SECONDS and r not in idle),
        None,
    )
    if not busy and not overdue and len(idle) < len(ranks):
        return []
    return [_missing(job, graph, ranks, busy, waiting, operation, evidence, overdue, blocked)]


def _missing(
    job: Job,
    graph: Graph,
    ranks: list[Rank],
    busy: Rank | None,
    waiting: list[int],
    operation: Operation,
    evidence: Evidence,
    overdue: bool,
    blocked: bool,
) -> Finding:
    culprits = [rank.rank for rank in ranks]
    lagging = culprits[0] in graph.unfinished
    summary = f"{sentence(job.name(culprits))} {_shortfall(job, graph, culprits, operation)}"
    finding = Finding(
        kind="missing_rank",
        severity="critical" if overdue or lagging or (blocked and not busy) else "warning",
        culprit_ranks=culprits,
        waiting_ranks=sorted(waiting),
        summary=f"{summary}{'' if lagging else _where_all_are(ranks)}.",
        advice="look at that rank's log and at its node.",
        evidence=evidence,
    )
    stack = frames.main_frames(ranks[0])
    workers = frames.busy_workers(ranks[0]) if frames.waits_for_loader(ranks[0]) else []
    if lagging:
        finding.advice = (
            "its stream or watchdog has stopped. Look for a CUDA error or an Xid there."
        )
    elif ranks[0].status == "stopped":
        finding.advice = "find what stopped the process (a debugger, SIGSTOP); SIGCONT resumes it."
    elif busy:
        finding.summary += (
            f" {sentence(name_ranks([busy.rank]))} is working: {_working(job, busy)}."
        )
        late = "the group's timeout is near. Shorten this work or raise the timeout."
        finding.advice = late if overdue else "nothing is wrong if this work is meant to take long."
    elif not blocked:
        finding.advice = "the others have issued the operation, but are not blocked on it yet."
    elif stack and culprits[0] not in operation.waiting:
        finding.blame = "code"
        place = frames.place(workers[0][1] if workers else stack)
        finding.advice = f"fix {place}, or whatever it waits for."
    return finding


def _left_early(job: Job, ranks: list[Rank], waiting: list[int], evidence: Evidence) -> Finding:
    culprits, end = [rank.rank for rank in ranks], ranks[0].exit
    at = evidence.position.text if evidence.position else "an operation"
    chose_to = end is not None and end.signal is None and (end.orderly or end.code is not None)
    return Finding(
        kind="rank_died",
        severity="critical",
        culprit_ranks=culprits,
        waiting_ranks=sorted(waiting),
        summary=f"{sentence(job.name(culprits))} {symptoms.how_it_ended(ranks[0])}, "
        f"while {name_ranks(waiting)} still needed it for {at}.",
        advice="find why it left early: uneven data, or an exit that only some ranks take."
        if chose_to
        else "look in that node's kernel and scheduler logs for who ended it.",
        evidence=evidence,
        blame="code" if chose_to else "unknown",
    )

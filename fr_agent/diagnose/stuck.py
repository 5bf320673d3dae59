"""Findings for stalls that the evidence pins on nobody."""

from collections import Counter

from fr_agent.diagnose.absences import timeout_nears, wait_list
from fr_agent.diagnose.standing import Job
from fr_agent.diagnose.waits import Graph, Operation
from fr_agent.model import Evidence, Finding, Side
from fr_agent.text import name_ranks, sentence


def describe(
    job: Job, graph: Graph, ends: list[Operation], unproven: list[int], accounted: set[int]
) -> list[Finding]:
    """`ends` lead to no rank that can be seen; `unproven` ranks are only suspects."""

    def overdue(operation: Operation) -> bool:
        timed_out = any(job.victims.get(number) == "timeout" for number in operation.waiting)
        alive = all(job.ranks[number].status != "ended" for number in operation.waiting)
        long = any if operation.unknown else all
        stalled = alive and long(map(job.stalled, operation.waiting + operation.finished[:64]))
        return (timed_out or stalled) and not accounted.issuperset(operation.waiting)

    ends = [operation for operation in ends if overdue(operation)]
    findings = [_unequal_transfer(job, op) for op in ends if _is_unequal(op)][:1]
    if unseen := [op for op in ends if op.unknown and not _is_starting_them(job, op)]:
        findings.append(_unseen(job, graph, unseen))
    arrived = [operation for operation in ends if not operation.unknown]
    doubts = [op for n in unproven for op in graph.unfinished.get(n) or graph.waited_for_in(n)]
    doubts = [operation for operation in doubts if overdue(operation)]
    if (arrived or doubts) and not any(finding.kind == "mismatch" for finding in findings):
        findings.append(_stuck(job, graph, doubts + arrived, unproven if doubts else []))
    return findings


def _is_starting_them(job: Job, operation: Operation) -> bool:
    """Lightning's first rank starts the others as children, which are unseen until they join."""
    joining = operation.record.call.op == "init_process_group"
    working = all(job.ranks[number].working for number in operation.waiting)
    return joining and working and not timeout_nears(job, [operation])


def _wait(ranks: list[int]) -> str:
    return f"{sentence(name_ranks(ranks))} wait{'s' * (len(set(ranks)) == 1)}"


def _is_unequal(operation: Operation) -> bool:
    ours, theirs = operation.record, operation.counterpart
    sizes = {ours.call.nbytes, theirs.call.nbytes} if theirs else set()
    return len(sizes) == 2 and 0 not in sizes


def _unequal_transfer(job: Job, operation: Operation) -> Finding:
    record, other = operation.record, operation.counterpart or operation.record
    pair = [operation.waiting[0], job.members(record.group)[record.call.peer]]
    sides = [
        Side([number], f"{its.call.op} of {its.call.nbytes} bytes")
        for number, its in zip(pair, (record, other), strict=True)
    ]
    told = " and ".join(f"{name_ranks(side.ranks)} a {side.text}" for side in sides)
    return Finding(
        kind="mismatch",
        severity="critical",
        culprit_ranks=[],
        waiting_ranks=sorted(pair),
        suspect_ranks=sorted(pair),
        summary=f"Two ranks disagree in {job.label(record.group)}, a tie: {told}.",
        advice="make the sender and the receiver use the same size and type.",
        evidence=Evidence(
            job.position(record), sides=sides, tie=True, blocked_seconds=job.blocked_seconds(pair)
        ),
        blame="code",
    )


def _unseen(job: Job, graph: Graph, operations: list[Operation]) -> Finding:
    waiting, all_waits = graph.upstream(operations)
    unknown = sorted({number for operation in operations for number in operation.unknown})
    at = job.position(operations[0].record)
    nodes = [
        node
        for node in job.snapshot.unreachable
        if not node.ranks or set(node.ranks) & set(unknown)
    ]
    silent = [number for number in unknown if number in job.ranks]
    if nodes:
        why = f"{', '.join(node.host or node.address for node in nodes[:4])} does not answer"
        advice = "check whether that node is up. Its daemon alone may be down."
    elif not job.snapshot.live:
        why, advice = "there is no usable dump", "a rank that wrote no dump may have died first."
    elif silent:
        why = f"{name_ranks(silent)} is silent or has Flight Recorder off"
        advice = "run `fr-agent doctor` on that node."
    else:
        why = "this daemon does not see them"
        advice = "ask every node with `fr-agent status --agents`."
    everywhere = nodes or silent or not job.snapshot.live
    late = not job.snapshot.live or timeout_nears(job, operations)
    return Finding(
        kind="missing_rank",
        severity="critical" if everywhere and late else "warning",
        culprit_ranks=[],
        waiting_ranks=sorted(waiting),
        summary=f"{_wait(waiting)} in {at.text}, possibly for "
        f"{name_ranks(unknown)}: {why}. Nobody is blamed.",
        advice=advice,
        evidence=Evidence(
            at,
            wait_list(job, all_waits),
            unknown_ranks=unknown,
            blocked_seconds=job.blocked_seconds(waiting),
        ),
        cause="unseen",
    )


def _something_completes(job: Job) -> bool:
    return any(r.status == "running" and not job.stalled(n) for n, r in job.ranks.items())


def _stuck(job: Job, graph: Graph, operations: list[Operation], suspects: list[int]) -> Finding:
    upstream, all_waits = graph.upstream([*operations, *suspects])
    first, at = operations[0], job.position(operations[0].record)
    inside = sorted({number for operation in operations for number in operation.waiting})
    waiting = sorted({*upstream, *inside})
    ranks = [job.ranks[number] for number in inside]
    finding = Finding(
        kind="stuck_collective",
        severity="critical",
        culprit_ranks=[],
        waiting_ranks=waiting,
        suspect_ranks=sorted(suspects),
        summary=f"Every rank has reached {at.text}, and it does not finish.",
        advice="check the network and the devices between these ranks.",
        evidence=Evidence(
            at, wait_list(job, all_waits), blocked_seconds=job.blocked_seconds(waiting)
        ),
        cause="stuck",
    )
    states = Counter(rank.stream for rank in ranks)
    if first.finished:
        finding.summary = (
            f"{sentence(name_ranks(first.finished))} finished {at.text}, "
            f"but {name_ranks(first.waiting)} did not."
        )
        finding.suspect_ranks = finding.suspect_ranks or sorted(first.waiting)
    elif suspects:
        finding.summary = (
            f"{_wait(first.waiting)} in {at.text} for {name_ranks(suspects)}, "
            "itself inside a torch.distributed call that leaves no record."
        )
        finding.advice = (
            "see its stack: it may be setting up a communicator that a peer never joins."
        )
    elif 2 * states["spinning"] >= len(ranks):
        odd = [rank for rank in ranks if rank.stream not in ("spinning", "unknown")]
        if odd:
            finding.suspect_ranks = [rank.rank for rank in odd]
            finding.summary += (
                f" The GPUs spin, but that of {job.name(finding.suspect_ranks)} is {odd[0].stream}."
            )
            finding.advice = "start with the GPU that differs."
    # A stream's caller spins while it waits, so only a blocking backend's CPU use shows work.
    working = all(rank.working for rank in ranks) and not first.record.streamed
    # One GPU's traffic among many that spin is something else, such as a checkpoint's copy.
    transferring = states["transferring"] and 3 * states["transferring"] >= states["spinning"]
    computing = states["computing"] and first.record.streamed
    # Issued is not begun: in a pipeline it may lie behind kernels, while other stages go on.
    computing = computing or (first.record.streamed and _something_completes(job))
    if (transferring or computing or working) and not timeout_nears(job, operations):
        finding.severity = "warning"
        if transferring or not finding.suspect_ranks:
            sign = "its GPUs still move data" if transferring else "a rank is still working"
            finding.summary = f"{sentence(at.text)} is slow, not hung: {sign}."
            finding.advice = "if it is not meant to be this large, check the links' bandwidth."
            finding.suspect_ranks = []
    return finding

"""For each reason that a rule can give: the function that says what happened, and the advice."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from fr_agent.diagnose.analysis.dead_ends import Cycle
from fr_agent.diagnose.analysis.disagreements import Disagreement
from fr_agent.diagnose.analysis.origins import alike
from fr_agent.diagnose.analysis.wait_graph import Operation
from fr_agent.diagnose.cause import Cause, Point
from fr_agent.diagnose.rules.gpu_fault import Events
from fr_agent.diagnose.rules.missing_rank import Missing
from fr_agent.diagnose.rules.straggler import Straggling
from fr_agent.diagnose.state import stacks
from fr_agent.diagnose.state.activity import Activity
from fr_agent.diagnose.state.failure import DEATH, Failure, crash_stack
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.view import View
from fr_agent.diagnose.wording import phrases
from fr_agent.diagnose.wording.phrases import SHOWN, headline, name, place, verb, within
from fr_agent.model import Frame, Side
from fr_agent.text import count, name_ranks, sentence


class Words:
    """`values` fill the blanks of the reason's advice."""

    def __init__(self, summary: str, sides: list[Side] | None = None, **values: str) -> None:
        self.summary, self.sides, self.values = sentence(summary), sides or [], values
        self.figures: dict[str, float] = {}


def _at(view: View, cause: Cause[Any]) -> str:
    return phrases.operation(view, cause.at) if cause.at else "an operation"


def _wait(ranks: Any) -> str:
    return f"{name_ranks(ranks)} {verb(ranks, 'waits', 'wait')}"


# gpu_fault


def _gpu_fault(view: View, cause: Cause[Events]) -> Words:
    ranks = [view.snapshot.ranks[number] for number in cause.details]
    told = [
        f"{name(view, [rank.rank])} has a fault on {rank.gpu.uuid}: {cause.details[rank.rank].text}"
        for rank in ranks[:SHOWN]
        if rank.gpu
    ]
    told += [f"{count(len(ranks) - SHOWN, 'more GPU')} too"] * (len(ranks) > SHOWN)
    first, *others = dict.fromkeys(rank.host or "this node" for rank in ranks)
    then = f" Then check {', '.join(others[:SHOWN])}." if others else ""
    return Words(f"{'; '.join(told)}.", host=first, then=then)


# exception


def _one_error(view: View, failures: list[Failure]) -> str:
    error, rank = failures[0].error, view.ranks[failures[0].rank]
    did = "failed with" if error.source in ("operation", "device") else "raised"
    text = f"{name(view, {failure.rank for failure in failures})} {did} {headline(error)}"
    text += within(error.frames) + (f", on {error.where}" if error.where else "")
    if error.source != "trapped":
        return text
    if rank.facts.exit:
        return f"{text}, and {phrases.how_it_ended(rank.facts.exit)} before that reached any hook"
    how = "still" if rank.working else "stuck"
    return f"{text}, and is {how} in its cleanup at {place(rank.stack)}"


def _raised(view: View, cause: Cause[None]) -> Words:
    groups = alike(cause.origins)
    summary = f"{'; '.join(_one_error(view, group) for group in groups[:SHOWN])}."
    summary += " It is a tie: the evidence does not show which came first." * cause.tie
    summary += {
        "all_raised_alike": " Every rank seen here failed alike, so it may have begun elsewhere.",
        "side_error": " The job goes on.",
    }.get(cause.reason, "")
    sides = [Side(sorted({f.rank for f in g}), headline(g[0].error)) for g in groups if cause.tie]
    line = place(cause.origins[0].error.frames) or "this error"
    hosts = ", ".join(
        sorted({rank.facts.host or "this node" for rank in view.states(cause.culprits)})[:SHOWN]
    )
    steps = {
        "machine": f"drain {hosts or 'this node'}",
        "code": f"fix {line}",
        "unknown": f"start from {line}",
    }
    return Words(summary, sides, step=steps[cause.blame])


# rank_died


def _died(view: View, cause: Cause[None]) -> Words:
    failure, was = cause.origins[0], verb(cause.culprits, "was", "were")
    rank = view.snapshot.ranks[failure.rank]
    stack = crash_stack(rank) if failure.number == DEATH else ()
    how = phrases.how_it_ended(rank.exit, was) + within(stack)
    if failure.number != DEATH:
        how = f"{was} aborted by an uncaught {headline(failure.error)}, on {failure.error.where}"
    return Words(f"{name(view, cause.culprits)} {how}.", line=place(stack) or "it")


def _left_early(view: View, cause: Cause[None]) -> Words:
    end, was = view.snapshot.ranks[cause.culprits[0]].exit, verb(cause.culprits, "was", "were")
    return Words(
        f"{name(view, cause.culprits)} {phrases.how_it_ended(end, was)}, while "
        f"{name_ranks(cause.waiting)} still needed {verb(cause.culprits, 'it', 'them')} "
        f"for {_at(view, cause)}."
    )


def _lost_contact(view: View, cause: Cause[None]) -> Words:
    told = (
        f"{name_ranks(cause.waiting)} lost contact with a peer, and no rank seen here failed first."
    )
    step = (
        "check the network"
        if view.sees_every_rank
        else "ask every node with `fr-agent status --agents`"
    )
    for node in view.snapshot.unreachable[:SHOWN]:
        its = f", with {name_ranks(node.ranks)}," if node.ranks else ""
        told += f" Node {node.host or node.address}{its} does not answer."
        step = "check whether that node is up"
    return Words(told, step=step)


# mismatch


def _calls_tied(view: View, cause: Cause[Disagreement]) -> Words:
    sides = [Side(numbers, signature) for signature, numbers in cause.details.sides]
    told = "; ".join(f"{name_ranks(side.ranks)} called {side.text}" for side in sides[: SHOWN + 1])
    at = _at(view, cause)
    return Words(f"Ranks disagree at {at}, and no side is a proven majority: {told}.", sides)


def _call_site(rank: RankState, found: Disagreement) -> tuple[Frame, ...]:
    """Only a rank whose last operation it is still stands where it made the call."""
    facts = rank.facts
    records = (
        r
        for r in (*facts.pending, facts.last)
        if r and (r.group, r.seq) == (found.group, found.seq)
    )
    record = next(records, None)
    if record is None or record.frames or record != facts.last:
        return record.frames if record else ()
    return next((error.frames for error in facts.errors if error.source == "main"), rank.stack)


def _calls_differ(view: View, cause: Cause[Disagreement]) -> Words:
    usual, *odd = sides = [Side(numbers, signature) for signature, numbers in cause.details.sides]
    site = _call_site(view.ranks[odd[0].ranks[0]], cause.details)
    told = " and ".join(f"{name(view, side.ranks)} called {side.text}" for side in odd[:SHOWN])
    return Words(
        f"{told}{within(site)}, where {name_ranks(usual.ranks)} called {usual.text} "
        f"({_at(view, cause)}).",
        sides,
        line=place(site) or "that call",
    )


def _transfer_sizes(view: View, cause: Cause[Operation]) -> Words:
    operation = cause.details
    wait, ours = operation.wait, operation.waiting[0]
    pair = {ours: wait, view.members(wait.group)[wait.call.peer]: operation.counterpart or wait}
    sides = [Side([n], f"{its.call.op} of {its.call.nbytes} bytes") for n, its in pair.items()]
    told = " and ".join(f"{name_ranks(side.ranks)} a {side.text}" for side in sides)
    return Words(f"Two ranks disagree in {phrases.label(view, wait.group)}, a tie: {told}.", sides)


def _size_error(view: View, cause: Cause[None]) -> Words:
    return Words(
        f"{name(view, cause.suspects)} and a peer disagreed on a size; either may be wrong."
    )


# deadlock


def _cycle(view: View, cause: Cause[Cycle]) -> Words:
    sides = [
        Side(ranks, phrases.operation(view, Point.of(op))) for op, ranks in cause.details.sides
    ]
    if not cause.details.order_known:
        return Words(f"{_wait(cause.suspects)}, but the records do not show in which order.", sides)
    if cause.tie:
        told = "; ".join(f"{name_ranks(side.ranks)} in {side.text}" for side in sides[: SHOWN + 1])
        return Words(f"Ranks wait for each other, and no rank is the odd one out: {told}.", sides)
    line = within(view.ranks[cause.culprits[0]].stack, "at")
    return Words(
        f"{name(view, cause.culprits)} went into {sides[1].text}{line}, while "
        f"{_wait(sides[0].ranks)} for {verb(cause.culprits, 'it', 'them')} in {sides[0].text}.",
        sides,
    )


# missing_rank


def _loader_stacks(rank: RankState) -> list[tuple[Frame, ...]]:
    workers = stacks.busy_workers(rank.facts) if stacks.in_loader(rank.stack) else []
    return [worker.frames for worker in workers]


def _whereabouts(rank: RankState) -> str:
    line = place(rank.stack)
    if rank.facts.status == "stopped":
        return "its process is stopped" + (f", last seen in {line}" if line else "")
    if rank.facts.status == "gil":
        return "a thread holds the GIL" + (f", and it is in {line}" if line else "")
    if not line:
        return ""
    text = f"it {'was' if rank.ended else 'is'} in {line}"
    if places := list(dict.fromkeys(map(place, _loader_stacks(rank)))):
        text += f", waiting for a loader worker in {' and '.join(places[:SHOWN])}"
    handled = next((error for error in rank.facts.errors if error.source == "handled"), None)
    return f"{text}, handling {headline(handled)}" if handled else text


def _where_all_are(ranks: list[RankState]) -> str:
    found: dict[str, list[int]] = {}
    for rank in ranks:
        found.setdefault(_whereabouts(rank), []).append(rank.number)
    found.pop("", None)
    shown = list(found.items())[:SHOWN]
    return "".join(
        f"; {name_ranks(who)}: {text}" if len(ranks) > 1 else f"; {text}" for text, who in shown
    )


def _not_reached(view: View, operation: Operation, rank: RankState) -> str:
    wait, at = operation.wait, phrases.operation(view, Point.of(operation))
    if wait.is_transfer:
        wanted, group = (
            "recv" if wait.call.kind == "send" else "send",
            phrases.label(view, wait.group),
        )
        return (
            f"never reached the {wanted} that {name_ranks(operation.waiting)} waits for in {group}"
        )
    if rank.number in operation.waiting:
        return f"queued {at} but never started it"
    return (
        f"never {'finished' if rank.progress_in(wait.group).issued >= wait.seq else 'reached'} {at}"
    )


def _shortfall(view: View, cause: Cause[Missing]) -> str:
    """What they failed to do, said of the operation for which it is true of most of them."""
    culprits, operation = set(cause.culprits), cause.details.operation
    covered = sorted(culprits.intersection(operation.absent))
    if cause.reason == "did_not_finish":
        unfinished = {op: None for n in cause.culprits for op in view.graph.unfinished.get(n, [])}
        theirs = max(unfinished, key=lambda op: len(culprits.intersection(op.waiting)))
        covered, at = (
            sorted(culprits.intersection(theirs.waiting)),
            phrases.operation(view, Point.of(theirs)),
        )
        told = f"did not finish {at}, which {name_ranks(theirs.finished)} finished"
    else:
        told = _not_reached(view, operation, view.ranks[(covered or cause.culprits)[0]])
    return (
        f"hold up the job: {name_ranks(covered)} {told}"
        if 0 < len(covered) < len(culprits)
        else told
    )


def _work_of(rank: RankState) -> str:
    if not rank.working:
        return "it is busy in other groups"
    return "its GPU is computing" if rank.activity is Activity.COMPUTING else rank.facts.working


def _missing(view: View, cause: Cause[Missing]) -> Words:
    ranks, (_, busy, overdue) = view.states(cause.culprits), cause.details
    where = "" if cause.reason == "did_not_finish" else _where_all_are(ranks)
    summary = f"{name(view, cause.culprits)} {_shortfall(view, cause)}{where}."
    if cause.reason == "gpu_stuck":
        summary += " Its GPU does not get past a kernel that was queued earlier."
    if cause.reason == "still_working" and busy:
        summary += f" Rank {busy.number} is working: {_work_of(busy)}."
    urgency = "nothing is wrong if this work is meant to take long"
    if overdue:
        urgency = "the group's timeout is near. Shorten this work or raise the timeout"
    return Words(
        summary, line=place([*_loader_stacks(ranks[0]), ranks[0].stack][0]), urgency=urgency
    )


def _unseen(view: View, cause: Cause[None]) -> Words:
    nodes = ", ".join(node.host or node.address for node in view.nodes_of(cause.unknown)[:SHOWN])
    silent = name_ranks(rank.number for rank in view.states(cause.unknown))
    why = {
        "node_unreachable": f"{nodes} does not answer",
        "no_dump": "there is no usable dump",
        "peer_silent": f"{silent} is silent or has Flight Recorder off",
    }.get(cause.reason, "this daemon does not see them")
    return Words(
        f"{_wait(cause.waiting)} in {_at(view, cause)}, possibly for {name_ranks(cause.unknown)}: "
        f"{why}. Nobody is blamed."
    )


# stuck_collective


def _stuck(view: View, cause: Cause[Operation]) -> Words:
    first, at, suspects = cause.details, _at(view, cause), name(view, cause.suspects)
    side = "its side of " * first.wait.is_transfer
    arrived = f"Every rank has reached {at}, and it does not finish."
    odd = "".join(rank.gpu for rank in view.states(cause.suspects[:1]))
    return Words(
        {
            "all_arrived": arrived,
            "one_gpu_differs": f"{arrived} The GPUs spin, but that of {suspects} is {odd}.",
            "finished_by_some": f"{name_ranks(first.finished)} finished {side}{at}, but "
            f"{name_ranks(first.waiting)} did not.",
            "unrecorded_call": f"{_wait(first.waiting)} in {at} for {suspects}, itself inside a "
            "torch.distributed call that leaves no record.",
            "gpus_stuck": f"{at} does not finish. On {suspects}, the GPU does not get past earlier "
            "work, which may itself wait for another GPU.",
            "slow_transfer": f"{at} is slow, not hung: its GPUs still move data.",
            "slow_operation": f"{at} is slow, not hung: a rank is still working.",
            "slow_setup": f"Every rank has reached {at}, and the communicator is still being made.",
        }[cause.reason]
    )


def _unrecorded(view: View, cause: Cause[None]) -> Words:
    idle, line = view.states(cause.suspects), within(view.ranks[cause.waiting[0]].stack)
    return Words(
        f"{_wait(cause.waiting)}{line}, and no record shows for whom. "
        f"{sentence(name(view, cause.suspects))} {verb(idle, 'is', 'are')} idle"
        f"{_where_all_are(idle)}."
    )


# straggler


def _usual_place(rank: RankState) -> str:
    places = Counter(place(s) for s in rank.facts.samples if s and not stacks.in_c10d(s))
    line, times = places.most_common(1)[0] if places else ("", 0)
    return line if times >= 2 and 2 * times >= places.total() else ""


def _late(view: View, cause: Cause[Straggling]) -> Words:
    number, late, cost, throttled = cause.details
    rank, group = view.ranks[number], late.group
    summary = (
        f"{name(view, cause.culprits)} {verb(cause.culprits, 'is', 'are')} persistently "
        f"{late.seconds * 1000:.0f} ms late for {group.signatures[late.at]} in "
        f"{phrases.label(view, group.key)}, which cost {cost:.1f} rank-seconds "
        f"in {group.seconds:.1f} s."
    )
    if line := _usual_place(rank):
        summary += f" Rank {number} is most often in {line}."
    if throttled:
        summary += f" Rank {number}'s GPU is throttled: {', '.join(throttled)}."
    words = Words(summary, host=rank.facts.host or "its node")
    words.figures = {
        "late_seconds": late.seconds,
        "rank_seconds": cost,
        "window_seconds": group.seconds,
        "late_since": late.since_ns / 1e9,
        "late_until": late.until_ns / 1e9,
    }
    return words


_KERNEL_LOGS = "look in that node's kernel and scheduler logs for who ended it."
_SAME_SIZES = "make the sender and the receiver use the same size and type."
_SAME_ORDER = "make every rank issue these operations in the same order."
_FIX_LINE = "fix {line}, or whatever it waits for."
_NETWORK = "check the network and the devices between these ranks."
_BANDWIDTH = "if it is not meant to be this large, check the links' bandwidth."
BAD_KERNEL = "a kernel misbehaved. Run with CUDA_LAUNCH_BLOCKING=1 to find its line."

SENTENCES: dict[str, tuple[Callable[[View, Cause[Any]], Words], str]] = {
    "hardware_fault": (_gpu_fault, "drain {host}, and restart the job without it.{then}"),
    "application_xid": (_gpu_fault, BAD_KERNEL),
    "raised": (_raised, "{step}."),
    "all_raised_alike": (_raised, "{step}."),
    "store_timeout": (_raised, "{step}."),
    "side_error": (_raised, "{step}."),
    "calls_differ": (
        _calls_differ,
        "fix {line}, or the branch that only this rank takes before it.",
    ),
    "calls_tied": (_calls_tied, "make every rank issue the same operation, size and type here."),
    "transfer_sizes_differ": (_transfer_sizes, _SAME_SIZES),
    "size_error": (_size_error, _SAME_SIZES),
    "uncaught_native": (_died, "start from the native backtrace of the throw."),
    "out_of_memory": (_died, "use less memory, or raise the job's limit."),
    "bus_error": (_died, "check for a full /dev/shm or a truncated mapped file, then the memory."),
    "exit_code": (_died, "see the end of that rank's log for why it exited."),
    "killed": (_died, _KERNEL_LOGS),
    "crashed": (_died, "fix the native code that {line} calls."),
    "stopped_by_launcher": (
        _died,
        "its launcher sent that signal: see the launcher's log for why.",
    ),
    "left_early": (
        _left_early,
        "find why it left early: uneven data, or an exit that only some ranks take.",
    ),
    "ended_early": (_left_early, _KERNEL_LOGS),
    "lost_contact": (_lost_contact, "{step}."),
    "order_differs": (_cycle, _SAME_ORDER),
    "orders_tied": (_cycle, _SAME_ORDER),
    "skipped_new_group": (
        _cycle,
        "every rank must call new_group, for every group, in the same order.",
    ),
    "stuck_in_code": (_missing, _FIX_LINE),
    "holds_gil": (_missing, _FIX_LINE),
    "process_stopped": (
        _missing,
        "find what stopped the process (a debugger, SIGSTOP); SIGCONT resumes it.",
    ),
    "gpu_stuck": (
        _missing,
        "look for an Xid on that GPU. CUDA_LAUNCH_BLOCKING=1 shows the kernel's line.",
    ),
    "did_not_finish": (
        _missing,
        "its stream or watchdog has stopped. Look for a CUDA error or an Xid there.",
    ),
    "still_working": (_missing, "{urgency}."),
    "not_awaited_yet": (
        _missing,
        "the others have issued the operation, but are not blocked on it yet.",
    ),
    "absent": (_missing, "look at that rank's log and at its node."),
    "node_unreachable": (_unseen, "check whether that node is up. Its daemon alone may be down."),
    "no_dump": (_unseen, "a rank that wrote no dump may have died first."),
    "peer_silent": (_unseen, "run `fr-agent doctor` on that node."),
    "on_other_nodes": (_unseen, "ask every node with `fr-agent status --agents`."),
    "all_arrived": (_stuck, _NETWORK),
    "finished_by_some": (_stuck, _NETWORK),
    "one_gpu_differs": (_stuck, "start with the GPU that differs."),
    "gpus_stuck": (
        _stuck,
        "look for an Xid on those GPUs, and for a rank that skipped a CUDA graph.",
    ),
    "unrecorded_call": (
        _stuck,
        "see its stack: it may wait for a peer that never joins that call.",
    ),
    "unrecorded_wait": (_unrecorded, "start with the ranks that are idle."),
    "order_unknown": (_cycle, "check the order of their sends and receives, and then the network."),
    "slow_transfer": (_stuck, _BANDWIDTH),
    "slow_operation": (_stuck, _BANDWIDTH),
    "slow_setup": (
        _stuck,
        "a large job takes minutes. If it never ends, run with NCCL_DEBUG=INFO.",
    ),
    "late": (_late, "compare its data and its node's load with its peers'."),
    "gpu_throttled": (_late, "check the cooling and power of {host}, or drain it."),
}

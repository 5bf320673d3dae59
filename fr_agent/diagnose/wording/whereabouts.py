"""Says where ranks stand, and what they are blocked in."""

from fr_agent.diagnose.state import blocked, stacks
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.wording import phrases
from fr_agent.diagnose.wording.phrases import SHOWN, headline, place, verb, within
from fr_agent.model import Frame, SystemCall
from fr_agent.text import name_ranks
from fr_agent.wire.stack_text import HOLDS_GIL

_ACTIONS = {
    "read": "reading",
    "write": "writing",
    "sync": "flushing",
    "open": "opening",
    "stat": "looking up",
    "list": "listing",
    "change": "changing",
    "connect": "connecting to",
}


def _loader_stacks(rank: RankState) -> list[tuple[Frame, ...]]:
    workers = stacks.busy_workers(rank.facts) if stacks.in_loader(rank.stack) else []
    return [worker.frames for worker in workers]


def _gil_holder(rank: RankState) -> tuple[Frame, ...]:
    return next((t.frames for t in rank.facts.threads if t.name == HOLDS_GIL), ())


def line_to_fix(rank: RankState) -> str:
    return place(_gil_holder(rank) or [*_loader_stacks(rank), rank.stack][0])


def _target(call: SystemCall) -> str:
    path = call.file.path if call.file else ""
    if call.peer or path.startswith("socket:"):
        return f"a connection to {call.peer}" if call.peer else "a socket"
    return "a pipe" if path.startswith("pipe:") else path or "a file"


def _system_call(call: SystemCall) -> str:
    if call.name == blocked.LOCK:
        holder = f", which pid {call.holder_pid} holds" if call.holder_pid else ""
        return f"waiting for the lock on {_target(call)}{holder}"
    if call.file is None and not call.peer:
        return "blocked in the kernel, as when a mapped file cannot be read"
    return f"blocked {_ACTIONS.get(call.name, 'on')} {_target(call)}"


def what_to_check(rank: RankState) -> str:
    """For a rank that is blocked outside Python."""
    thread, host = rank.blocked_thread, rank.facts.host or "this node"
    call = thread.blocked_in if thread else None
    if thread is None or call is None or (call.file is None and not call.peer):
        return f"check the storage of {host}"
    if call.name == blocked.LOCK:
        return f"find why the holder of the lock on {_target(call)} keeps it"
    if call.file and call.file.mount:
        return f"check {_target(call)} and its mount {phrases.mount(call.file)} on {host}"
    return f"check the other end of {_target(call)}, which {place(thread.frames)} waits for"


def _blocked(rank: RankState) -> str:
    thread = rank.blocked_thread
    if thread is None or thread.blocked_in is None:
        return ""
    own = thread.main or thread.frames in _loader_stacks(rank)
    whose = "" if own else f"while {thread.name}{within(thread.frames)} is "
    return f", {whose}{_system_call(thread.blocked_in)}"


def _after_the_script(rank: RankState) -> str:
    others = (t for t in rank.facts.threads if not t.main and stacks.runs_user_code(t.frames))
    thread = next(others, None)
    which = f", such as {thread.name}{within(thread.frames)}" if thread else ""
    return f"at the end of the script, waiting for other threads{which}"


def _state(rank: RankState) -> str:
    """What follows `is` or `are`."""
    line = place(rank.stack)
    if rank.facts.status == "stopped":
        return "stopped" + (f", last seen in {line}" if line else "")
    if rank.facts.status == "gil" and (holder := _gil_holder(rank)):
        return f"held up by a side thread that holds the GIL{within(holder)}"
    if rank.facts.status == "gil":
        return "stuck in a call that holds the GIL" + within(rank.stack)
    if rank.facts.leaving and not rank.ended:
        return "in the last steps of Python's shutdown"
    if stacks.has_finished(rank.stack):
        return _after_the_script(rank)
    text = line and f"in {line}"
    if places := list(dict.fromkeys(map(place, _loader_stacks(rank)))):
        text += f", waiting for a loader worker in {' and '.join(places[:SHOWN])}"
    handled = next((error for error in rank.facts.errors if error.source == "handled"), None)
    return text and text + _blocked(rank) + (f", handling {headline(handled)}" if handled else "")


def where(ranks: list[RankState]) -> str:
    """`; it is in load (train.py:3)`, for each place that some of these ranks are at."""
    found: dict[tuple[str, bool], list[int]] = {}
    for rank in ranks:
        if state := _state(rank):
            found.setdefault((state, rank.ended), []).append(rank.number)
    told = []
    for (state, ended), who in list(found.items())[:SHOWN]:
        subject = verb(who, "it", "they") if len(who) == len(ranks) else name_ranks(who)
        be = verb(who, "was", "were") if ended else verb(who, "is", "are")
        told.append(f"; {subject} {be} {state}")
    return "".join(told) + "; the rest are elsewhere" * (len(found) > SHOWN)

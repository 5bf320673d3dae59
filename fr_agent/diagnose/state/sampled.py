"""What a rank without the hook is doing, as far as samples of its stack and CPU can tell."""

from enum import Enum, auto

from fr_agent.diagnose.state import blocked, stacks
from fr_agent.diagnose.state.activity import stream_state
from fr_agent.model import Rank, Sampling

# These poll the store, so waking up is no progress there.
_SETUP = ("init_process_group", "new_group", "split_group", "destroy_process_group")


class Doing(Enum):
    FROZEN = auto()  # stopped, or a thread holds the GIL
    WAITING = auto()  # for other ranks or for its GPU
    SPINNING = auto()  # it uses the CPU on one line, where a wait for its GPU may hide
    UNCLEAR = auto()  # idle on a line that may be a wait for other ranks
    IDLE = auto()
    WORKING = auto()
    UNKNOWN = auto()


def _in_a_wait(rank: Rank, sampling: Sampling) -> Doing:
    """On the CPU, a blocked thread sleeps until its operation ends."""
    if sampling.on_gpu:
        return Doing.WORKING if stream_state(rank) == "computing" else Doing.WAITING
    stack = stacks.main_frames(rank)
    if any(frame.function in _SETUP for frame in stack):
        return Doing.WAITING
    computes = rank.exerting and not stacks.in_c10d(stack)  # as in a backward pass
    return Doing.WORKING if sampling.wakes or computes else Doing.WAITING


def _blocked_on(rank: Rank) -> str:
    thread = blocked.in_system_call(rank)
    file = thread.blocked_in.file if thread and thread.blocked_in else None
    return file.path if file else ""


def _outside_waits(rank: Rank, sampling: Sampling) -> Doing:
    stack = stacks.main_frames(rank)
    on_its_own = stacks.waits_for_its_own(stack) or stacks.in_loader(stack)
    if rank.exerting:
        may_spin = sampling.on_gpu and not on_its_own and not stacks.waits_for_another(stack)
        return Doing.SPINNING if may_spin and stream_state(rank) != "computing" else Doing.WORKING
    if on_its_own:
        theirs = (thread.frames for thread in rank.threads if thread.frames and not thread.main)
        waiting = any(stacks.in_c10d(each) or stacks.awaits_work(each[0]) for each in theirs)
        return Doing.UNCLEAR if waiting and not stacks.in_loader(stack) else Doing.IDLE
    may_wait = stacks.may_communicate(stack) and not stacks.is_unrelated(stack[0])
    # PyTorch's store is called from the user's own line, and blocks on a socket or polls a file.
    on_a_socket = _blocked_on(rank).startswith("socket:") and not stacks.waits_for_another(stack)
    may_wait |= on_a_socket or "store." in stack[0].source
    return Doing.UNCLEAR if may_wait or stacks.has_finished(stack) else Doing.IDLE


def doing(rank: Rank) -> Doing:
    stack, sampling = stacks.main_frames(rank), rank.sampling
    if rank.status == "stopped" or (rank.status == "gil" and not rank.working):
        return Doing.FROZEN
    if not stack or sampling is None:
        return Doing.UNKNOWN
    if sampling.advances or rank.status == "gil":
        return Doing.WORKING
    path = _blocked_on(rank)
    if not rank.exerting and path.startswith("/") and not path.startswith("/dev/nvidia"):
        return Doing.IDLE
    syncs = sampling.on_gpu and stacks.in_device_sync(stack)
    if syncs or stacks.in_c10d(stack) or stacks.awaits_work(stack[0]):
        return _in_a_wait(rank, sampling)
    return _outside_waits(rank, sampling)

"""What a rank is blocked in outside Python: a file lock, storage, the network or a pipe."""

from collections.abc import Iterator
from os.path import basename

from fr_agent.diagnose.state import stacks
from fr_agent.model import File, Rank, SystemCall, Thread

LOCK = "lock"
_SHARED = ("nfs", "lustre", "gpfs", "ceph", "beegfs", "cifs", "smb", "wekafs", "fuse", "virtiofs")


def _on_its_path(rank: Rank) -> Iterator[Thread]:
    """The main thread and, if that only waits for another, those that it may be waiting for."""
    stack = stacks.main_frames(rank)
    if stacks.in_loader(stack):
        yield from stacks.busy_workers(rank)
    if not stacks.waits_for_its_own(stack):
        yield from (thread for thread in rank.threads if thread.main)
    elif not stacks.in_loader(stack):
        others = (t for t in rank.threads if not t.main and stacks.runs_user_code(t.frames))
        yield from (*others, *rank.workers)


def in_system_call(rank: Rank) -> Thread | None:
    """The thread or worker whose wait for I/O or a file lock may be what holds the rank up."""
    threads = (thread for thread in _on_its_path(rank) if thread.blocked_in)
    outside = (t for t in threads if not stacks.waits_for_its_own(t.frames))
    return next((thread for thread in outside if not stacks.in_c10d(thread.frames)), None)


def waits_in_its_own_code(rank: Rank) -> bool:
    """Not for a child process or inside a third party's library, either of which may do I/O."""
    stack = stacks.main_frames(rank)
    ends = [w.frames for w in stacks.busy_workers(rank)] if stacks.in_loader(stack) else [stack]
    return bool(ends) and not any(map(stacks.waits_for_another, ends))


def wanted_lock(call: SystemCall | None) -> File | None:
    return call.file if call and call.name == LOCK else None


def is_shared(file: File) -> bool:
    """Whether other nodes may see the same file."""
    return file.filesystem.startswith(_SHARED)


def is_same_file(one: File, other: File) -> bool:
    """Nodes may mount it at different places."""
    if one.inode and other.inode:
        return one.inode == other.inode and basename(one.path) == basename(other.path)
    return one.path == other.path

"""Reading Python stacks: which frame is the user's, and what the thread is blocked in."""

import os
import re
from collections.abc import Sequence
from enum import IntEnum

from fr_agent.model import Frame, Rank, Record, Stack

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|^<frozen|^$")
_PLUMBING = re.compile(
    r"/(site|dist)-packages/(torch|jax|jaxlib|numpy)/|/lib/python\d[^/]*/(?!site-packages/)|^<frozen|^$"
)
_LOADER = "/torch/utils/data/"
_NOT_COMMUNICATION = re.compile(
    rf"{_LOADER}|/torch/serialization|/lib/python\d[^/]*/(?!site-packages/|concurrent/)"
)
_THREADS = re.compile(r"/lib/python\d[^/]*/(threading|concurrent/)")
_BLOCKING = re.compile(r"/torch/(distributed|autograd|futures|nn/parallel)/")
_WAITS = re.compile(r"\.wait\(\)")
_MAY_WAIT = re.compile(r"wait|barrier|sync|result|backward|dist\.|send|recv|reduce|gather|cast")


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or failing that, of their framework."""
    for theirs in (_LIBRARY, _PLUMBING):
        if frame := next((f for f in frames if not theirs.search(f.file)), None):
            return frame
    return frames[0] if frames else None


def brief(frame: Frame) -> str:
    return f"{frame.function} ({os.path.basename(frame.file)}:{frame.line})"


def place(frames: Sequence[Frame]) -> str:
    frame = user_frame(frames)
    return brief(frame) if frame else ""


def lines(frames: Sequence[Frame]) -> list[str]:
    return [f"{f.function} ({f.file}:{f.line})" if f.file else f.function for f in frames]


def main_frames(rank: Rank) -> tuple[Frame, ...]:
    return next((thread.frames for thread in rank.threads if thread.main), ())


def waits_for_loader(rank: Rank) -> bool:
    return bool(rank.workers) and in_loader(rank)


def busy_workers(rank: Rank) -> list[tuple[str, tuple[Frame, ...]]]:
    """Its children, without the loader workers that only wait for their next index."""
    return [
        (worker.name, worker.frames)
        for worker in rank.workers
        if not any(
            inner.function == "get" and outer.function == "_worker_loop"
            for inner, outer in zip(worker.frames, worker.frames[1:], strict=False)
        )
    ]


def in_c10d(frames: Sequence[Frame]) -> bool:
    return bool(frames) and frames[0].file.endswith(
        ("/distributed/distributed_c10d.py", "/distributed/rendezvous.py")
    )


def is_parked(frames: Sequence[Frame]) -> bool:
    """In a collective, or waiting on a lock, queue or pipe."""
    return in_c10d(frames) or (
        frames[0].function in ("wait", "select", "_worker")
        and bool(_LIBRARY.search(frames[0].file))
    )


def in_unrecorded_wait(rank: Rank) -> bool:
    """Inside torch.distributed with nothing pending, as when NCCL sets up a communicator."""
    frames = main_frames(rank)
    return in_c10d(frames) and frames[0].function != "destroy_process_group"


class Stance(IntEnum):
    """How surely its stacks show a rank to be blocked on its pending operations."""

    ELSEWHERE = 0
    MAYBE = 1
    BLOCKED = 2


def in_loader(rank: Rank) -> bool:
    return any(_LOADER in frame.file for frame in main_frames(rank))


def stance(rank: Rank, streamed: bool) -> Stance:
    frames = main_frames(rank)
    if streamed:  # a stream's caller may block on any line that reads a tensor
        return Stance.ELSEWHERE if in_loader(rank) else Stance.BLOCKED
    trainers = rank.threads if not rank.main_thread else ()
    if not frames or in_c10d(frames) or any(in_c10d(thread.frames) for thread in trainers):
        return Stance.BLOCKED
    top = frames[0]
    if any(f.function in ("join", "result") and _THREADS.search(f.file) for f in frames[:3]):
        return Stance.MAYBE
    if _NOT_COMMUNICATION.search(top.file):
        return Stance.ELSEWHERE
    if _WAITS.search(top.source) or _BLOCKING.search(top.file):
        return Stance.MAYBE if rank.working else Stance.BLOCKED
    unclear = not top.source or _PLUMBING.search(top.file) or _MAY_WAIT.search(top.source)
    return Stance.MAYBE if unclear and not rank.working else Stance.ELSEWHERE


def may_communicate(frames: Sequence[Frame]) -> bool:
    if not frames or not frames[0].source:
        return True
    return bool(_BLOCKING.search(frames[0].file) or _MAY_WAIT.search(frames[0].source))


def blocking_call(rank: Rank, waits: Sequence[Record]) -> Record | None:
    """The operation inside whose call the main thread stands. It has only posted its others."""
    frames = main_frames(rank)
    if rank.status != "running" or not in_c10d(frames) or any(r.streamed for r in waits):
        return None
    own = [r for r in waits if not rank.main_thread or r.thread in ("", rank.main_thread)]
    kind = frames[0].function if frames[0].function in ("send", "recv") else "collective"
    return own[-1] if own and own[-1].call.kind == kind else None


def stacks(ranks: Sequence[Rank], limit: int = 8) -> list[Stack]:
    """Their stacks, with equal ones shown once."""
    found: dict[tuple[str, tuple[str, ...]], list[int]] = {}
    for rank in ranks[:1024]:
        shown = [("main thread" if t.main else t.name, t.frames) for t in rank.threads if t.main]
        shown += busy_workers(rank)
        for thread in rank.threads:
            mine = user_frame(thread.frames)
            if not thread.main and mine and not _LIBRARY.search(mine.file):
                shown.append((thread.name, thread.frames))
        if rank.exit and not rank.exit.stacks_written:
            shown = [(f"{title}, last seen", frames) for title, frames in shown]
        for title, frames in shown:
            first = user_frame(frames)
            ordered = [first, *frames] if first and first is not frames[0] else frames
            if ordered:
                found.setdefault((title, tuple(lines(ordered))), []).append(rank.rank)
    return [Stack(who, title, list(text)) for (title, text), who in found.items()][:limit]

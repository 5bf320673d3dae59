"""Reading Python stacks: which frame is the user's, and what the thread is blocked in."""

import os
import re
from collections.abc import Sequence

from fr_agent.model import Frame, Rank, Stack

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|^<frozen|^$")
_PLUMBING = re.compile(
    r"/(site|dist)-packages/(torch|jax|jaxlib|numpy)/|/lib/python\d[^/]*/(?!site-packages/)|^<frozen|^$"
)
_LOADER = "/torch/utils/data/"
_NOT_COMMUNICATION = re.compile(
    rf"{_LOADER}|/torch/serialization|/lib/python\d[^/]*/(?!site-packages/|concurrent/)"
)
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
    return bool(rank.workers) and any(_LOADER in frame.file for frame in main_frames(rank))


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


def in_unrecorded_wait(rank: Rank) -> bool:
    """Inside torch.distributed with nothing pending, as when NCCL sets up a communicator."""
    frames = main_frames(rank)
    return in_c10d(frames) and frames[0].function != "destroy_process_group"


def is_elsewhere(rank: Rank, streamed: bool) -> bool:
    """Whether its stacks show that it is not blocked on its pending operations.

    A stream's caller may block on any line that reads a tensor, so there only the loader counts.
    """
    frames = main_frames(rank)
    if streamed:
        return any(_LOADER in frame.file for frame in frames)
    if not frames or any(in_c10d(thread.frames) for thread in rank.threads):
        return False
    top = frames[0]
    if _NOT_COMMUNICATION.search(top.file):
        return True
    return bool(top.source) and not _PLUMBING.search(top.file) and not _MAY_WAIT.search(top.source)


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
        for title, frames in shown:
            first = user_frame(frames)
            ordered = [first, *frames] if first and first is not frames[0] else frames
            if ordered:
                found.setdefault((title, tuple(lines(ordered))), []).append(rank.rank)
    return [Stack(who, title, list(text)) for (title, text), who in found.items()][:limit]

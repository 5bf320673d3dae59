"""Reading Python stacks: which frame is the user's, and what the thread is blocked in."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile

from fr_agent.model import Frame, Rank, Thread

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python\d|^<frozen|^$")
_PLUMBING = re.compile(
    r"/(site|dist)-packages/(torch|jax|jaxlib|numpy)/|/lib/python\d[^/]*/(?!site-packages/)|^<frozen|^$"
)
_LOADER = "/torch/utils/data/"
_NOT_COMMUNICATION = re.compile(
    rf"{_LOADER}|/torch/serialization|/lib/python\d[^/]*/(?!site-packages/|concurrent/)"
)
_THREADS = re.compile(r"/lib/python\d[^/]*/(threading|concurrent/)")
_OWN_WAITS = re.compile(r"/lib/python\d[^/]*/(threading|concurrent/|multiprocessing/)")
_OTHERS = re.compile(
    r"/(site|dist)-packages/(?!torch/|filelock/)|"
    r"/lib/python\d[^/]*/(subprocess|socket|ssl|http/|urllib/|asyncio/|multiprocessing/popen)"
)
_BLOCKING = re.compile(r"/torch/(distributed|autograd|futures|nn/parallel)/")
_MAY_WAIT = re.compile(r"wait|barrier|sync|result|backward|dist\.|send|recv|reduce|gather|cast")
_DEVICE_SYNC = re.compile(r"\.(item|tolist|cpu|numpy|synchronize)\(")


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, or failing that, of their framework."""
    for theirs in (_LIBRARY, _PLUMBING):
        if frame := next((f for f in frames if not theirs.search(f.file)), None):
            return frame
    return frames[0] if frames else None


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    """The same, and its callers of that sort."""
    for theirs in (_LIBRARY, _PLUMBING):
        if found := [frame for frame in frames if not theirs.search(frame.file)]:
            return found
    return list(frames)


def runs_user_code(frames: Sequence[Frame]) -> bool:
    return any(not _LIBRARY.search(frame.file) for frame in frames)


def main_frames(rank: Rank) -> tuple[Frame, ...]:
    return next((thread.frames for thread in rank.threads if thread.main), ())


def busy_workers(rank: Rank) -> list[Thread]:
    """Its children, without the loader workers that only wait for their next index."""
    return [
        worker
        for worker in rank.workers
        if ("get", "_worker_loop") not in pairwise(frame.function for frame in worker.frames)
    ]


def in_c10d(frames: Sequence[Frame]) -> bool:
    return bool(frames) and frames[0].file.endswith(
        ("/distributed/distributed_c10d.py", "/distributed/rendezvous.py")
    )


def in_destroy(frames: Sequence[Frame]) -> bool:
    """A group's destructor waits after the function has returned, on its caller's line."""
    return bool(frames) and "destroy_process_group" in frames[0].function + frames[0].source


def in_loader(frames: Sequence[Frame]) -> bool:
    return any(_LOADER in frame.file for frame in frames)


def in_device_sync(frames: Sequence[Frame]) -> bool:
    """On a line that waits for the GPU."""
    return bool(frames) and (
        frames[0].function == "synchronize" or bool(_DEVICE_SYNC.search(frames[0].source))
    )


def joins_a_thread(frames: Sequence[Frame]) -> bool:
    return any(f.function in ("join", "result") and _THREADS.search(f.file) for f in frames[:3])


def waits_for_its_own(frames: Sequence[Frame]) -> bool:
    """On a lock, queue or pipe between the rank's own threads and children."""
    inner = (frame for frame in frames if not frame.file.endswith("/selectors.py"))
    return bool(_OWN_WAITS.search(next(inner, Frame("", "", 0)).file))


def waits_for_another(frames: Sequence[Frame]) -> bool:
    """Below the user's line, a program, a network client or a third party's library runs."""
    below = takewhile(lambda frame: _LIBRARY.search(frame.file), frames)
    return any(_OTHERS.search(frame.file) for frame in below)


def has_finished(frames: Sequence[Frame]) -> bool:
    """The script has ended, and Python waits for its other threads."""
    return bool(frames) and frames[-1].function == "_shutdown" and not runs_user_code(frames)


def is_parked(frames: Sequence[Frame]) -> bool:
    """In a collective, or waiting on a lock, queue or pipe."""
    waits = frames[0].function in ("wait", "select", "_worker")
    return in_c10d(frames) or (waits and bool(_LIBRARY.search(frames[0].file)))


def is_unrelated(top: Frame) -> bool:
    """In a library that does no communication for the job, such as a loader or a queue."""
    return bool(_NOT_COMMUNICATION.search(top.file))


def awaits_work(top: Frame) -> bool:
    return ".wait()" in top.source or bool(_BLOCKING.search(top.file))


def may_wait(top: Frame) -> bool:
    """Whether a line could be waiting for an operation, as far as it can be read."""
    return not top.source or bool(_PLUMBING.search(top.file) or _MAY_WAIT.search(top.source))


def may_communicate(frames: Sequence[Frame]) -> bool:
    if not frames or not frames[0].source:
        return True
    return bool(_BLOCKING.search(frames[0].file) or _MAY_WAIT.search(frames[0].source))

"""Reads the stacks that faulthandler and the native library write as text."""

import re
from dataclasses import dataclass, field

from fr_agent.model import Frame, Thread

MAIN = "main thread"
CRASHED = "the thread that crashed"
HOLDS_GIL = "the thread that holds the GIL"
OTHER = "another thread"
LEFT_OUT = "threads that were left out"

_MAX_FRAMES = 128
_MAX_THREADS = 128
_MAX_TEXT = 1 << 19
_WORKER_TEXT = 65536  # the hook sends no more of a worker's file
_HOOK = "/fr_agent/hook/"
_HEADING = re.compile(r"(Current thread|Thread) (0x\w+)(?:.* \(([^()]*)\):$)?")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
# As hook/native/stacks.c heads a thread. faulthandler gives none a role.
_ROLES = {"main thread": MAIN, "holds the GIL": HOLDS_GIL, "another thread": OTHER}


def starts_a_hook_thread(outermost_file: str) -> bool:
    return _HOOK in outermost_file and outermost_file.endswith("/threads.py")


@dataclass
class _Listed:
    crashed: bool
    role: str | None
    frames: list[Frame] = field(default_factory=list)

    @property
    def is_the_hooks(self) -> bool:
        return bool(self.frames) and starts_a_hook_thread(self.frames[-1].file)

    @property
    def was_started(self) -> bool:
        """By another thread of this process. One that forked is the child's main thread."""
        started = bool(self.frames) and self.frames[-1].file.endswith("/threading.py")
        return started and not any(f.file.endswith("/popen_fork.py") for f in self.frames)

    def thread(self) -> Thread:
        main = self.role == MAIN
        frames = tuple(frame for frame in self.frames[:_MAX_FRAMES] if _HOOK not in frame.file)
        return Thread(CRASHED if self.crashed and not main else self.role or OTHER, frames, main)


def faulthandler_threads(text: str) -> tuple[Thread, ...]:
    """The threads of the last dump in `text`.

    First comes the one that crashed, else the one that holds the GIL, else the main one. If the
    dump has none of them, an entry without frames comes first, so that no bystander does.
    """
    found, cut = _last_dump(text)
    if not found:
        return ()
    # faulthandler lists the main thread last, if it gets that far.
    last = found[-1]
    if last.role is None and not (cut or last.was_started):
        last.role = MAIN
    elif last.role == MAIN and any(listed.role == MAIN for listed in found[:-1]):
        found.pop()  # the hook of 5cc71ca lists the main thread twice
    shown = [t for t in reversed(found) if t.frames and not t.is_the_hooks]
    shown.sort(key=lambda t: (not t.crashed, t.role != HOLDS_GIL, t.role != MAIN))
    threads = [listed.thread() for listed in shown]
    if threads and threads[0].name == OTHER:
        threads.insert(0, Thread(LEFT_OUT, ()))
    return tuple(threads[:_MAX_THREADS])


def worker_threads(pid: int, text: str) -> tuple[Thread, ...]:
    """A worker's main thread, after the thread that holds its GIL if that is another."""
    return tuple(
        Thread(f"worker (pid {pid})" if t.main else f"{t.name} in worker (pid {pid})", t.frames)
        for t in faulthandler_threads(text)
        if t.main or t.name == HOLDS_GIL
    )


def _last_dump(text: str) -> tuple[list[_Listed], bool]:
    """Its threads as they are listed, and whether it stops short of the last."""
    found: list[_Listed] = []
    seen: set[str] = set()
    cut = False
    for line in text[-_MAX_TEXT:].splitlines():
        if heading := _HEADING.match(line):
            if heading[2] in seen:
                found, seen, cut = [], set(), False
            seen.add(heading[2])
            found.append(_Listed(heading[1] != "Thread", _ROLES.get(heading[3])))
        elif found and (frame := _FRAME.fullmatch(line)):
            number = int(frame[2]) if frame[2].isdigit() else 0
            found[-1].frames.append(Frame(_unescape(frame[3]), _unescape(frame[1]), number))
        elif line == "...":
            cut = True
    return found, cut or len(text) == _WORKER_TEXT


def _unescape(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = int(found[0][2:], 16)
        return chr(code) if code < 0x110000 and not 0xD800 <= code < 0xE000 else found[0]

    return re.sub(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}", character, text[:1024])

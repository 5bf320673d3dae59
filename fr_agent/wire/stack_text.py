"""Names and orders the threads whose stacks faulthandler or the hook wrote as text."""

from fr_agent.hook.transport import stack_text
from fr_agent.hook.transport.stack_text import Listed
from fr_agent.model import Frame, Thread

MAIN = "main thread"
CRASHED = "the thread that crashed"
HOLDS_GIL = "the thread that holds the GIL"
OTHER = "another thread"
LEFT_OUT = "threads that were left out"

_MAX_FRAMES = 128
_MAX_THREADS = 128
_WORKER_TEXT = 65536  # the previous release's hook cuts a worker's text here
_HOOK = "/fr_agent/hook/"
_NAMES = {stack_text.MAIN: MAIN, stack_text.HOLDS_GIL: HOLDS_GIL}


def starts_a_hook_thread(outermost_file: str) -> bool:
    return _HOOK in outermost_file and outermost_file.endswith("/threads.py")


def _is_the_hooks(listed: Listed) -> bool:
    return bool(listed.places) and starts_a_hook_thread(listed.places[-1][1])


def _was_started(listed: Listed) -> bool:
    """By another thread of this process. One that forked is the child's main thread."""
    files = [file for _, file, _ in listed.places]
    started = bool(files) and files[-1].endswith("/threading.py")
    return started and not any(file.endswith("/popen_fork.py") for file in files)


def _thread(listed: Listed) -> Thread:
    name = _NAMES.get(listed.role or "", OTHER)
    frames = tuple(Frame(*place) for place in listed.places[:_MAX_FRAMES] if _HOOK not in place[1])
    return Thread(CRASHED if listed.crashed and name != MAIN else name, frames, name == MAIN)


def faulthandler_threads(text: str) -> tuple[Thread, ...]:
    """The threads of the last dump in `text`.

    First comes the one that crashed, else the one that holds the GIL, else the main one. If the
    dump has none of them, an entry without frames comes first, so that no bystander does.
    """
    found, cut = stack_text.last_dump(text)
    if not found:
        return ()
    # faulthandler lists the main thread last, if it gets that far.
    last, main = found[-1], stack_text.MAIN
    if last.role is None and not (cut or len(text) == _WORKER_TEXT or _was_started(last)):
        last.role = main
    elif last.role == main and any(listed.role == main for listed in found[:-1]):
        found.pop()  # the previous release's hook writes it twice
    shown = [t for t in reversed(found) if t.places and not _is_the_hooks(t)]
    shown.sort(key=lambda t: (not t.crashed, t.role != stack_text.HOLDS_GIL, t.role != main))
    threads = [_thread(listed) for listed in shown]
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

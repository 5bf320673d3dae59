"""Reads the stacks that faulthandler and the native library write as text."""

import re

from fr_agent.model import Frame, Thread

MAX_FRAMES = 128
MAX_THREADS = 128
_HOOK = "/fr_agent/hook/"
_FAULTHANDLER_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')


def faulthandler_threads(text: str) -> tuple[Thread, ...]:
    """The threads of the last dump in `text`, the one that crashed or the main one first."""
    found: list[tuple[bool, list[Frame]]] = []
    seen: set[str] = set()
    for line in text[-(1 << 18) :].splitlines():
        if heading := re.match(r"(Current thread|Thread) (0x\w+)", line):
            if heading[2] in seen:
                found, seen = [], set()
            seen.add(heading[2])
            found.append((heading[1] != "Thread", []))
        elif found and (frame := _FAULTHANDLER_FRAME.fullmatch(line)):
            number = int(frame[2]) if frame[2].isdigit() else 0
            found[-1][1].append(Frame(_unescape(frame[3]), _unescape(frame[1]), number))
    # Python lists the main thread last. The hook's own threads begin in its files.
    ours = [
        (now, stack)
        for now, stack in found
        if stack and not stack[-1].file.endswith("/hook/threads.py")
    ]
    result = [
        Thread(
            "main thread" if index == 0 else "the thread that crashed" if now else "another thread",
            tuple(frame for frame in stack[:MAX_FRAMES] if _HOOK not in frame.file),
            main=index == 0,
        )
        for index, (now, stack) in enumerate(reversed(ours[-MAX_THREADS:]))
    ]
    return tuple(sorted(result, key=lambda thread: thread.name != "the thread that crashed"))


def _unescape(text: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = int(found[0][2:], 16)
        return chr(code) if code < 0x110000 and not 0xD800 <= code < 0xE000 else found[0]

    return re.sub(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}", character, text[:1024])

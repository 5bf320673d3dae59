"""Stacks as text, as faulthandler and native/stacks.c write them. The daemon uses it too."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from fr_agent.hook.core.frames import Place

# As native/stacks.c heads a thread. faulthandler gives none a role.
MAIN, HOLDS_GIL, OTHER = "main thread", "holds the GIL", "another thread"

_MAX_TEXT = 1 << 19
_MAX_NAME = 1024
_HEADING = re.compile(r"(Current thread|Thread) (0x\w+)(?:.* \(([^()]*)\):$)?")
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f]")


class Listed:
    """One thread of a dump."""

    def __init__(self, crashed: bool, role: str | None) -> None:
        self.crashed = crashed
        self.role = role if role in (MAIN, HOLDS_GIL, OTHER) else None
        self.places: list[Place] = []  # innermost first


def last_dump(text: str) -> tuple[list[Listed], bool]:
    """Its threads as they are listed, and whether it says that it stops short of the last."""
    found: list[Listed] = []
    seen: set[str] = set()
    cut = False
    for line in text[-_MAX_TEXT:].splitlines():
        if heading := _HEADING.match(line):
            if heading[2] in seen:
                found, seen, cut = [], set(), False
            seen.add(heading[2])
            found.append(Listed(heading[1] != "Thread", heading[3]))
        elif found and (frame := _FRAME.fullmatch(line)):
            number = int(frame[2]) if frame[2].isdigit() else 0
            found[-1].places.append((_unescape(frame[3]), _unescape(frame[1]), number))
        elif line == "...":
            cut = True
    return found, cut


def write(stacks: dict[str, list[Place]]) -> str:
    """A dump of these stacks, which are given by their threads' roles."""
    lines = []
    for number, (role, places) in enumerate(stacks.items()):
        lines.append(f"Thread 0x{number:x} ({role}):\n")
        for function, file, line in places:
            lines.append(f'  File "{_escape(file)}", line {line} in {_escape(function)}\n')
    return "".join(lines)


def _escape(name: str) -> str:
    printable = _UNPRINTABLE.sub(lambda found: f"\\x{ord(found[0]):02x}", name)
    return printable.encode("ascii", "backslashreplace").decode()


def _unescape(name: str) -> str:
    def character(found: re.Match[str]) -> str:
        code = int(found[0][2:], 16)
        return chr(code) if code < 0x110000 and not 0xD800 <= code < 0xE000 else found[0]

    name = name[:_MAX_NAME]
    return _ESCAPE.sub(character, name) if "\\" in name else name

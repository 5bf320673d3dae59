"""Reads Python's tracebacks from text, a line at a time."""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.model import Error, Frame

HEADER = re.compile(
    r"(\+ Exception Group |Original |traceback : )?Traceback \(most recent call last\):$"
)
RAISED = re.compile(r"([A-Za-z_][\w.<>]{0,300})(?::(?: (.*))?)?")  # its type and its message
_FRAME = re.compile(r'File "(.*)", line (\d{1,9}), in (.*)')
_LINK = re.compile(r"The above exception was the direct cause|During handling of the above")


def frame_of(line: str) -> Frame | None:
    found = _FRAME.fullmatch(line.strip())
    return Frame(found[3], found[1], int(found[2])) if found else None


def link_of(line: str) -> str:
    """For a line between two exceptions of a chain: how the second is related to the first."""
    found = _LINK.match(line)
    return "" if not found else "caused by" if "direct" in found[0] else "while handling"


@dataclass(kw_only=True)
class Traceback:
    """An exception that is being read, and those before it in its chain. All in printed order."""

    grouped: bool = False  # its lines have the margin of an exception group
    causes: list[Error] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    type: str = ""
    message: list[str] = field(default_factory=list)
    link: str = ""  # how the exception that follows is related to it

    def without_margin(self, line: str) -> str:
        return line[2:] if self.grouped and line.startswith("| ") else line

    def begin_next(self) -> None:
        """Go on to the next exception of the chain."""
        if self.type:
            self.causes.append(replace(self.error(), causes=()))
        self.frames, self.type, self.message, self.link = [], "", [], ""

    def error(self) -> Error:
        message = "\n".join(self.message).strip()
        frames, causes = tuple(self.frames[::-1]), tuple(self.causes[::-1])
        return Error(self.type, message, where=self.link, frames=frames, causes=causes)


def read_traceback(text: str) -> Error | None:
    """The last exception in text that holds nothing else. Its message may quote a traceback."""
    read, in_members = Traceback(), False
    for printed in text.split("\n"):
        line = read.without_margin(printed.removeprefix("  ")) if read.grouped else printed
        if link := link_of(printed):
            read.link, read.grouped, in_members = link, False, False
            read.begin_next()
        elif read.type:
            in_members |= read.grouped and line.startswith("+-+-")
            if not in_members:
                read.message.append(line)
        elif header := HEADER.search(line):
            read.grouped = header[0].startswith("+")
        elif frame := frame_of(line):
            read.frames.append(frame)
        elif line.startswith("    ") and read.frames and not read.frames[-1].source:
            read.frames[-1] = replace(read.frames[-1], source=line.strip())
        elif raised := RAISED.fullmatch(line):
            read.type, read.message = raised[1], [raised[2] or ""]
    return read.error() if read.type else None

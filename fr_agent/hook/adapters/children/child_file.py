"""A child's file in the spool. Lines are only added to it.

Python ADDRESSES NAME   first, by the child: where its stacks lie in its memory
Signal N at NS          by native/workers.c at a fatal signal, followed by the stacks
Stopped                 by a parent that is no rank, as it tells the child to end
Reported                by whoever reports the child's death
"""

from __future__ import annotations

import re

from fr_agent.hook.adapters.children.stack_reader import Addresses
from fr_agent.hook.core.frames import Place
from fr_agent.hook.transport import descriptors, spool, stack_text

STOPPED, REPORTED = "Stopped", "Reported"
_MAX_NAME = 200
_HEADING = re.compile(r"Python (\S+)((?: \d{1,20}){5}) ?(.*)\n")
_SIGNAL = re.compile(r"(?m)^Signal (\d{1,3}) at (\d{1,20})$")


def heading(addresses: Addresses, name: str) -> bytes:
    words = ["Python", *map(str, addresses), *name[:_MAX_NAME].split()]
    return f"{' '.join(words)}\n".encode(errors="replace")


def add(token: str, pid: int, word: str) -> None:
    spool.append_bytes(spool.path(token, pid), f"\n{word}\n".encode())


class ChildFile:
    """What it says now. A file that is missing says nothing."""

    def __init__(self, token: str, pid: int) -> None:
        self._text = descriptors.read(spool.path(token, pid)).decode(errors="replace")
        self.addresses, self.name = None, ""
        if first := _HEADING.match(self._text):
            self.addresses, self.name = Addresses(first[1], *map(int, first[2].split())), first[3]
        self.signal, self.at_ns, self._stacks_at = 0, 0, len(self._text)
        for crash in _SIGNAL.finditer(self._text):
            self.signal, self.at_ns, self._stacks_at = int(crash[1]), int(crash[2]), crash.end()

    def says(self, word: str) -> bool:
        return f"\n{word}\n" in self._text

    def crashed_stack(self) -> list[Place]:
        threads, _ = stack_text.last_dump(self._text[self._stacks_at :])
        # A thread that runs no Python has no stack. It works for the main thread, as a rule.
        found = [t for t in threads if t.crashed] or [
            t for t in threads if t.role == stack_text.MAIN
        ]
        return found[0].places if found else []

"""Asks the job's filesystems on a thread that nothing depends on, since any of them may hang."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from fr_agent.hook.core import threads
from fr_agent.hook.core.guard import contained
from fr_agent.hook.transport import descriptors

T = TypeVar("T")
MAX_SOURCE_BYTES = 4 << 20
_MAX_SOURCES = 256
_LONGEST_WAIT_SECONDS = 0.5


class _Question:
    def __init__(self, function: Callable[[str], object], path: str) -> None:
        self.function, self.path = function, path
        self.answer: Any = None
        self.answered = threads.Event()


class _Asker:
    def __init__(self) -> None:
        self._questions: deque[_Question] = deque()
        self._asked = threads.Event()
        self.overdue: _Question | None = None
        threads.start(self._run)

    def ask(self, question: _Question) -> None:
        if self.overdue and not self.overdue.answered.is_set():
            return
        self._questions.append(question)
        self._asked.set()
        self.overdue = None if question.answered.wait(_LONGEST_WAIT_SECONDS) else question

    def _run(self) -> None:
        while self._asked.wait():
            self._asked.clear()
            while self._questions:
                question = self._questions.popleft()
                with contained:
                    question.answer = question.function(question.path)
                question.answered.set()


_asker: _Asker | None = None
_sources: dict[str, list[str]] = {}


def start() -> None:
    """In a rank. Any other process asks on the calling thread."""
    global _asker
    _asker = _Asker()


def forget() -> None:
    """In a forked child."""
    global _asker
    _asker = None


def ask(function: Callable[[str], T], path: str) -> T | None:
    """None if this filesystem is slow to answer, or an earlier question is still unanswered."""
    if _asker is None:
        return function(path)
    _asker.ask(question := _Question(function, path))
    answer: T | None = question.answer
    return answer


def _read_source(file: str) -> list[str]:
    """linecache would read it through a descriptor that nobody checks."""
    known = getattr(sys.modules.get("linecache"), "cache", {}).get(file, ())
    if len(known) == 4:  # such as a notebook's cell, which is in no file
        lines = list(known[2])
    else:
        text = descriptors.read_file(file, MAX_SOURCE_BYTES)
        lines = [line.decode(errors="replace") for line in text.splitlines()]
    if len(_sources) >= _MAX_SOURCES:
        _sources.clear()
    _sources[file] = lines
    return lines


def source(file: str) -> list[str]:
    """A file's lines, or none if they cannot be had now."""
    known = _sources.get(file)
    return known if known is not None else ask(_read_source, file) or []

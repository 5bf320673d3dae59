"""What a process prints as it dies outside Python: a C++ exception, or faulthandler's stacks."""

import re

from fr_agent.model import Error
from fr_agent.sources.logs.evidence import MAX_LOOSE, Evidence, Loose
from fr_agent.sources.logs.lines import Line, Writer
from fr_agent.wire.stack_text import faulthandler_threads

LEADING = ("terminate called", "Fatal Python error")
FATAL_SIGNAL = "fatal signal"  # as the type of a crash's Error

_EXPECTED = ""  # in place of how it crashed, when an earlier line has said why
_MAX_LINES = 2000  # of faulthandler's
_TERMINATE = re.compile(r"terminate called after throwing an instance of '(.{1,300})'")
_WHAT = re.compile(r" *what\(\): +(.*)")
_STACKS = re.compile(r'(Current t|T)hread 0x|  File "|\.\.\.$')


class Reader:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._thrown: dict[Writer, str] = {}
        self._stacks: dict[Writer, list[str]] = {}

    def read(self, line: Line) -> bool:
        evidence, writer, text = self._evidence, line.writer, line.text
        if thrown := _TERMINATE.search(text):
            self._thrown[writer] = thrown[1]
        elif what := _WHAT.match(text):
            kind = self._thrown.get(writer, "C++ exception")
            error = Error(kind, what[1][:2000], "native", where="one of its threads")
            # NCCL's watchdog has printed its own already, with its rank.
            if "watchdog" not in text.lower():
                loose = Loose(writer, error, True, 0, rank=line.rank, late=evidence.stopping)
                loose.fatal = True
                evidence.add_loose(loose)
        elif "Fatal Python error: " in text and len(self._stacks) < MAX_LOOSE:
            self._finish(writer)
            how = text.partition("Fatal Python error: ")[2][:200]
            expected = evidence.timed_out or (how == "Aborted" and writer in self._thrown)
            self._stacks[writer] = [_EXPECTED if expected else how]
        elif writer in self._stacks and line.rank is None and _STACKS.match(text):
            if ", in " in text:  # a traceback's
                self._finish(writer)
                return False
            self._stacks[writer] += [text[:2000]] * (len(self._stacks[writer]) < _MAX_LINES)
        else:
            return False
        return True

    def _finish(self, writer: Writer) -> None:
        lines = self._stacks.pop(writer, None)
        if lines and lines[0] != _EXPECTED:
            threads = faulthandler_threads("\n".join(lines[1:]))
            error = Error(FATAL_SIGNAL, lines[0], frames=threads[0].frames if threads else ())
            self._evidence.add_loose(Loose(writer, error, True, 0, threads, fatal=True))

    def end(self) -> None:
        for writer in list(self._stacks):
            self._finish(writer)

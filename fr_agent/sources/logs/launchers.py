"""The lines of torchrun and of Slurm."""

import re
import signal

from fr_agent import host_lists
from fr_agent.model import LogEvent
from fr_agent.sources.logs import tracebacks
from fr_agent.sources.logs.evidence import Ending, Evidence, Launcher
from fr_agent.sources.logs.lines import Line, Writer

ALONE = (
    "(exitcode",
    "closing signal",
    "death signal",
    "run: error",
    "error: ***",
    "rror: Detected",
)
LEADING = ("(local_rank: ", "  host      : ")

_MAX_HOSTS = 64
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d{1,9})\)")
_CLOSING = re.compile(r"Sending process (\d{1,9}) closing signal")
_STOPPED = re.compile(r"Received \S+ death signal")
_HOST = re.compile(r" +host +: (\S{1,253})")
_RANK = re.compile(r" +rank +: (\d{1,6}) \(local_rank: (\d{1,3})\)")
_EXIT = re.compile(r" +exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_CANCELLED = re.compile(
    r"error: \*\*\* ((?:STEP|JOB) \S+) ON \S+ CANCELLED AT (\S+) ?(.*?) ?\*\*\*"
)
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S+)")
_OOM = re.compile(r"error: (Detected \d+ oom[-_]kill event\S* in (?:StepId=|step )[\w.+]*\w)")
_TASKS = re.compile(r"srun: error: (\S+): (tasks? [\d,-]+): (.{1,200})")


def _hosts(host_list: str) -> tuple[str, ...]:
    return tuple(host_lists.hosts(host_list)[:_MAX_HOSTS]) or (host_list[:200],)


class Reader:
    def __init__(self, evidence: Evidence, python: tracebacks.Reader) -> None:
        self._evidence, self._python = evidence, python
        self._hosts: dict[Writer, str] = {}  # of the table's entry that is being read
        self._ranks: dict[Writer, tuple[int, int]] = {}

    def read(self, line: Line) -> bool:
        if line.text.startswith("  ") and self._table(line):
            return True
        if not any(word in line.text for word in ALONE):
            return False
        self._python.close_unranked()
        return self._torchrun(line) or self._slurm(line.text)

    def _launcher(self, line: Line) -> Launcher:
        return self._evidence.launchers.setdefault(line.writer.node, Launcher())

    def _table(self, line: Line) -> bool:
        writer, text = line.writer, line.text
        if host := _HOST.fullmatch(text):
            self._python.close_unranked()
            self._hosts[writer] = host[1]
        elif rank := _RANK.fullmatch(text):
            self._ranks[writer] = int(rank[1]), int(rank[2])
            self._python.table_rank[writer] = int(rank[1])
        elif (end := _EXIT.match(text)) and writer in self._ranks:
            (number, local), host_name = self._ranks.pop(writer), self._hosts.pop(writer, "")
            ending = Ending(writer.node, int(end[1]), local, int(end[2]))
            ending.expected = ending.pid in self._launcher(line).stopped
            kept = self._evidence.add_ending(ending)
            kept.rank, kept.host = number, host_name
        else:
            return False
        return True

    def _torchrun(self, line: Line) -> bool:
        evidence, text = self._evidence, line.text
        if failed := _FAILED.search(text):
            self._launcher(line).failures += 1
            evidence.add_ending(
                Ending(line.writer.node, int(failed[1]), int(failed[2]), int(failed[3]))
            )
        elif closing := _CLOSING.search(text):
            self._launcher(line).stopped.add(int(closing[1]))
        elif _STOPPED.search(text):
            self._stop(LogEvent("cancelled", "torchrun got a signal to stop"))
        else:
            return False
        return True

    def _stop(self, event: LogEvent) -> None:
        self._evidence.stopping = True
        self._evidence.add_event(event)

    def _slurm(self, text: str) -> bool:
        if cancelled := _CANCELLED.search(text):
            self._cancelled(f"Slurm ended {cancelled[1].lower()} at {cancelled[2]}", cancelled[3])
        elif lost := _NODE_FAILURE.search(text):
            self._stop(LogEvent("node failure", "Slurm reports a node failure", _hosts(lost[1])))
        elif oom := _OOM.search(text):
            self._evidence.add_event(LogEvent("out of memory", f"Slurm says: {oom[1]}"))
        elif tasks := _TASKS.search(text):
            self._tasks(_hosts(tasks[1]), tasks[2], tasks[3])
        else:
            return False
        return True

    def _cancelled(self, what: str, why: str) -> None:
        """The host in such a line is the one that printed it."""
        if "TIME LIMIT" in why:
            self._stop(LogEvent("time limit", what))
        elif "PREEMPTION" in why:
            self._stop(LogEvent("preemption", what))
        elif "NODE FAILURE" in why:
            self._stop(LogEvent("node failure", f"{what} for a node failure"))
        else:
            self._stop(LogEvent("cancelled", what + " to requeue it" * ("REQUEUE" in why)))

    def _tasks(self, hosts: tuple[str, ...], tasks: str, how: str) -> None:
        """A task may be a rank or a whole node's launcher, so only its host is known."""
        evidence = self._evidence
        if how == "Out Of Memory":
            evidence.add_event(LogEvent("out of memory", f"srun says: {tasks}: {how}", hosts))
        elif not evidence.stopping and how != signal.strsignal(signal.SIGTERM):
            evidence.a_process_ended()
            evidence.add_event(LogEvent("task ended", f"srun says: {tasks}: {how}", hosts))

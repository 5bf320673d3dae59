"""The lines of torchrun, of other launchers, and of Slurm."""

import re
import signal
from collections import defaultdict
from dataclasses import dataclass, field

from fr_agent import host_lists
from fr_agent.model import LogEvent
from fr_agent.sources.logs import tracebacks
from fr_agent.sources.logs.evidence import Ending, Evidence
from fr_agent.sources.logs.lines import Line, Writer

ALONE = (
    "(exitcode",
    "closing signal",
    "run: error",
    "rror: Detected",
    "terminated with code",
    "exited on signal",
    "exits with return code",
    "HYDRA_FULL_ERROR",
)
LEADING = ("(local_rank: ", "  host      : ")
STOPS = ("death signal", "error: ***", "Node failure on")

_MAX_HOSTS = 64
_WORDS = re.compile("|".join(map(re.escape, (*ALONE, *STOPS))))
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,3}) \(pid: (\d{1,9})\)")
_CLOSING = re.compile(r"Sending process (\d{1,9}) closing signal")
_STOPPED = re.compile(r"Received \S+ death signal")
_HOST = re.compile(r" +host +: (\S{1,253})")
_RANK = re.compile(r" +rank +: (\d{1,6}) \(local_rank: (\d{1,3})\)")
_EXIT = re.compile(r" +exitcode +: (-?\d{1,3}) \(pid: (\d{1,9})\)")
_LIGHTNING = re.compile(
    r"\[rank: (\d{1,3})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,3})"
)
_MPIRUN = re.compile(
    r"process rank (\d{1,6}) with PID \d+ on node (\S+) exited on signal (\d{1,2})"
)
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,3})")
_CANCELLED = re.compile(
    r"error: \*\*\* ((?:STEP|JOB) \S+) ON \S+ CANCELLED AT (\S+) ?(.*?) ?\*\*\*"
)
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S+)")
_OOM = re.compile(r"error: (Detected \d+ oom[-_]kill event\S* in (?:StepId=|step )[\w.+]*\w)")
_TASKS = re.compile(r"srun: error: (\S+): (tasks? [\d,-]+): (.{1,200})")


def _hosts(host_list: str) -> tuple[str, ...]:
    return tuple(host_lists.hosts(host_list)[:_MAX_HOSTS]) or (host_list[:200],) * bool(host_list)


@dataclass
class _Entries:
    """Those of torchrun's table that are being read. There are several if tables interleave."""

    hosts: list[str] = field(default_factory=list)
    ranks: list[tuple[int, int]] = field(default_factory=list)  # each global and local
    ended: int = 0


class Reader:
    def __init__(self, evidence: Evidence, python: tracebacks.Reader) -> None:
        self._evidence, self._python = evidence, python
        self._entries: dict[Writer, _Entries] = defaultdict(_Entries)

    def read(self, line: Line) -> bool:
        if line.text.startswith("  ") and self._table(line):
            return True
        if not _WORDS.search(line.text):
            return False
        self._python.close_unranked()
        return self._torchrun(line) or self._slurm(line.text) or self._other(line)

    def _table(self, line: Line) -> bool:
        writer, text = line.writer, line.text
        if host := _HOST.fullmatch(text):
            self._python.close_unranked()
            self._entries[writer].hosts.append(host[1])
        elif rank := _RANK.fullmatch(text):
            self._entries[writer].ranks.append((int(rank[1]), int(rank[2])))
        elif end := _EXIT.match(text):
            self._end_entry(writer, int(end[1]), int(end[2]))
        else:
            return False
        return True

    def _end_entry(self, writer: Writer, code: int, pid: int) -> None:
        evidence, entries = self._evidence, self._entries[writer]
        ranks, alone = entries.ranks[-_MAX_HOSTS:], max(len(entries.hosts), len(entries.ranks)) == 1
        if not alone:  # only an earlier line that has this pid can say whose it is
            ranks = [each for each in ranks if (writer.node, each[1], pid) in evidence.endings]
        self._python.table_rank.pop(writer, None)
        if len(ranks) == 1:
            ((number, local),) = ranks
            expected = pid in evidence.launcher(writer.node).stopped
            kept = evidence.add_ending(Ending(writer.node, code, local, pid, expected=expected))
            kept.rank, kept.host = number, "".join(entries.hosts) if alone else ""
            self._python.table_rank |= {writer: number} if alone else {}
        entries.ended += 1
        if entries.ended >= max(len(entries.hosts), len(entries.ranks)):
            del self._entries[writer]

    def _other(self, line: Line) -> bool:
        evidence, node, text = self._evidence, line.writer.node, line.text
        if child := _LIGHTNING.search(text):
            evidence.add_failure(Ending(node, int(child[3]), int(child[1]), int(child[2])))
        elif (task := _MPIRUN.search(text)) and not evidence.launchers:
            evidence.add_ending(Ending(node, -int(task[3]), 0, rank=int(task[1]), host=task[2]))
        elif (end := _DEEPSPEED.search(text)) and not evidence.stopping:
            evidence.a_process_ended()
            told = f"DeepSpeed says that a rank ended with code {end[1]}"
            evidence.add_event(LogEvent("task ended", told, _hosts(line.writer.host)))
        elif "HYDRA_FULL_ERROR=1" in text:  # Hydra prints this after the error, and exits
            evidence.a_process_ended()
        else:
            return False
        return True

    def _torchrun(self, line: Line) -> bool:
        evidence, text = self._evidence, line.text
        if failed := _FAILED.search(text):
            code, local, pid = map(int, failed.groups())
            evidence.add_failure(Ending(line.writer.node, code, local, pid))
        elif closing := _CLOSING.search(text):
            evidence.launcher(line.writer.node).stopped.add(int(closing[1]))
        elif _STOPPED.search(text):
            self._stop(LogEvent("cancelled", "torchrun got a signal to stop"))
        else:
            return False
        return True

    def _stop(self, event: LogEvent) -> None:
        self._evidence.stopped_at = self._evidence.ordinary_lines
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

"""Works out which rank, and which host, a line without a rank is about."""

from signal import SIGABRT, SIGTERM

from fr_agent.diagnose.state import errors
from fr_agent.model import LogEvent, Thread
from fr_agent.sources.logs.crashes import FATAL_SIGNAL
from fr_agent.sources.logs.evidence import MAX_RANKS, Ending, Evidence, Loose
from fr_agent.sources.logs.lines import Writer


def _could_end_of(loose: Loose, ending: Ending) -> bool:
    if loose.error.type == FATAL_SIGNAL:
        return ending.code < 0 and ending.code != -SIGTERM and not ending.expected
    return ending.code == -SIGABRT if loose.error.source == "native" else ending.code > 0


class Places:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._first: dict[str, set[int]] = {}  # each node's rank with local rank 0, if just one
        for number, log in evidence.ranks.items():
            if log.writer and log.writer.local_rank is not None:
                self._first.setdefault(log.writer.node, set()).add(number - log.writer.local_rank)
        for each in evidence.endings.values():
            if each.rank is not None:
                self._first.setdefault(each.node, set()).add(each.rank - each.local_rank)
        writers = {n: log.writer for n, log in evidence.ranks.items() if log.writer}
        self._nodes = {writer.node for writer in writers.values()} | evidence.launchers.keys()
        self._nodes |= {each.writer.node for each in evidence.loose if each.fatal}
        tasks = [(number, w.task) for number, w in writers.items() if w.task is not None]
        # Rank 0 is task 0 under torchrun too.
        self._tasks_are_ranks = any(n for n, _ in tasks) and all(n == task for n, task in tasks)
        self.endings: dict[int, Ending] = {}
        for each in evidence.endings.values():
            rank = self._rank(each.node, each.local_rank) if each.rank is None else each.rank
            if rank is not None and rank < MAX_RANKS:
                self.endings.setdefault(rank, each)
        self.stacks: dict[int, tuple[Thread, ...]] = {}

    def _rank(self, node: str, local_rank: int) -> int | None:
        """With nothing to say otherwise, the only launcher's ranks count from 0."""
        first = self._first.get(node)
        if first is None:
            known = {number for each in self._first.values() for number in each} or {0}
            failures = sum(each.failures for each in self._evidence.launchers.values())
            sizes_fit = not self._evidence.ranks or max(self._evidence.ranks) < self._size(node)
            alone = len(self._nodes) <= 1 and failures <= 1 and sizes_fit
            first = known if alone or known != {0} else set()
        return next(iter(first)) + local_rank if len(first) == 1 else None

    def _size(self, node: str) -> int:
        """How many ranks a node has at least."""
        launcher, endings = self._evidence.launchers.get(node), self._evidence.endings.values()
        own = [each for each in endings if each.node == node]
        pids = (
            launcher.stopped | {e.pid for e in own} if launcher and launcher.failures == 1 else ()
        )
        return max([len(pids), *(each.local_rank + 1 for each in own)])

    def hosts(self) -> dict[int, str]:
        """Of every rank that a launcher's lines cover. Empty where they give no name."""
        found: dict[int, str] = {}
        nodes = {(each.node, n - each.local_rank): each.host for n, each in self.endings.items()}
        sizes = {node: self._size(node) for node in {node for node, _ in nodes}}
        for (node, first), host in nodes.items():
            found |= dict.fromkeys(range(max(first, 0), min(first + sizes[node], MAX_RANKS)), host)
        return found | {n: each.host for n, each in self.endings.items() if each.host}

    def _writer(self, loose: Loose) -> int | None:
        writer: Writer = loose.writer
        if loose.rank is not None:
            return loose.rank
        if writer.local_rank is not None:
            return self._rank(writer.node, writer.local_rank)
        return writer.task if self._tasks_are_ranks else None

    def _give(self, number: int, loose: Loose) -> None:
        log = self._evidence.rank(number)
        log.writer = log.writer or loose.writer
        if loose.error.type == FATAL_SIGNAL:
            self.stacks.setdefault(number, loose.threads)
        elif not log.errors:
            log.late = loose.late
            log.add(loose.error)

    def _share_out(self, alike: list[Loose]) -> None:
        """Among the ranks whose ends they fit, if there is one for each and nothing to choose."""
        evidence, first = self._evidence, alike[0]
        ranks = [
            number
            for number, each in self.endings.items()
            if each.node == first.writer.node and _could_end_of(first, each)
            if number not in evidence.ranks or not evidence.ranks[number].errors
        ]
        kinds = {errors.fingerprint(each.error): each for each in alike}
        own = [each for each in kinds.values() if errors.is_own(each.error) and not each.late]
        if ranks and (not own or (len(kinds) == 1 and len(alike) == len(ranks))):
            for number in ranks:
                self._give(number, first)
            return
        hosts = {self.endings[number].host for number in ranks} | {first.writer.host}
        for each in own or [each for each in kinds.values() if not each.late]:
            where = tuple(sorted(hosts - {""}))
            evidence.add_event(LogEvent("error", "", where, each.error, tuple(sorted(ranks))))

    def place_loose_errors(self) -> None:
        shared: dict[object, list[Loose]] = {}
        for each in (each for each in self._evidence.loose if each.fatal):
            if (number := self._writer(each)) is None:
                sort = each.writer.node, each.error.source, each.error.type == FATAL_SIGNAL
                shared.setdefault(sort, []).append(each)
            else:
                self._give(number, each)
                if each.error.type == FATAL_SIGNAL and number not in self.endings:
                    self._evidence.add_event(LogEvent("error", "", (), each.error, (number,)))
        for alike in shared.values():
            self._share_out(alike)

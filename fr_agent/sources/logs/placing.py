"""Works out which rank, and which host, a line without a rank is about."""

from collections import defaultdict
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


def _sizes(evidence: Evidence) -> dict[str, int]:
    """How many ranks each node has at least."""
    sizes: dict[str, int] = defaultdict(int)
    pids = {node: set(each.stopped) for node, each in evidence.launchers.items()}
    for ending in evidence.endings.values():
        sizes[ending.node] = max(sizes[ending.node], ending.local_rank + 1)
        pids.setdefault(ending.node, set()).add(ending.pid)
    for node, launcher in evidence.launchers.items():
        sizes[node] = max(sizes[node], launcher.size, len(pids[node]) * (launcher.failures == 1))
    return sizes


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
        self._sizes = _sizes(evidence)
        self._highest = max(evidence.ranks, default=-1)
        self._failures = sum(each.failures for each in evidence.launchers.values())
        self._firsts = {number for each in self._first.values() for number in each}
        self.assumed = False  # that some node's ranks count from 0
        self.endings: dict[int, Ending] = {}
        self.unplaced: list[Ending] = []
        self._on_node: dict[str, list[int]] = defaultdict(list)
        for each in evidence.endings.values():
            rank = self._rank(each.node, each.local_rank) if each.rank is None else each.rank
            if rank is None:
                self.unplaced.append(each)
            elif rank < MAX_RANKS and self.endings.setdefault(rank, each) is each:
                self._on_node[each.node].append(rank)
        self.stacks: dict[int, tuple[Thread, ...]] = {}

    def _rank(self, node: str, local_rank: int) -> int | None:
        """With nothing to say otherwise, the only launcher's ranks count from 0."""
        if first := self._first.get(node):
            return next(iter(first)) + local_rank if len(first) == 1 else None
        fits = self._highest < self._sizes[node] or self._highest < 0
        if len(self._nodes) > 1 or self._failures > 1 or not fits or self._firsts - {0}:
            return None
        self.assumed = True
        return local_rank

    def hosts(self) -> dict[int, str]:
        """Of every rank that a launcher's lines or folders cover. Empty where there is no name."""
        found: dict[int, str] = {}
        nodes = {(node, min(each)): "" for node, each in self._first.items() if len(each) == 1}
        for number, each in self.endings.items():
            key = each.node, number - each.local_rank
            nodes[key] = nodes.get(key) or each.host
        for (node, first), host in nodes.items():
            for number in range(max(first, 0), min(first + self._sizes[node], MAX_RANKS)):
                found[number] = found.get(number) or host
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

    def _tell(self, loose: Loose, ranks: list[int]) -> None:
        hosts = {self.endings[n].host for n in ranks if n in self.endings} | {loose.writer.host}
        where = tuple(sorted(hosts - {""}))
        self._evidence.add_event(LogEvent("error", "", where, loose.error, tuple(sorted(ranks))))

    def _is_explained(self, number: int) -> bool:
        return number in self._evidence.ranks and bool(self._evidence.ranks[number].errors)

    def _share_out(self, alike: list[Loose], timeouts: bool) -> None:
        """Among the ranks whose ends they fit, if there is one for each and nothing to choose."""
        first, ended = alike[-1], self._on_node[alike[0].writer.node]
        fitting = (n for n in ended if _could_end_of(first, self.endings[n]))
        ranks = [number for number in fitting if not self._is_explained(number)]
        for each in alike:
            # Where the launcher's failures are all explained, the job went on after these.
            outlived = ended and not ranks and (timeouts or not each.near)
            each.fatal = not outlived and (each.near or not first.near or each.error == first.error)
        alike = [each for each in alike if each.fatal]
        kinds = {errors.fingerprint(each.error): each for each in alike}
        own = [each for each in kinds.values() if errors.is_own(each.error) and not each.late]
        if ranks and (not own or (len(kinds) == 1 and len(alike) == len(ranks))):
            for number in ranks:
                self._give(number, first)
            return
        for each in own or [each for each in kinds.values() if not each.late]:
            self._tell(each, ranks)

    def _place(self, number: int, loose: Loose, timeouts: bool) -> None:
        """A rank may have printed an error that it handled, and have ended in another way."""
        ending, is_crash = self.endings.get(number), loose.error.type == FATAL_SIGNAL
        if not errors.is_own(loose.error) or (ending and _could_end_of(loose, ending)):
            self._give(number, loose)
        elif ending or self._is_explained(number) or not loose.near:
            loose.fatal = False
        elif is_crash or timeouts or self.endings:
            self._tell(loose, [number])
        else:
            self._give(number, loose)

    def place_loose_errors(self) -> None:
        firsts = (log.errors[0] for log in self._evidence.ranks.values() if log.errors)
        timeouts = any(errors.nature(error) is errors.Nature.TIMEOUT for error in firsts)
        shared: dict[object, list[Loose]] = {}
        # The latest is the one that ended its rank.
        for each in [each for each in reversed(self._evidence.loose) if each.fatal]:
            if (number := self._writer(each)) is None:
                sort = each.writer.node, each.error.source, each.error.type == FATAL_SIGNAL
                shared.setdefault(sort, []).append(each)
            else:
                self._place(number, each, timeouts)
        for alike in shared.values():
            self._share_out(alike[::-1], timeouts)

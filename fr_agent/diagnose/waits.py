"""Who waits for whom: a graph of ranks and the operations that hold them, and its dead ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.diagnose import frames
from fr_agent.diagnose.standing import SYMMETRIC, Job, is_symmetric, progress_in
from fr_agent.model import ANY_PEER, SETUP_RECORDER, Progress, Rank, Record

# A peer may finish this many operations of unknown kind without a rank: a root can run ahead.
_ROOTED_LEAD = 8


@dataclass(eq=False)
class Operation:
    record: Record
    waiting: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)  # have not begun it
    behind: list[int] = field(default_factory=list)  # issued it, behind other work of their own
    unknown: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    counterpart: Record | None = None  # of a send or receive

    @property
    def needs(self) -> list[int]:
        return self.absent + self.behind


Node = int | Operation


def _channel(record: Record) -> tuple[str, str, int]:
    return record.group, record.call.kind, record.call.peer


class Graph:
    def __init__(self, job: Job, roots: set[int]) -> None:
        """`roots` are ranks that failed by themselves, and so wait for nobody."""
        self._job = job
        # Each rank's oldest operation in every group, or between it and each peer.
        self._heads: dict[int, dict[tuple[str, str, int], Record]] = {}
        for number, rank in job.ranks.items():
            if number not in roots and (waits := job.waits_of(rank)):
                self._heads[number] = {_channel(r): r for r in reversed(waits)}
        self._first = {n: job.waits_of(job.ranks[n])[0] for n in self._heads}
        self._collectives: dict[tuple[str, int], Operation] = {}
        self._sets: dict[str, frozenset[int] | range] = {}
        self.unfinished: dict[int, list[Operation]] = {}  # what peers finished and it did not
        self.operations: dict[int, list[Operation]] = {}  # by waiting rank, likeliest first
        for number in self._heads:
            awaited = self._awaited(number)
            found = (self._operation(number, record, len(awaited) == 1) for record in awaited)
            if operations := [operation for operation in found if operation]:
                self.operations[number] = operations
        self._waited_for: dict[int, list[Operation]] = {}
        for operation in dict.fromkeys(op for ops in self.operations.values() for op in ops):
            for number in operation.needs:
                self._waited_for.setdefault(number, []).append(operation)

    def _awaited(self, number: int) -> list[Record]:
        """What may hold a rank up. On a stream that is everything, and the oldest first."""
        rank, heads = self._job.ranks[number], self._heads[number]
        ordered = sorted(heads.values(), key=lambda record: (record.created_ns, record.id))
        if not rank.threads or all(r.streamed for r in ordered) or number in self._job.victims:
            return ordered
        waits = self._job.waits_of(rank)
        collectives = [record for record in ordered if record.call.kind == "collective"]
        if call := frames.blocking_call(rank, waits):
            first = heads[_channel(call)] if call.call.kind == "collective" else call
            return [first, *(r for r in collectives if r.thread != call.thread and r is not first)]
        if any(record.streamed for record in ordered):
            return ordered
        # Receives are often posted early, and the newest transfer is the last to be matched.
        newest = {_channel(record): record for record in waits if record.call.kind != "collective"}
        return [*collectives, *newest.values()]

    def _is_member(self, number: int, group: str) -> bool:
        if group not in self._sets:
            members = self._job.members(group)
            self._sets[group] = members if isinstance(members, range) else frozenset(members)
        return number in self._sets[group]

    def _visible(self, number: int) -> Rank | None:
        """The rank, if its place in the job can be believed."""
        rank = self._job.ranks.get(number)
        if rank is None or rank.status == "silent" or not rank.recording:
            return None
        # One that is still moving is not blamed, so its records need not be up to date.
        stale = rank.status == "running" and not rank.current and self._job.stalled(number)
        return None if stale and number not in self._job.victims else rank

    def _operation(self, number: int, record: Record, alone: bool) -> Operation | None:
        if not self._is_member(number, record.group):
            return None
        if record.call.kind != "collective":
            return self._transfer(number, record, alone)
        key = (record.group, record.seq)
        operation = self._collectives.get(key) or self._collectives.setdefault(
            key, self._collective(record)
        )
        operation.waiting.append(number)
        if (
            operation.finished
            and not operation.absent
            and record.call.op in (*SYMMETRIC, "collective")
        ):
            self.unfinished.setdefault(number, []).append(operation)
        return operation

    def _is_first(self, number: int, record: Record) -> bool:
        first = self._first[number]
        if first is record or not record.streamed or not first.streamed:
            return True
        if not (record.created_ns and first.created_ns):
            return False  # counters give no order, so it may be behind anything
        batch = first.call.kind != "collective" != record.call.kind
        return batch and (first.group, first.p2p_seq) == (record.group, record.p2p_seq)

    def _collective(self, record: Record) -> Operation:
        operation, group, seq = Operation(record), record.group, record.seq
        channel, unstarted, begun = _channel(record), [], False
        for number in self._job.members(group):
            rank = self._visible(number)
            head = self._heads.get(number, {}).get(channel)
            if rank is None:
                operation.unknown.append(number)
            elif head and head.seq == seq:
                operation.record = head if head.call.signature else operation.record
                begun |= head.state == "started"
                if head.state == "started":
                    continue
                if not self._is_first(number, head):
                    operation.behind.append(number)
                elif head.state == "queued":
                    operation.absent.append(number)
                elif head.state == "scheduled" and head.streamed:
                    unstarted.append(number)
            elif head and head.seq < seq:
                operation.behind.append(number)
            else:
                self._place(operation, rank)
        # Where starts are recorded, a rank whose stream never got to it has not arrived.
        operation.absent += unstarted if begun else []
        return operation

    def _place(self, operation: Operation, rank: Rank) -> None:
        """For a member that is not waiting in the operation."""
        record = operation.record
        progress = progress_in(rank, record.group)
        if progress.finished >= record.seq:
            operation.finished.append(rank.rank)
        elif progress.issued >= record.seq and rank.rank in self._heads:
            operation.behind.append(rank.rank)
        elif self._counts_differently(rank, record.group) or (
            rank.status == "running" and rank.current and self._contradicted(record, progress)
        ):
            operation.unknown.append(rank.rank)
        else:
            operation.absent.append(rank.rank)

    def _counts_differently(self, rank: Rank, key: str) -> bool:
        """A spare that joins a job restarted in place has called init_process_group less often."""
        group = self._job.snapshot.groups[key]
        if group.recorder == SETUP_RECORDER:
            return False
        if group.name.endswith("]"):  # a library's own, which this rank may have reset on its own
            theirs = (self._job.snapshot.groups.get(record.group) for record in rank.pending)
            return any(g and g != group and replace(g, epoch=group.epoch) == group for g in theirs)
        joined = [
            k
            for k, p in rank.progress.items()
            if k.startswith(f"{SETUP_RECORDER}/") and p.finished > 0
        ]
        return any(k.split("/")[1] != str(group.generation) for k in joined)

    def _contradicted(self, record: Record, progress: Progress) -> bool:
        """Whether a waiting peer has finished what it could not have finished without this rank."""
        if progress.issued < 0 or progress.issued >= record.seq - 1:
            return False
        for number in self._job.members(record.group)[:64]:
            theirs = (
                self._job.ranks[number].progress.get(record.group)
                if number in self._heads
                else None
            )
            if theirs is None or theirs.finished <= progress.issued or number in self._job.victims:
                continue
            history = theirs.history
            done = [
                signature
                for seq, signature in zip(history.seqs, history.signatures, strict=False)
                if progress.issued < seq <= min(theirs.finished, record.seq - 1)
            ]
            unseen = not done and not (history.seqs and history.seqs[0] <= progress.issued)
            far = theirs.finished - progress.issued > _ROOTED_LEAD or not progress.issued
            return any(map(is_symmetric, done)) or (unseen and far)
        return False

    def _transfer(self, number: int, record: Record, alone: bool) -> Operation | None:
        operation, members = Operation(record, [number]), self._job.members(record.group)
        if record.call.peer == ANY_PEER or record.call.peer >= len(members):
            others = [n for n in members if n != number]
            alive = [n for n in others if not (rank := self._visible(n)) or rank.status != "ended"]
            for n in alive or others:
                (operation.absent if self._visible(n) else operation.unknown).append(n)
            return operation
        peer, me = members[record.call.peer], members.index(number)
        rank = self._visible(peer)
        if rank is None:
            operation.unknown.append(peer)
            return operation
        sending = record.call.kind == "send"
        heads = self._heads.get(peer, {})
        other = heads.get((record.group, "recv" if sending else "send", me))
        other = other or (heads.get((record.group, "recv", ANY_PEER)) if sending else None)
        progress = rank.progress.get(record.group)
        counts = (progress.received if sending else progress.sent) if progress else None
        posted = counts is not None and 0 < record.ordinal <= counts.get(me, 0)
        frozen = rank.status in ("stopped", "ended") and peer not in self._heads
        if other and other.ordinal and record.ordinal and other.ordinal != record.ordinal:
            other = other if other.ordinal < record.ordinal and record.streamed else None
        if not other and not posted:
            operation.absent.append(peer)
        elif not record.streamed:
            # Gloo shows a transfer as pending until it is waited for, long after it is over.
            me_blocked = frames.in_c10d(frames.main_frames(self._job.ranks[number]))
            if not me_blocked or not alone:
                return None
            operation.absent += [peer] if frozen else []
        elif other is None:
            operation.finished.append(peer)
            self.unfinished.setdefault(number, []).append(operation)
        elif not self._is_first(peer, other):
            operation.behind.append(peer)
        elif other.state == "queued" or (other.state, record.state) == ("scheduled", "started"):
            operation.absent.append(peer)
        operation.counterpart = other
        return operation

    def is_dead_end(self, number: int) -> bool:
        """A rank that waits for nobody, or whose own side of its oldest operation is at fault."""
        operations = self.operations.get(number)
        if not operations:
            return True
        return number in self.unfinished or number in operations[0].absent

    def _next(self, node: Node, oldest_only: bool) -> Iterable[Node]:
        if isinstance(node, Operation):
            return node.needs
        return () if self.is_dead_end(node) else self.operations[node][: 1 if oldest_only else None]

    def dead_ends(self, starts: Iterable[int], oldest_only: bool = False) -> Iterator[list[Node]]:
        """Where the waits of `starts` end: strongly connected parts that nothing leads out of."""
        order: dict[Node, int] = {}
        low: dict[Node, int] = {}
        placed: set[Node] = set()
        leaks: set[Node] = set()
        trail: list[Node] = []
        for start in starts:
            if start in order:
                continue
            order[start] = low[start] = len(order)
            trail.append(start)
            path: list[tuple[Node, Iterator[Node]]] = [
                (start, iter(self._next(start, oldest_only)))
            ]
            while path:
                node, onward = path[-1]
                for other in onward:
                    if other not in order:
                        order[other] = low[other] = len(order)
                        trail.append(other)
                        path.append((other, iter(self._next(other, oldest_only))))
                        break
                    if other in placed:
                        leaks.add(node)
                    elif order[other] < low[node]:
                        low[node] = order[other]
                else:
                    path.pop()
                    if low[node] == order[node]:
                        part = [trail.pop()]
                        while part[-1] != node:
                            part.append(trail.pop())
                        placed.update(part)
                        if leaks.isdisjoint(part):
                            yield part
                        if path:
                            leaks.add(path[-1][0])
                    elif low[node] < low[path[-1][0]]:
                        low[path[-1][0]] = low[node]

    def stance(self, number: int) -> frames.Stance:
        if number in self._job.victims:
            return frames.Stance.BLOCKED
        return frames.stance(self._job.ranks[number], self.operations[number][0].record.streamed)

    def waited_for_in(self, number: int) -> list[Operation]:
        return self._waited_for.get(number, [])

    def upstream(self, nodes: Iterable[Node]) -> tuple[list[int], list[Operation]]:
        """The ranks and operations that wait for `nodes`, the nearest first."""
        queue = list(nodes)
        start, seen = set(queue), set(queue)
        for node in queue:
            onward: Iterable[Node]
            if isinstance(node, Operation):
                onward = [number for number in node.waiting if not self.is_dead_end(number)]
            else:
                onward = self.waited_for_in(node)
            for other in onward:
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        ranks = [node for node in queue if isinstance(node, int) and node not in start]
        return ranks, [node for node in queue if isinstance(node, Operation)]

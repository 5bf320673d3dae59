"""Reports the operations of a communication library that PyTorch does not know about."""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Iterable

from fr_agent.hook.adapters.cuda import cuda_graphs, devices
from fr_agent.hook.core import describe, events, frames, loader, process, threads
from fr_agent.hook.core.guard import contained
from fr_agent.hook.core.reporter import Reporter
from fr_agent.hook.operations import RING_SIZE, Event, Log, Operation, Series, group_request
from fr_agent.hook.transport import pb

_POLL_SECONDS = 0.01


class Recorder:
    """Thread-safe. Without FR_AGENT_SOCKET or `install()` it records into a small ring only.

    A process that uses several gives each a `name`, the same on every rank.
    """

    def __init__(self, rank: int, world_size: int, name: str = "custom") -> None:
        rank, world_size = operator.index(rank), operator.index(world_size)
        if not 0 <= rank < world_size:
            raise ValueError(f"rank {rank} is not in a world of {world_size}")
        self.rank, self.world_size = rank, world_size
        self._generations: dict[str, int] = {}
        self._watched: deque[tuple[Operation, Event]] = deque(maxlen=RING_SIZE)
        self._work = threads.Event()
        self._polling = False
        self._log = Log(name, blocking=False)
        self._reporter: Reporter | None = None
        with contained:
            self._reporter = process.join(rank, world_size)
        if self._reporter:
            loader.emit(events.RECORDER)
            taken = {log.name for log in self._reporter.logs} | process.RESERVED_NAMES
            while self._log.name in taken:
                self._log.name += "+"
            self._log.on_failure, self._log.watch = self._report, self._watch
            self._reporter.add_log(self._log)

    def group(self, name: str, ranks: Iterable[int]) -> Series:
        """A set of global ranks that issue collectives in one order.

        Its `record(op, sizes, dtype)` notes each operation. Using a name again starts a new group.
        """
        members = [operator.index(rank) for rank in ranks]
        if self.rank not in members:
            raise ValueError(f"rank {self.rank} is not a member of group {name!r}: {members}")
        if len(set(members)) < len(members) or not all(0 <= r < self.world_size for r in members):
            raise ValueError(f"group {name!r} needs distinct ranks below {self.world_size}")
        with self._log.lock:
            generation = self._generations[name] = self._generations.get(name, -1) + 1
        if self._reporter:
            self._reporter.add_group(group_request(self._log.name, generation, name, members))
        return Series(self._log, name, generation)

    def reset(self) -> None:
        """Start a new epoch, as every rank must. Nobody waits for earlier operations any more."""
        self._log.reset()

    def _report(self, operation: Operation, op: str, text: str) -> None:
        with contained:
            where = f"{op} of group {operation.series.name}"
            message = f"{text} (rank {self.rank} of {self.world_size})"
            places = frames.stack(sys._getframe())
            process.report(
                describe.failure(
                    "OperationFailed", message, pb.ERROR_SOURCE_OPERATION, where, places
                )
            )

    def _watch(self, operation: Operation, event: Event) -> None:
        self._watched.append((operation, event))
        if not self._work.is_set():
            with self._log.lock, contained:
                if not self._polling:
                    self._polling = True
                    threads.start(self._poll)
            self._work.set()

    def _poll(self) -> None:
        """On a thread of its own, since a query may block inside a driver."""
        while self._work.wait():
            threads.sleep(_POLL_SECONDS)
            self._work.clear()
            self._query_watched()
            if self._watched:
                self._work.set()

    def _query_watched(self) -> None:
        operations: list[Operation] = []
        held: dict[int, Event] = {}
        for number in range(len(self._watched)):
            operation, held[number] = self._watched.popleft()
            operations.append(operation)
        frames.lend(held, lambda lent: list(map(self._query, operations, lent.values())))

    def _query(self, operation: Operation, event: Event) -> None:
        try:
            if operation.over:
                return
            devices.relax_capture_mode(event)
            if cuda_graphs.unless_capturing(event.query):
                operation.completed()
            else:
                self._watched.append((operation, event))
        except BaseException as error:  # such as asyncio's CancelledError
            operation.failed(f"{type(error).__name__}: {describe.message_of(error)}")

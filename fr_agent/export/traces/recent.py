"""A rank's latest records. A late rank's record looks routine until a peer's arrives."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from fr_agent.model import Record

# A group's key; for transfers, with the group-local peer and the direction.
LaneKey = str | tuple[str, int, str]
Place = tuple[LaneKey, int]


def place(record: Record) -> Place:
    """Which of its rank's sequences a record is in, and where."""
    call = record.call
    if call.kind == "collective":
        return record.group, record.seq
    if record.ordinal and call.peer >= 0:
        return (record.group, call.peer, call.kind), record.ordinal
    return (record.group, record.epoch, "unpaired"), record.id


@dataclass(slots=True)
class _Batch:
    records: tuple[Record, ...]
    index: dict[Place, Record] | None = None


class Recent:
    """Holds whole batches and indexes one only when it is searched, which is seldom."""

    def __init__(self) -> None:
        self._batches: deque[_Batch] = deque()
        self.count = 0

    def add(self, records: Sequence[Record]) -> None:
        self._batches.append(_Batch(tuple(records)))
        self.count += len(records)

    def trim(self, keep: int) -> None:
        while self._batches and self.count - len(self._batches[0].records) >= keep:
            self.count -= len(self._batches.popleft().records)

    def find(self, where: Place) -> Record | None:
        for batch in reversed(self._batches):
            if batch.index is None:
                batch.index = {place(r): r for r in batch.records if r.call.kind != "part"}
            if found := batch.index.get(where):
                return found
        return None

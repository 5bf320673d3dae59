"""A bounded ring of records. A reset starts a new epoch, and deletes nothing."""

from collections import OrderedDict

from msgspec.structs import replace

from fr_agent.model import Record, State

DEFAULT_CAPACITY = 4096
_ID_BITS = 48  # a key is the epoch, then the id


class Ring:
    """Records are found by (id, epoch), so those from before a reset never meet later ones."""

    def __init__(self, capacity: int = DEFAULT_CAPACITY) -> None:
        self.capacity = capacity
        self.epoch = 0
        self._records: OrderedDict[int, Record] = OrderedDict()
        self._overwritten = -1  # the highest key that has left

    def __len__(self) -> int:
        return len(self._records)

    @property
    def oldest_epoch(self) -> int:
        """No earlier epoch has a record here, or can get one."""
        return max(self._overwritten, 0) >> _ID_BITS

    def reset(self, epoch: int | None = None) -> None:
        """Start a new epoch, whose ids count from 0. Nothing is cleared."""
        self.epoch = self.epoch + 1 if epoch is None else epoch

    def get(self, id: int, epoch: int) -> Record | None:
        return self._records.get(epoch << _ID_BITS | id)

    def put(self, record: Record) -> bool:
        """Add or update a record, and return whether it is new. An overwritten one stays gone."""
        key, records = record.epoch << _ID_BITS | record.id, self._records
        if key in records:
            records[key] = record
            return False
        if key <= self._overwritten:
            return False
        records[key] = record
        if len(records) > self.capacity:
            left = records.popitem(False)[0]
            if left > self._overwritten:
                self._overwritten = left
        return True

    def retire(self, id: int, epoch: int, state: State = "completed") -> Record | None:
        """Give a record its final state, if it is still here."""
        record = self.get(id, epoch)
        if record is not None:
            record = self._records[epoch << _ID_BITS | id] = replace(record, state=state)
        return record

    def dump(self, epoch: int | None = None) -> list[Record]:
        """One epoch's records in order of id: by default the current one's."""
        wanted = self.epoch if epoch is None else epoch
        return [record for record in self.everything() if record.epoch == wanted]

    def everything(self) -> list[Record]:
        return [self._records[key] for key in sorted(self._records)]

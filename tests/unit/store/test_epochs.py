"""The ring, and the inference of resets, against simple models."""

from hypothesis import given
from hypothesis import strategies as st

from fr_agent.dumps.dialects import Dump, checked
from fr_agent.model import Call, Group, Rank, Record
from fr_agent.store.rank_records import RankRecords
from fr_agent.store.ring import Ring
from tests.builders import dump, entry

CALL = Call("all_reduce", "all_reduce")
STEPS = st.lists(
    st.sampled_from(["add", "add", "reset"]) | st.tuples(st.integers(0, 5), st.integers(0, 3)),
    max_size=60,
)


@given(st.integers(1, 8), STEPS)
def test_the_ring_behaves_like_the_tail_of_a_list(capacity, steps):
    ring, written, epoch, next_id = Ring(capacity), [], 0, 0
    for step in steps:
        if step == "add":
            assert ring.put(Record(next_id, epoch, "g", 1, CALL, "scheduled"))
            written.append([epoch, next_id, "scheduled"])
            next_id += 1
        elif step == "reset":
            ring.reset()
            epoch, next_id = epoch + 1, 0
        else:
            found = [row for row in written[-capacity:] if (row[1], row[0]) == step]
            assert (ring.retire(*step) is not None) == bool(found)
            for row in found:
                row[2] = "completed"
        for asked in (None, *range(epoch + 1)):
            expected = [
                row for row in written[-capacity:] if row[0] == (epoch if asked is None else asked)
            ]
            assert [[r.epoch, r.id, r.state] for r in ring.dump(asked)] == expected


def test_an_overwritten_record_does_not_come_back():
    ring = Ring(2)
    records = [Record(n, 0, "g", n, CALL, "scheduled") for n in range(3)]
    assert [ring.put(record) for record in [*records, records[0]]] == [True, True, True, False]
    assert [record.id for record in ring.dump()] == [1, 2]


class Torch:
    """PyTorch's recorder: a reset restarts the ids, and the sequence goes on."""

    def __init__(self, size):
        self.size, self.entries, self.seq, self.taken = size, [], 0, 0
        self.records = RankRecords(late=False)

    def issue(self, count=1, **more):
        for _ in range(count):
            self.seq += 1
            self.entries.append(
                entry(len(self.entries), self.seq, time_created_ns=self.seq, **more)
            )

    def reset(self):
        self.entries = []

    def read(self, taken=None):
        self.taken += 1
        seen = checked(dump(self.entries[-self.size :]), Dump)
        return self.records.add_dump("nccl", seen, taken or self.taken, False, True, list)


@given(st.integers(1, 12), st.lists(st.tuples(st.booleans(), st.integers(0, 30)), max_size=12))
def test_resets_are_inferred_and_wraps_are_not_taken_for_them(size, rounds):
    torch, received = Torch(size), []
    torch.issue()
    received += torch.read()
    for reset, count in rounds:
        if reset:
            torch.reset()
        torch.issue(count)
        received += torch.read()
        received += torch.read()  # as after a reconnect
        current = [(record.id, record.seq) for record in torch.records.ordered()]
        truth = [(e["record_id"], e["collective_seq_id"]) for e in torch.entries]
        assert set(current) <= set(truth)
        assert current[-size:] == truth[-size:]
    assert len({record.seq for record in received}) == len(received)
    assert len(received) + torch.records.lost == torch.seq
    assert len(torch.records.ordered(all_epochs=True)) == len(received)


def test_a_record_is_updated_when_it_finishes_and_exported_once():
    torch = Torch(8)
    torch.issue(done=False)
    assert torch.read() == []
    torch.entries[0] |= {"state": "completed", "retired": True}
    assert [record.state for record in torch.read() + torch.read()] == ["completed"]


def test_a_dump_that_arrives_late_is_not_a_reset():
    torch = Torch(8)
    torch.issue(5)
    torch.read(taken=9)
    del torch.entries[2:]
    torch.read(taken=3)
    assert [(record.epoch, record.id) for record in torch.records.ordered()] == [
        (0, n) for n in range(5)
    ]


def test_a_group_made_again_under_its_old_name_is_new_and_no_reset():
    torch = Torch(8)
    torch.records.declare(Group("", 0, "0", "default_pg", "0-2"), 0, None)
    torch.issue(3, done=False)
    torch.records.declare(Group("", 1, "0", "default_pg", "0-2"), 50, None)
    torch.entries.append(entry(3, 1, pg_id=7, time_created_ns=60))
    torch.read()
    torch.records.fill(rank := Rank(0))
    assert {key: progress.issued for key, progress in rank.progress.items()} == {"nccl/1/0": 1}
    assert (rank.pending, len(torch.records.ordered())) == ([], 4)


def test_a_librarys_groups_last_as_long_as_their_records():
    rank_records = RankRecords(late=False)
    rank_records.declare(Group("custom", 0, "world", "", "0-1"), 0, None)
    for epoch in range(50):
        key = rank_records.key("custom", 0, "world", epoch)
        records = [Record(n, epoch, key, n + 1, CALL, "completed") for n in range(1000)]
        rank_records.add_records("custom", epoch, records, list)
        needed = {record.group for record in rank_records.ordered(all_epochs=True)}
        assert needed <= rank_records.groups.keys()
    assert len(rank_records.groups) <= len(needed) + 2

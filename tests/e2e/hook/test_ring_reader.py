"""Dumps that the hook reads from the ring tell the daemon what PyTorch's whole ones would."""

import pickle
import sys

import pytest

from fr_agent.dumps.dialects import Dump, Entry, checked
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.model import Rank
from fr_agent.store.rank_records import RankRecords
from tests.nccl import machines
from tests.support import ROOT

RING = 4500


def decoded(data):
    return checked(decode_quickly(data), Dump)


def entries(data):
    """PyTorch notes when it asked an event, so only the presence of those times is compared."""
    found = checked(decoded(data).entries, list[Entry])
    for e in found:
        if not e.retired:
            e.time_discovered_started_ns = bool(e.time_discovered_started_ns)
            e.time_discovered_completed_ns = bool(e.time_discovered_completed_ns)
    return {entry.record_id: entry for entry in found}


def follow(records, data):
    """What the diagnosis gets to see after one more dump."""
    records.add_dump("r", decoded(data), 0, False, True, list)
    records.fill(rank := Rank(0))
    positions = {key: (p.issued, p.finished, p.sent) for key, p in rank.progress.items()}
    members = {key: group.members for key, group in records.groups.items()}
    return [(r.id, r.epoch, r.state) for r in rank.pending], positions, members, rank.records_lost


@pytest.mark.parametrize(
    ("version", "backend"),
    [("", "gloo"), ("newest", "gloo"), ("newest", "nccl"), ("legacy", "gloo"), ("legacy", "nccl")],
)
def test_a_dump_holds_what_is_new_as_pytorch_has_it(lab, request, version, backend):
    python = request.getfixturevalue(f"{version}_python") if version else sys.executable
    env = {"PYTHONPATH": str(ROOT), "TORCH_FR_BUFFER_SIZE": str(RING), "STANDIN_DIR": str(lab.path)}
    if backend == "nccl":
        env |= machines.simulated(python).env | {"TORCH_NCCL_ENABLE_TIMING": "1"}
    command = [python, ROOT / "tests/jobs/dumps_twice.py", backend]
    assert [rank.wait(200) for rank in lab.ranks(command, None, env=env)] == [0, 0]
    stages = pickle.loads((lab.path / "stages").read_bytes())
    in_place, whole = RankRecords(late=False), RankRecords(late=False)
    seen = {}
    for name, (ours, theirs, counters) in stages.items():
        assert entries(ours).items() <= entries(theirs).items(), name
        statuses = decoded(theirs).pg_status
        assert decoded(ours).pg_status == statuses, name
        assert counters == {
            key: (s.last_enqueued_collective, s.last_completed_collective)
            for key, s in statuses.items()
        }
        seen[name] = follow(in_place, ours)
        assert seen[name] == follow(whole, theirs), name
    assert entries(stages["begun"][0]) == entries(stages["begun"][1])
    assert len(entries(stages["few"][0])) < 10 < 4200 < len(entries(stages["few"][1]))
    assert len(entries(stages["wrapped"][1])) == RING
    stuck = min(set(seen["pending"][0]) - set(seen["begun"][0]))
    assert stuck in seen["few"][0] and stuck not in seen["finished"][0]
    # A daemon that starts now learns of the old pending entry, and of no finished one as pending.
    assert len(entries(stages["full"][0])) < len(entries(stages["full"][1]))
    assert follow(RankRecords(late=True), stages["full"][0])[0] == seen["full"][0]

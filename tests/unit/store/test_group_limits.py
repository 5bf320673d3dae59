"""A job that makes groups without end keeps the ones that matter, and is told of the rest."""

from types import SimpleNamespace

import pytest

from fr_agent.dumps.calls import make_call
from fr_agent.hook.core.reporter import MAX_REPEATED_GROUPS, Reporter
from fr_agent.model import Error, Group, Record
from fr_agent.store.rank_records import MAX_GROUPS_WITH_HISTORY
from fr_agent.store.registry import Registry
from fr_agent.wire.messages import MAX_DECLARED_GROUPS, Hello

CALL = make_call("barrier", (), (), (), (), None)


@pytest.mark.parametrize("destroyed", [False, True])
def test_the_world_group_and_groups_in_use_outlast_thousands_of_others(destroyed):
    jobs = Registry(0)
    records, ids = jobs.greet(Hello("a", "job", 0, 2), 0).records, iter(range(10**6))

    def issue(name, seq=1, state="completed"):
        id = next(ids)
        record = Record(id, 0, records.key("lib", 0, name), seq, CALL, state, id + 1)
        records.add_records("lib", 0, [record], list)
        return record.group

    for name in ("world", "waiting", "busy"):
        records.declare(Group("lib", 0, name, "", "0-1"), 0, None)
    world, waiting = issue("world"), issue("waiting", state="scheduled")
    for number in range(MAX_DECLARED_GROUPS + 100):
        records.declare(Group("lib", 0, f"g{number}", "", "0-1"), 0, None)
        issue(f"g{number}")
        if destroyed:
            records.destroy(0, f"g{number}", 1)
        if number % 100 == 0:
            busy = issue("busy", number // 100 + 1)
    issue("world", 2)

    snapshot = jobs.attempts[0].snapshot(0, 10)
    rank = snapshot.ranks[0]
    assert rank.progress[world].history.seqs == [1, 2]
    assert rank.progress[busy].history.seqs[0] == 1
    assert [record.group for record in rank.pending] == [waiting]
    assert len(rank.progress) <= MAX_GROUPS_WITH_HISTORY
    assert len(records.groups) <= MAX_DECLARED_GROUPS + 1
    assert (rank.whole, bool(snapshot.notes)) == (destroyed, not destroyed)


def test_the_hook_still_tells_a_restarted_daemon_of_the_world_group():
    reporter = SimpleNamespace(_groups=[], _tell=lambda *_, **__: None)
    for group in range(MAX_REPEATED_GROUPS + 10):
        Reporter.add_group(reporter, group)
    groups = reporter._groups
    assert (len(groups), groups[0], groups[-1]) == (MAX_REPEATED_GROUPS, 0, group)


@pytest.mark.parametrize(("raised_at", "pending"), [(101, 1), (900, 0)])
def test_only_an_error_at_a_groups_destruction_brings_its_last_entry_back(raised_at, pending):
    process = Registry(0).greet(Hello("a", "job", 0, 2), 0)
    records = process.records
    records.declare(Group("", 0, "1", "", "0-1"), 0, None)
    record = Record(0, 0, records.key("nccl2", 0, "1"), 1, CALL, "scheduled", 99 * 10**9)
    records.add_records("nccl2", 0, [record], list)
    records.destroy(0, "1", 100 * 10**9)
    process.add_error("e", Error("ValueError", "bad batch", at=raised_at))
    assert len(process.view(1000, 10).pending) == pending

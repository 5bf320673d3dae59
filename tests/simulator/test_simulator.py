"""The simulator is deterministic, and its dumps and messages obey the rules that real ones do."""

import math
import pickle
from collections import Counter, defaultdict
from itertools import count, islice, pairwise
from signal import SIGABRT, SIGTERM

import pytest

from fr_agent.dumps.decode import decode
from simulator import FAULTS, LOOKALIKES, faulty, healthy, large, torch_pickle
from simulator.replay import replay

SEEDS = range(8)


def collectives(dumps):
    """Each collective's entries by rank, keyed by group name and position."""
    found = defaultdict(dict)
    for rank, dump in dumps.items():
        for entry in dump["entries"]:
            if not entry["is_p2p"] and entry["profiling_name"] != "nccl:coalesced":
                found[entry["process_group"][0], entry["collective_seq_id"]][rank] = entry
    return found


def waits(dump, setup):
    """Unfinished entries. A batch's members never finish, so its closing entry speaks for them."""
    batched = setup.style.batched_p2p and setup.dialect == "legacy"
    return [
        entry
        for entry in dump["entries"]
        if not entry["retired"]
        and not (batched and entry["is_p2p"] and "PIPELINE" in entry["process_group"][1])
    ]


def signature(entry):
    return entry["profiling_name"], str(entry["input_sizes"]), str(entry["input_dtypes"])


def some(number, fault, dialect):
    """The first cases of a fault in a dialect."""
    cases = (faulty(seed, fault) for seed in count())
    return list(islice((case for case in cases if case.setup.dialect == dialect), number))


def final_dumps(run):
    return run.dumps_at(run.duration + 1)


def true_ns(run, rank, entry, key):
    return entry[key] - run.recorders[rank].clock_offset_ns


def ranks_in_the_stall(case, version="full"):
    """What the daemons hold of each rank when the verdict is due."""
    case.times = [time for time in case.times if time < case.stalled_at + 31]
    return replay(case, version)[-1].snapshot.ranks


def test_a_seed_always_gives_the_same_job():
    assert faulty(3).dumps == faulty(3).dumps != faulty(4).dumps
    assert faulty(3).fates == faulty(3).fates
    assert final_dumps(healthy(3)) == final_dumps(healthy(3)) != final_dumps(healthy(4))
    assert large(16, 20).pickled(9) == large(16, 20).pickled(9) != large(16, 20, seed=1).pickled(9)


def test_faults_come_in_every_dialect_mode_and_layout():
    cases = [faulty(seed) for seed in range(80)]
    assert {case.name for case in cases} == set(FAULTS)
    assert len({(case.setup.dialect, case.mode, case.setup.timing) for case in cases}) == 10
    assert all(sorted(case.dumps) == list(range(case.world_size)) for case in cases)
    entries = [e for case in cases for dump in case.dumps.values() for e in dump["entries"]]
    names = {entry["profiling_name"].split(" ")[0] for entry in entries}
    assert names >= {
        "nccl:coalesced",
        "nccl:send",
        "nccl2:recv",
        "nccl:all_to_all",
        "gloo:broadcast",
    }
    assert {e["state"] for e in entries if "nccl2" in e["profiling_name"]} == {
        "scheduled",
        "completed",
    }
    assert max(entry["record_id"] for entry in entries) > 10_000

    def pg_id_is_local(case):
        entries = [entry for dump in case.dumps.values() for entry in dump["entries"]]
        pairs = {(entry["process_group"], entry["pg_id"]) for entry in entries}
        return len(pairs) > len({group for group, _ in pairs})

    assert any(map(pg_id_is_local, cases))


@pytest.mark.parametrize("fault", ["stall_after_receive", "stall_after_collective"])
def test_a_stalled_rank_may_have_work_pending(fault):
    for seed in SEEDS:
        case = faulty(seed, fault)
        [culprit] = case.culprits
        assert waits(case.dumps[culprit], case.setup), case


@pytest.mark.parametrize("fault", ["cpu_stall", "several_stalls"])
def test_the_culprits_of_a_stall_are_the_ranks_that_stand_in_their_own_code(fault):
    for seed in SEEDS:
        case = faulty(seed, fault)
        last = [rank.spans[-1].doing for rank in case.job.ranks]
        assert {n for n, doing in enumerate(last) if doing in ("sleep", "loader")} == case.culprits
        idle = {rank for rank, dump in case.dumps.items() if not waits(dump, case.setup)}
        assert idle <= case.culprits, case


def test_only_a_failed_gpu_lags_behind_its_peers():
    lagging = 0
    for seed in SEEDS:
        case, behind = faulty(seed, "gpu_error"), set()
        for entries in collectives(case.dumps_at(case.stalled_at + 1)).values():
            finished = {rank for rank, entry in entries.items() if entry["retired"]}
            behind |= entries.keys() - finished if finished else set()
        assert behind <= case.culprits, case
        lagging += bool(behind)
    assert lagging


@pytest.mark.parametrize("fault", ["size_mismatch", "dtype_mismatch", "op_mismatch"])
def test_a_mismatch_leaves_its_culprit_alone_with_its_call(fault):
    for seed in SEEDS:
        case = faulty(seed, fault)
        [entries] = [
            entries
            for entries in collectives(case.dumps).values()
            if len(set(map(signature, entries.values()))) > 1
        ]
        [culprit] = case.culprits
        assert Counter(map(signature, entries.values()))[signature(entries[culprit])] == 1
        assert not any(entry["retired"] for entry in entries.values())


def test_a_swap_leaves_every_rank_waiting_and_no_call_different():
    for seed in SEEDS:
        case = faulty(seed, "swapped_order")
        assert all(waits(dump, case.setup) for dump in case.dumps.values()), case
        for entries in collectives(case.dumps).values():
            assert len(set(map(signature, entries.values()))) == 1, case


def test_damaged_dumps_are_lost_or_hold_only_counters():
    seen = set()
    for seed in SEEDS:
        case = faulty(seed)
        dumps = case.damaged_dumps()
        seen.add((len(dumps) < case.world_size, any("entries" in d for d in dumps.values())))
    assert seen == {(True, True), (False, False)}


def test_nccl2_numbers_each_member_of_a_batch_and_finds_an_end_at_the_next_issue():
    runs = (healthy(seed, "bubbles") for seed in count())
    run = next(r for r in runs if r.setup.dialect == "nccl2" and r.setup.style.batched_p2p)
    for dump in final_dumps(run).values():
        transfers = [entry["p2p_seq_id"] for entry in dump["entries"] if entry["is_p2p"]]
        assert {later - earlier for earlier, later in pairwise(transfers)} == {1}
    runs = (healthy(seed, "plain") for seed in count())
    run = next(run for run in runs if run.setup.dialect == "nccl2")
    entries = final_dumps(run)[0]["entries"]
    issues = {(entry["pg_id"], entry["time_created_ns"]) for entry in entries}
    assert any((e["pg_id"], e["time_discovered_completed_ns"]) in issues for e in entries)


@pytest.mark.parametrize("dialect", ["legacy", "nccl2", "gloo"])
def test_nccl_waiters_spin_and_gloo_waiters_and_stalled_ranks_sleep(dialect):
    for case in some(2, "cpu_stall", dialect):
        for number, rank in ranks_in_the_stall(case).items():
            spins = dialect != "gloo" and number not in case.culprits
            assert (rank.exerting, rank.main_idle_seconds > 10) == (spins, not spins), case
            assert (rank.probe is None) == (dialect == "gloo")
            assert not spins or rank.probe.held_seconds > 25, case


def test_only_a_frozen_gpu_is_held_before_its_oldest_operation():
    cases = [faulty(seed, "frozen_gpu") for seed in SEEDS]
    for case in [case for case in cases if case.world_size <= 8]:
        ranks = ranks_in_the_stall(case)
        assert all(rank.exerting and rank.probe.busy for rank in ranks.values()), case
        held = {
            number
            for number, rank in ranks.items()
            if all(rank.probe.oldest_event_ns < record.created_ns for record in rank.pending)
        }
        assert held <= case.culprits, case


def test_the_basic_hook_sends_none_of_the_stream_facts():
    def facts(version):
        ranks = ranks_in_the_stall(some(1, "stall_after_receive", "nccl2")[0], version).values()
        progress = [each for rank in ranks for each in rank.progress.values()]
        return [
            any(rank.probe for rank in ranks),
            any(each.stalled_seconds for each in progress),
            any(each.history.queued_ns for each in progress),
            any(record.batch > 0 for rank in ranks for record in rank.pending),
        ]

    assert (facts("full"), facts("basic")) == ([True] * 4, [False] * 4)


@pytest.mark.parametrize("dialect", ["legacy", "nccl2"])
def test_the_timeout_aborts_the_waiters_and_the_launcher_stops_the_culprit(dialect):
    for case in some(2, "cpu_stall", dialect):
        looks = replay(case, "full")
        before = next(look for look in looks if look.time > case.stalled_at + 10).snapshot.ranks
        after = looks[-1].snapshot.ranks
        aborted = [rank for rank in after.values() if rank.exit.signal == SIGABRT]
        assert aborted
        for rank in aborted:
            assert bool(rank.errors) == (dialect == "legacy"), case
            moved = rank.last.id > before[rank.rank].last.id
            assert moved == (dialect == "nccl2" and rank.rank not in case.culprits), case
        [culprit] = case.culprits
        assert before[culprit].pending or after[culprit].exit.signal == SIGTERM, case


@pytest.mark.parametrize("lookalike", LOOKALIKES)
def test_a_healthy_run_finishes_and_no_collective_ends_before_all_have_issued_it(lookalike):
    for seed in range(4):
        run = healthy(seed, lookalike)
        dumps = final_dumps(run)
        assert not any(waits(dump, run.setup) for dump in dumps.values()), run
        for entries in collectives(dumps).values():
            assert len(set(map(signature, entries.values()))) == 1, run
            if run.setup.dialect != "gloo":  # which records no ends
                created, ended = (
                    [true_ns(run, rank, entry, key) for rank, entry in entries.items()]
                    for key in ("time_created_ns", "time_discovered_completed_ns")
                )
                assert max(created) < min(ended), run


def test_all_to_all_is_uneven_and_loses_no_token():
    runs = (healthy(seed, "plain") for seed in range(100))
    run = next(run for run in runs if run.setup.layout.expert > 1 and run.setup.ring == 2000)
    rows = [
        [
            [math.prod(e[key][0]) for e in entries.values()]
            for key in ("input_sizes", "output_sizes")
        ]
        for entries in collectives(final_dumps(run)).values()
        if "all_to_all" in next(iter(entries.values()))["profiling_name"]
    ]
    assert any(sent != received for sent, received in rows)
    assert all(sum(sent) == sum(received) for sent, received in rows)


@pytest.mark.parametrize("lookalike", ["checkpoint", "bubbles", "early_receive"])
def test_healthy_runs_have_waits_longer_than_a_stall(lookalike):
    ages = [
        run.recorders[rank].clock(time) - entry["time_created_ns"]
        for run in (healthy(seed, lookalike) for seed in range(4))
        for time in run.times
        for rank, dump in run.dumps_at(time, "active").items()
        for entry in waits(dump, run.setup)
    ]
    assert max(ages) > 15e9


def test_in_an_idle_job_nobody_waits_or_works():
    jobs = [look.snapshot.ranks.values() for look in replay(healthy(0, "idle"), "full")]
    quiet = [ranks for ranks in jobs if all(rank.still_seconds > 12 for rank in ranks)]
    assert quiet
    assert not any(rank.working or rank.pending for ranks in quiet for rank in ranks)


def test_a_straggler_is_the_last_to_arrive_once_in_each_step():
    seen = set()
    for seed in range(10):
        run = healthy(seed, straggler=True, steps=5)
        truth, late = run.straggler, 0
        seen.add(truth.on)
        for op in run.job.ranks[truth.rank].ops:
            if op.group.name == truth.group and op.role == "collective":
                arrivals = {
                    rank: theirs.started if truth.on == "gpu" else theirs.issued
                    for rank, theirs in op.meeting.items()
                }
                late += arrivals.pop(truth.rank) - max(arrivals.values()) > truth.seconds / 4
        assert late >= 5, run
    assert seen == {"cpu", "gpu"}


def test_dumps_survive_pickling_as_torch_does_it():
    for seed in range(4):
        dump = faulty(seed).dumps[1]
        assert decode(torch_pickle(dump)) == pickle.loads(torch_pickle(dump)) == dump


def test_in_a_large_job_every_rank_has_its_own_groups_and_a_full_ring():
    job = large(64, 50, seed=2)
    dumps = {rank: job.dump(rank) for rank in range(64)}
    assert {rank for rank, dump in dumps.items() if dump["entries"][-1]["retired"]} == job.culprits
    assert {len(dump["entries"]) for dump in dumps.values()} == {50}
    assert {group["ranks"] for group in dumps[43]["pg_config"].values()} == {
        str(list(ranks)) for ranks in (range(64), range(40, 48), range(3, 64, 8))
    }
    assert dumps[3]["entries"][0]["time_created_ns"] != dumps[11]["entries"][0]["time_created_ns"]

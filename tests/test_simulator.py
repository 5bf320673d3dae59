"""The simulator is deterministic, and its dumps obey the rules that real ones do."""

import math
import pickle
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import simulator
from fr_agent.dumps.decode import decode
from simulator import ambiguous, faulty, healthy, large, torch_pickle

SEEDS = range(12)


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
        if entry["state"] != "completed"
        and not (batched and entry["is_p2p"] and "PIPELINE" in entry["process_group"][1])
    ]


def signature(entry):
    return entry["profiling_name"], str(entry["input_sizes"]), str(entry["input_dtypes"])


def dumps_of(readings):
    return {rank: reading.dump for rank, reading in readings.items()}


def test_a_seed_always_gives_the_same_job():
    for make in faulty, ambiguous, lambda seed: list(healthy(seed)):
        assert make(3) == make(3) != make(4)
    assert large(16, 20).pickled(9) == large(16, 20).pickled(9) != large(16, 20, seed=1).pickled(9)


def test_faults_come_in_every_dialect_mode_and_layout():
    cases = [faulty(seed) for seed in range(80)]
    assert {case.fault for case in cases} == set(simulator.FAULTS)
    assert len({(case.dialect, case.mode, case.setup.timing) for case in cases}) == 8
    assert all(sorted(case.dumps) == list(range(case.world_size)) for case in cases)
    entries = [e for case in cases for dump in case.dumps.values() for e in dump["entries"]]
    names = {entry["profiling_name"].split(" ")[0] for entry in entries}
    assert names >= {"nccl:coalesced", "nccl:send", "nccl2:recv", "nccl:all_to_all"}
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


@pytest.mark.parametrize("fault", ["cpu_stall", "several_stalls"])
def test_only_stalled_ranks_wait_for_nothing(fault):
    for seed in SEEDS:
        case = faulty(seed, fault)
        idle = {rank for rank, dump in case.dumps.items() if not waits(dump, case.setup)}
        assert idle == case.culprits, case
        assert (len(idle) > 1) == (fault == "several_stalls")


def test_only_a_failed_gpu_lags_behind_its_peers_and_it_does_so_in_two_groups():
    cases = [faulty(seed, "gpu_error") for seed in range(24)]
    for case in (case for case in cases if case.mode == "full"):
        behind = defaultdict(set)
        for (group, _), entries in collectives(case.dumps).items():
            finished = {rank for rank, entry in entries.items() if entry["retired"]}
            for rank in entries.keys() - finished if finished else ():
                behind[rank].add(group)
        assert behind.keys() == case.culprits, case
        assert all(len(groups) >= 2 for groups in behind.values()), case
    assert {len(case.culprits) for case in cases if case.mode == "full"} == {1, 2}


@pytest.mark.parametrize("fault", ["size_mismatch", "dtype_mismatch", "op_mismatch"])
def test_a_mismatch_leaves_its_culprit_alone_against_a_majority(fault):
    for seed in SEEDS:
        case = faulty(seed, fault)
        [entries] = [
            entries
            for entries in collectives(case.dumps).values()
            if len(set(map(signature, entries.values()))) > 1
        ]
        votes = Counter(map(signature, entries.values()))
        assert {r for r, entry in entries.items() if votes[signature(entry)] == 1} == case.culprits
        assert not any(entry["retired"] for entry in entries.values())


def test_a_swap_leaves_every_rank_waiting_and_no_call_different():
    for seed in SEEDS:
        case = faulty(seed, "swapped_order")
        assert all(waits(dump, case.setup) for dump in case.dumps.values()), case
        for entries in collectives(case.dumps).values():
            assert len(set(map(signature, entries.values()))) == 1, case


@pytest.mark.parametrize("fault", simulator.AMBIGUITIES)
def test_ambiguous_cases_lack_what_they_should(fault):
    for seed in range(4):
        case = ambiguous(seed, fault)
        assert case.culprits
        assert (len(case.dumps) < case.world_size) == (fault == "dumps_missing")
        assert all(("entries" in d) == (fault != "counters_only") for d in case.dumps.values())
        assert not (fault == "stuck_kernel" and case.setup.timing)


@pytest.mark.parametrize("lookalike", simulator.LOOKALIKES)
def test_a_healthy_run_finishes_and_no_collective_ends_before_all_have_issued_it(lookalike):
    for seed in range(4):
        run = healthy(seed, lookalike)
        readings = run.read(run.duration + 1)
        assert not any(waits(reading.dump, run.setup) for reading in readings.values()), run
        for entries in collectives(dumps_of(readings)).values():
            created, ended = (
                [entry[key] - readings[rank].clock_offset_ns for rank, entry in entries.items()]
                for key in ("time_created_ns", "time_discovered_completed_ns")
            )
            assert max(created) < min(ended), run
            assert len(set(map(signature, entries.values()))) == 1, run


def test_all_to_all_is_uneven_and_loses_no_token():
    runs = (healthy(seed, "plain") for seed in range(100))
    run = next(run for run in runs if run.setup.layout.expert > 1 and run.setup.ring == 2000)
    rows = [
        [
            [math.prod(e[key][0]) for e in entries.values()]
            for key in ("input_sizes", "output_sizes")
        ]
        for entries in collectives(dumps_of(run.read(run.duration + 1))).values()
        if "all_to_all" in next(iter(entries.values()))["profiling_name"]
    ]
    assert any(sent != received for sent, received in rows)
    assert all(sum(sent) == sum(received) for sent, received in rows)


@pytest.mark.parametrize("lookalike", ["checkpoint", "bubbles", "early_receive"])
def test_long_healthy_waits_always_have_a_rank_that_works_or_moves(lookalike):
    longest = 0
    for seed in range(6):
        run = healthy(seed, lookalike)
        for time, readings in run:
            assert any(r.working or time - r.changed_at < 9 for r in readings.values()), run
            for reading in readings.values():
                now_ns = simulator.START_NS + reading.clock_offset_ns + reading.read_at * 1e9
                ages = [now_ns - e["time_created_ns"] for e in waits(reading.dump, run.setup)]
                longest = max([longest, *ages])
    assert longest > 15e9


def test_in_an_idle_job_nobody_waits_or_works():
    run = healthy(0, "idle")
    quiet = [r for time, r in run if all(time - each.changed_at > 10 for each in r.values())]
    assert quiet
    for readings in quiet:
        assert not any(r.working or waits(r.dump, run.setup) for r in readings.values())


def test_a_straggler_is_the_last_to_arrive_once_in_each_step():
    seen = set()
    for seed in range(10):
        run = healthy(seed, straggler=True, steps=5)
        truth, readings = run.straggler, run.read(run.duration + 1)
        seen.add(truth.on)
        late = 0
        for (group, _), entries in collectives(dumps_of(readings)).items():
            if group == truth.group:
                arrivals = {
                    rank: -entry["duration_ms"] / 1e3
                    if truth.on == "gpu"
                    else (entry["time_created_ns"] - readings[rank].clock_offset_ns) / 1e9
                    for rank, entry in entries.items()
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


def test_torchfrtrace_finds_the_culprit_of_a_large_job(tmp_path):
    job = large(32, 200)
    job.write(tmp_path)
    command = [Path(sys.executable).with_name("torchfrtrace"), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert f"missing ranks: {{{job.culprit}}}" in result.stderr

"""Inputs on which the fuzzers in benchmarks/stress once found a crash."""

import pickle

import pytest

from benchmarks.stress import fuzz_dumps, fuzz_ingest
from fr_agent.dumps.repeats import decode_quickly
from fr_agent.errors import DumpError

ENTRY = {
    "record_id": 1,
    "process_group": ["0", "default_pg"],
    "profiling_name": "nccl:all_reduce",
    "collective_seq_id": 1,
}
# A pickle can hold half of a surrogate pair, which no output can encode.
HALF = "\ud800"
UNENCODABLE = {
    "operation": {"profiling_name": HALF},
    "dtype": {"input_sizes": [[1]], "input_dtypes": [HALF]},
    "group": {"process_group": ["0", HALF]},
    "frame": {"frames": [{"name": HALF, "filename": HALF, "line": 1}]},
}


def dump(**changes):
    return {"version": "2.10", "entries": [ENTRY | changes]}


def stream(rank, data):
    """A rank that sends this dump, and then stands still."""
    hello = {"token": f"t{rank}", "job": "job", "rank": rank, "world_size": 2}
    messages = [
        {"hello": hello},
        {"group": {"name": "0", "description": "default_pg", "ranks": [0, 1]}},
        {"raw_dump": {"recorder": "fr", "data": data}},
        {"pulse": {"still_seconds": 60.0}},
    ]
    return [[rank, message] for message in messages]


@pytest.fixture
def diagnoses(monkeypatch):
    """Checks an input as a fuzzer does, and gives each snapshot and report that it led to."""

    def check(target, tree):
        diagnose, seen = target.diagnose, []

        def noting(snapshot, *arguments):
            diagnosis = diagnose(snapshot, *arguments)
            seen.append((snapshot, diagnosis.report))
            return diagnosis

        with monkeypatch.context() as patch:
            patch.setattr(target, "diagnose", noting)
            target.check(tree)
        return seen

    return check


def operations(snapshot):
    return {n: [record.call.op for record in rank.pending] for n, rank in snapshot.ranks.items()}


@pytest.mark.parametrize("field", UNENCODABLE)
def test_a_dump_file_with_a_lone_surrogate_is_refused_and_the_rest_are_read(field, diagnoses):
    bad = dump(**UNENCODABLE[field])
    with pytest.raises(DumpError, match="not valid Unicode"):
        decode_quickly(pickle.dumps(bad, 2))
    [(snapshot, report)] = diagnoses(fuzz_dumps, [bad, dump()])
    assert operations(snapshot) == {1: ["all_reduce"]}
    assert not any(finding.culprit_ranks for finding in report.findings)


@pytest.mark.parametrize("field", UNENCODABLE)
def test_a_live_dump_with_a_lone_surrogate_is_refused_and_the_rest_are_kept(field, diagnoses):
    steps = stream(0, dump(**UNENCODABLE[field])) + stream(1, dump())
    (snapshot, _), *_ = diagnoses(fuzz_ingest, steps)
    assert operations(snapshot) == {0: [], 1: ["all_reduce"]}


@pytest.mark.parametrize(
    ("target", "tree"),
    [
        (fuzz_dumps, [dump(profiling_name="\n"), dump()]),
        (fuzz_ingest, stream(0, dump(profiling_name="\n")) + stream(1, dump())),
    ],
    ids=["file", "live"],
)
def test_a_blank_operation_name_does_not_stop_the_diagnosis(target, tree, diagnoses):
    (snapshot, report), *_ = diagnoses(target, tree)
    assert operations(snapshot) == {0: ["\n"], 1: ["all_reduce"]}
    assert [(f.kind, f.culprit_ranks) for f in report.findings] == [("stuck_collective", [])]


@pytest.mark.parametrize("target", [fuzz_dumps, fuzz_ingest])
def test_the_seeds_pass_and_reach_the_detectors(target, diagnoses):
    reports = [report for seed in target.seeds() for _, report in diagnoses(target, seed)]
    kinds = {finding.kind for report in reports for finding in report.findings}
    assert kinds >= {"missing_rank", "mismatch", "deadlock", "stuck_collective"}

"""Inputs on which the fuzzers in benchmarks/stress once found a crash."""

import pytest

from benchmarks.stress import fuzz_dumps, fuzz_ingest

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
    hello = {"token": f"t{rank}", "job": "job", "rank": rank, "world_size": 2}
    return [[rank, {"hello": hello}], [rank, {"raw_dump": {"recorder": "fr", "data": data}}]]


@pytest.mark.parametrize("field", UNENCODABLE)
def test_a_dump_file_with_a_lone_surrogate_is_refused_or_reported(field):
    fuzz_dumps.check([dump(**UNENCODABLE[field])])


@pytest.mark.parametrize("field", UNENCODABLE)
def test_a_live_dump_with_a_lone_surrogate_is_refused_or_saved(field):
    fuzz_ingest.check(stream(0, dump(**UNENCODABLE[field])))


def test_a_blank_operation_name_in_a_live_dump_does_not_stop_the_diagnosis():
    fuzz_ingest.check(stream(0, dump(profiling_name="\n")) + stream(1, dump()))


def test_a_blank_operation_name_in_a_dump_file_does_not_stop_the_diagnosis():
    fuzz_dumps.check([dump(profiling_name="\n"), dump()])


@pytest.mark.parametrize("target", [fuzz_dumps, fuzz_ingest])
def test_the_seeds_pass_and_reach_the_detectors(target, monkeypatch):
    diagnose, kinds = target.diagnose, set()

    def noting(*arguments):
        diagnosis = diagnose(*arguments)
        kinds.update(finding.kind for finding in diagnosis.report.findings)
        return diagnosis

    monkeypatch.setattr(target, "diagnose", noting)
    for seed in target.seeds():
        target.check(seed)
    assert kinds >= {"missing_rank", "mismatch", "deadlock", "stuck_collective"}

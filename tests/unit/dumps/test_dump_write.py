"""Records written in PyTorch's format, checked with PyTorch's own analyser."""

import pytest
from msgspec.structs import replace

from fr_agent.dumps.files import read_dump, version_note
from fr_agent.dumps.write import to_pytorch, write_dump
from fr_agent.errors import DumpError
from fr_agent.model import Call, Record
from tests.written_dumps import ALL_REDUCE, CUSTOM, GLOO, GROUPS, records_of, step


def test_a_written_dump_reads_back_as_a_known_format(tmp_path):
    records = records_of(step(1))
    write_dump(tmp_path / "trace_1", records, GROUPS)
    dump = read_dump(tmp_path / "trace_1")
    assert dump == to_pytorch(records, GROUPS)
    assert version_note(dump) is None
    assert dump["pg_config"]["0"] == {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2, 3]"}


@pytest.mark.parametrize(
    ("state", "written", "retired"),
    [
        ("queued", "scheduled", False),
        ("started", "started", False),
        ("failed", "scheduled", False),
        ("completed", "completed", True),
        ("retired", "scheduled", True),
        ("unknown", "scheduled", True),
    ],
)
def test_states_and_counters_are_written_as_torch_has_them(state, written, retired):
    dump = to_pytorch([Record(0, 0, GLOO.key, 7, ALL_REDUCE, state, duration_ns=2500)], GROUPS)
    [entry] = dump["entries"]
    assert (entry["state"], entry["retired"], entry["duration_ms"]) == (written, retired, 0.0025)
    status = dump["pg_status"][str(entry["pg_id"])]
    assert status["last_enqueued_collective"] == 7
    assert status["last_completed_collective"] == (7 if retired else -1)


def test_record_ids_keep_their_gaps_and_only_the_latest_epoch_is_written():
    record = Record(0, 1, GLOO.key, 1, ALL_REDUCE, "retired")
    records = [replace(record, epoch=0), replace(record, id=40), replace(record, id=45)]
    assert [entry["record_id"] for entry in to_pytorch(records, GROUPS)["entries"]] == [40, 45]


def test_groups_that_share_a_name_stay_apart():
    groups = {g.key: g for g in (GLOO, replace(GLOO, generation=1), replace(GLOO, recorder="nccl"))}
    assert set(to_pytorch([], groups, rank=0)["pg_config"]) == set(groups)


def test_a_bare_send_needs_the_rank():
    records = records_of([(CUSTOM, Call("send", "send", "send", peer=0))])
    assert to_pytorch(records, GROUPS, 1)["entries"][0]["profiling_name"] == "gloo:send 1->0"
    with pytest.raises(DumpError, match="whose record"):
        to_pytorch(records, GROUPS)


def test_a_folder_that_does_not_exist_is_a_clear_error(tmp_path):
    with pytest.raises(DumpError, match=r"cannot write .*No such file"):
        write_dump(tmp_path / "nowhere" / "trace_0", [], GROUPS)

"""Records written in PyTorch's format, checked with PyTorch's own analyser."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from fr_agent.dumps.files import read_dump, version_note
from fr_agent.dumps.write import to_pytorch, write_dump
from fr_agent.errors import DumpError
from fr_agent.model import SETUP_RECORDER, Call, Frame, Group, Record

GLOO = Group("gloo", 0, "0", "default_pg", "0-3")
P2P = Group("p2p", 0, "0", "default_pg", "0-3")
NCCL = Group("nccl2", 0, "1", "pipeline", "1-3")
CUSTOM = Group("mylib", 0, "machine0", "machine0", "0-1")
SETUP = Group(SETUP_RECORDER, 0, "0", "default_pg", "0-3")
GROUPS = {group.key: group for group in (GLOO, P2P, NCCL, CUSTOM, SETUP)}

SIZES = {"input_sizes": ((8, 2),), "input_dtypes": ("Float",)}
OUTPUTS = {"output_sizes": ((8, 2),), "output_dtypes": ("Float",)}
ALL_REDUCE = Call("all_reduce", "gloo:all_reduce", **SIZES, **OUTPUTS)


def step(rank):
    """One step's calls: every recorder, with sends down a chain of ranks."""
    calls = [(GLOO, ALL_REDUCE)]
    for group, backend in (P2P, "gloo"), (NCCL, "nccl2"):
        if rank not in group.ranks:
            continue
        own = group.ranks.index(rank)
        if own > 0:
            name = f"{backend}:recv {own}<-{own - 1}"
            calls.append((group, Call("recv", name, "recv", peer=own - 1, **OUTPUTS)))
        if rank < 3:
            name = f"{backend}:send {own}->{own + 1}"
            calls.append((group, Call("send", name, "send", peer=own + 1, **SIZES)))
    if rank in NCCL.ranks:
        calls.append((NCCL, Call("coalesced", "nccl2:coalesced", "part")))
        calls.append((NCCL, Call("barrier", "nccl2:barrier")))
    if rank == 0:
        calls.append((P2P, Call("recv", "gloo:recv 0<-?", "recv", **OUTPUTS)))
    if rank in CUSTOM.ranks:
        for op in "reduce", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "my op: 2":
            calls.append((CUSTOM, Call(op, op, **SIZES)))
        calls.append((CUSTOM, Call("all_gather", "all_gather")))
    return calls


def records_of(calls):
    records = []
    for group, call in calls:
        earlier = [record for record in records if record.group == group.key]
        seq = sum(each.kind == "collective" for each in [call, *(r.call for r in earlier)])
        records.append(
            Record(
                id=len(earlier),
                epoch=0,
                group=group.key,
                seq=seq,
                call=call,
                state="retired" if group is GLOO else "completed",
                created_ns=1000 + len(records),
                streamed=group is NCCL,
                frames=(Frame("train", "train.py", 19),),
            )
        )
    return records


def torchfrtrace(folder, calls_by_rank):
    """What the real tool prints, and the collectives that it found."""
    traces = folder / "traces"
    traces.mkdir()
    for rank, calls in calls_by_rank.items():
        setup = [(SETUP, Call("init", "init_process_group"))]
        write_dump(traces / f"trace_{rank}", records_of(setup + calls), GROUPS, rank)
    command = [Path(sys.executable).with_name("torchfrtrace"), traces, "-o", folder / "tables"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    _, tables = pickle.loads((folder / "tables").read_bytes())
    return result.stderr, [row._asdict() for row in tables.collectives]


def test_torchfrtrace_pairs_every_operation_of_a_healthy_job(tmp_path):
    output, collectives = torchfrtrace(tmp_path, {rank: step(rank) * 12 for rank in range(4)})
    assert "sequence number" not in output
    assert len(collectives) == 12 * (1 + 3 + 2 + 1 + 1 + 7)
    assert all(row["pass_check"] and not row["missing_ranks"] for row in collectives)


def test_torchfrtrace_names_the_rank_that_is_missing(tmp_path):
    calls = {rank: step(rank) * (2 if rank == 3 else 3) for rank in range(4)}
    output, collectives = torchfrtrace(tmp_path, calls)
    missing = {
        (row["collective_name"], r) for row in collectives for r in row["missing_ranks"] or ()
    }
    assert missing == {
        (name, 3)
        for name in ("gloo:all_reduce", "gloo:send 0->1", "nccl:send 0->1", "nccl:barrier")
    }
    assert "2->3 in default_pg" in output
    assert "train at train.py:19" in output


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

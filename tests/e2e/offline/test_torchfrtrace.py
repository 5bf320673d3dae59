"""Dumps that fr-agent writes, checked with PyTorch's own analyser."""

import pickle
import subprocess
import sys
from pathlib import Path

from fr_agent.dumps.write import write_dump
from fr_agent.model import Call
from tests.written_dumps import (
    GROUPS,
    SETUP,
    records_of,
    step,
)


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

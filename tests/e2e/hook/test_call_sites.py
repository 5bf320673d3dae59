"""Each record of a real job gets the line that issued it, on every back end."""

import sys

import pytest

from fr_agent.model import BACKWARD
from tests.nccl import standin
from tests.support import ROOT, wait_for

DDP_ELEMENTS = 1000


def histories(server, ranks, broadcast):
    """Once each rank's latest record is a broadcast of that size."""
    assert all(rank.poll() is None for rank in ranks), [rank.output for rank in ranks]
    for snapshot, _ in server.jobs():
        found = [p.history for rank in snapshot.ranks.values() for p in rank.progress.values()]
        last = [history.signatures[-1] for history in found if history.signatures]
        if sum(signature.startswith(f"broadcast of {broadcast} ") for signature in last) == len(
            ranks
        ):
            return snapshot.sites, found
    return None


@pytest.mark.parametrize(
    ("which", "backend"),
    [(None, "gloo"), ("newest", "gloo"), ("newest", "cpu:gloo,cuda:nccl"), ("legacy", "nccl")],
)
def test_every_record_gets_its_own_line(lab, request, which, backend):
    python = request.getfixturevalue(f"{which}_python") if which else sys.executable
    env = {}
    if "nccl" in backend:
        env = {"LD_PRELOAD": str(standin.library(python)), "CUDA_VISIBLE_DEVICES": "0,1"}
    command = [python, ROOT / "tests" / "jobs" / "sized_by_line.py", backend, lab.path]
    server = lab.serve(stall=600)
    ranks = lab.ranks(command, server.socket, env=env | {"STANDIN_SPIN": "30"})
    wait_for(lambda: histories(server, ranks, 1))
    lab.touch("read")
    sites, found = wait_for(lambda: histories(server, ranks, 2))
    lines, reductions = [], 0
    for history in found:
        ids = history.sites or [0] * len(history.seqs)
        for signature, id in zip(history.signatures, ids, strict=True):
            if signature.startswith("all_reduce of"):
                site, elements = sites.get(id), int(signature.split()[2])
                reductions += bool(site and site.op == BACKWARD and elements == DDP_ELEMENTS)
                if elements < DDP_ELEMENTS:
                    lines.append((elements, site and site.frames[0].line))
    assert len(lines) >= 2 * 12
    assert [pair for pair in lines if pair[0] != pair[1]] == []
    assert reductions == 2 * 3

"""Ranks raise, die, leave, or run into the group's timeout."""

import os
import signal
import sys

import torch
import torch.distributed as dist

from .missing import missing, missing_barrier, missing_slowly
from .truth import NETWORK, RANKS, STALL_AFTER, case, missing_rank
from .work import compute, fault_begins, next_batch, steps

SHORT_GOODBYE = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}  # else a timeout lingers a minute


@case("exception", culprits=(1,), mentions=("bad batch",), ends=True)
def raises(rank):
    steps(20)
    if rank == 1:
        fault_begins()
        raise ValueError("bad batch")
    steps(20)


@case("exception", "rank_died", culprits=(1,), mentions=("device-side assert",), ends=True)
def device_assert(rank):
    steps(20)
    if rank == 1:
        fault_begins()
        false = torch.tensor(False).cuda()
        compute(0.2)
        torch._assert_async(false)
    steps(20)


@case("rank_died", name="killed", culprits=(1,), ends=True, env=NETWORK)
@case("rank_died", name="killed_within_a_node", culprits=(1,), ends=True)
def is_killed(rank):
    steps(20)
    if rank == 1:
        fault_begins()
        os.kill(os.getpid(), signal.SIGKILL)
    steps(20)


@case("rank_died", "missing_rank", culprits=(1,))
def leaves_early(rank):
    steps(20)
    if rank == 1:
        fault_begins()
        dist.destroy_process_group()
        sys.exit()
    steps(20)


def checks_its_result(rank):
    """An aborted collective leaves garbage, at which the job's own check raises."""
    for step in range(40):
        if (rank, step) == (1, 20):
            next_batch()
        total = torch.tensor([1.0]).cuda()
        dist.all_reduce(total)
        if total.item() != RANKS:
            raise ValueError("the loss is wrong")


# Nobody stops the hang, so the group's timeout does.
for name, run, env in (
    ("watchdog", missing, SHORT_GOODBYE),
    ("watchdog_default", missing, {}),
    ("watchdog_no_cleanup", missing, SHORT_GOODBYE | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}),
    ("watchdog_garbage", checks_its_result, SHORT_GOODBYE),
    ("watchdog_slowly", missing_slowly, SHORT_GOODBYE),
    ("watchdog_barrier", missing_barrier, SHORT_GOODBYE),
    ("watchdog_network", missing, SHORT_GOODBYE | NETWORK),
):
    missing_rank(name=name, timeout=3 * STALL_AFTER, ends=True, env=env)(run)

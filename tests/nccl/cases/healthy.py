"""Jobs without a fault, many of which look as if they had one."""

import os
import time

import torch
import torch.distributed as dist

from .truth import BLOCKING, FULL_SPIN, RANKS, STALL_AFTER, UNCACHED, case
from .work import (
    compute,
    filled,
    holds,
    in_thread,
    pipeline,
    ring,
    scratch,
    side_channel,
    steps,
    tensor,
    training,
)

SLOW_INIT = FULL_SPIN | {"STANDIN_INIT_MS": str(1000 * (STALL_AFTER + 4))}
RACY = {"FR_AGENT_STREAM_LEGACY_NCCL": "1", "STANDIN_QUERY_US": "200"}


@case()
def healthy(rank):
    total = torch.tensor([rank + 1.0]).cuda()
    dist.all_reduce(total)
    assert total.item() == 6
    for _ in range(40):
        steps(3)
        dist.broadcast(tensor(), 0)
        dist.all_gather_into_tensor(tensor(3072), tensor())
        dist.reduce_scatter_tensor(tensor(), tensor(3072))
        dist.all_to_all_single(tensor(3072), tensor(3072))


@case()
def ddp(rank):
    list(training(200))


@case()
def fsdp(rank):
    list(training(100, sharded=True))


@case(name="slow_init", may_warn=True, env=SLOW_INIT)
@case(name="slow_init_eager", may_warn=True, env=SLOW_INIT, eager=True)
def starts_slowly(rank):
    """Every rank is on time, and NCCL takes longer than stall_after to make the communicator."""
    steps(20)


@case()
def p2p(rank):
    steps(1)
    pipeline(rank, 60)
    ring(rank, 60)
    time.sleep(STALL_AFTER + 3)  # with nothing but finished transfers behind it


@case(eager=True)
def eager_split(rank):
    pair = dist.new_group([0, 1])
    for _ in range(60):
        steps(1)
        if rank < 2:
            steps(1, pair, pause=0)


@case()
@case(name="idle_blocking_wait", env=BLOCKING)
@case(name="idle_blocking_wait_uncached", env=BLOCKING | UNCACHED)
def idle(rank):
    steps(20)
    dist.all_reduce(tensor(), async_op=True)  # finishes, though nobody waits for it
    time.sleep(STALL_AFTER + 3)


@case(env=BLOCKING)
def healthy_blocking_wait(rank):
    for _ in range(20 * (STALL_AFTER + 6)):
        compute(0.05)
        steps(1, pause=0)


@case()
def destroy(rank):
    steps(20)
    dist.destroy_process_group()
    time.sleep(STALL_AFTER + 2)
    store = dist.FileStore(str(scratch("store")), RANKS)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS)
    steps(20)


@case()
def gpu_bound(rank):
    """The CPU queues many seconds of work at once, and then waits for it."""
    steps(5)
    for _ in range(10 * (STALL_AFTER + 5)):
        compute(0.1)
        dist.all_reduce(tensor())
    torch.cuda.synchronize()


@case(may_warn=True)
def checkpoint(rank):
    """One rank works while the others spin in a barrier."""
    steps(20)
    until = time.time() + STALL_AFTER + 4
    while rank == 0 and time.time() < until:
        sum(range(100_000))
        time.sleep(0.002)
    dist.barrier()


def evaluate():
    for _ in range(10 * (STALL_AFTER + 5)):
        compute(0.1)
        tensor()[0].item()


@case(may_warn=True, env=FULL_SPIN)
def evaluates_alone(rank):
    """As in frozen_sync, a rank spins in one line with a busy stream. But its GPU advances."""
    steps(20)
    if rank == 0:
        evaluate()
    dist.barrier()


@case(may_warn=True, env=FULL_SPIN)
def evaluates_in_thread(rank):
    """The main thread stands still beside a busy stream, as it only waits for another thread."""
    steps(20)
    if rank == 0:
        in_thread(evaluate)
    dist.barrier()


@case(name="dump_race", env=RACY)
@case(name="dump_race_uncached", env=RACY | UNCACHED)
def busy(rank):
    """Work is retired all the time, while dumps query its events."""
    for _ in range(25):
        for _ in range(200):
            dist.all_reduce(tensor())
        steps(1, pause=0.1)


@case(eager=True)
def right_results(rank):
    for value in range(200):
        time.sleep(0.02)
        total = filled(value + rank)
        dist.all_reduce(total)
        assert holds(total, RANKS * value + sum(range(RANKS)))
    os.write(1, f"rank {rank} has the right results\n".encode())


@case()
def one_reads_the_loss(rank):
    """The other hosts run far ahead of rank 0's, but every GPU is equally busy."""
    steps(5)
    for _ in range(200):
        compute(0.05)
        loss = tensor()
        dist.all_reduce(loss)
        if rank == 0:
            loss[0].item()


@case()
def early_irecv(rank):
    """A receive is pending for longer than stall_after, while every rank trains on."""
    group, message = side_channel(rank), filled(rank)
    posted = dist.irecv(message, 0, group) if rank == 1 else None
    steps(20 * (STALL_AFTER + 4), pause=0.05)
    if rank == 0:
        dist.send(message, 1, group)
    if rank == 1:
        posted.wait()
        assert holds(message, 0)


def devices_with_a_context():
    return [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]


@case(uses_cuda=False)
def no_cuda(rank):
    """Only PyTorch may make a context, and it does so only to make a communicator at once."""
    time.sleep(STALL_AFTER + 2)
    bound = dist.group.WORLD.bound_device_id
    assert devices_with_a_context() == ([] if bound is None else [bound.index])

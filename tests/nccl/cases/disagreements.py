"""Ranks disagree on an operation, or on the order of two."""

import torch.distributed as dist

from .truth import RANKS, case
from .work import fault_begins, steps, tensor


@case("mismatch", culprits=(1,))
def mismatch(rank):
    steps(20)
    fault_begins()
    dist.all_reduce(tensor(2048 if rank == 1 else 1024))
    steps(20)


@case("deadlock", culprits=(1,))
def deadlock(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups * 10:
        steps(1, group)
    fault_begins()
    for group in groups[:: -1 if rank == 1 else 1]:
        dist.all_reduce(tensor(), group=group)
    steps(20)


def cycle(rank, first):
    x, after, before = tensor(1 << 26), (rank + 1) % RANKS, (rank - 1) % RANKS
    send, recv = lambda: dist.send(x, after), lambda: dist.recv(x, before)
    steps(20)
    for call in (send, recv) if rank == 0 else (recv, send):  # a good order makes the connections
        call()
    steps(1)
    fault_begins()
    for call in (send, recv) if first == "send" else (recv, send):
        call()
    x[0].item()


@case("deadlock", culprits=(0, 1, 2), unprovable=True)
def deadlock_p2p(rank):
    """Every rank sends 256 MB, too much to buffer, before it receives."""
    cycle(rank, "send")


@case("deadlock", culprits=(0, 1, 2), unprovable=True)
def deadlock_recv(rank):
    cycle(rank, "recv")

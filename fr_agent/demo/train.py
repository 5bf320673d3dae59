"""The training script of `fr-agent demo`. It knows nothing of fr-agent."""

import ctypes
import queue
import sys
import time

FAULTS = {
    "hang": "rank 2 waits for a batch that never comes",
    "mismatch": "rank 0 alone gathers a checkpoint",
    "exception": "rank 3 meets a bad label",
    "segfault": "rank 1 crashes in native code",
    "straggler": "rank 3 is slow",
}


def next_batch(rank: int, step: int, fault: str) -> None:
    time.sleep(0.05 if (fault, rank) == ("straggler", 3) else 0.01)
    if (fault, rank, step) == ("hang", 2, 30):
        queue.Queue[None]().get()
    if (fault, rank, step) == ("exception", 3, 30):
        raise ValueError("label 1001 is out of range")
    if (fault, rank, step) == ("segfault", 1, 30):
        ctypes.string_at(8)


def train(fault: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for step in range(200):
        next_batch(rank, step, fault)
        if (fault, rank, step) == ("mismatch", 0, 30):
            dist.all_gather([torch.zeros(8) for _ in range(4)], torch.ones(8))
        dist.all_reduce(torch.ones(1024))
    dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1])

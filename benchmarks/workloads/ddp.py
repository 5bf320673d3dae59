"""Trains a small network with DistributedDataParallel on Gloo, as many steps as each line asks."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

WIDTH = 512
STEP_SECONDS = 0.07
RING = 2000


def main(store: str, batch: int = 0) -> dict[str, float]:
    """Without a `batch`, it first finds the one that makes a step take STEP_SECONDS."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    layers = [m for _ in range(6) for m in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    # A long job's ring is full, which makes each dump as dear as it gets.
    for _ in range(RING):
        dist.all_reduce(torch.zeros(1))
    # This pins the calling thread only: the hook's threads and the daemon may use the last core.
    cores = sorted(os.sched_getaffinity(0))
    cores = cores[:-1] or cores
    os.sched_setaffinity(0, {cores[rank % len(cores)]})

    def step_seconds(data: torch.Tensor, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - began) / count

    step_seconds(torch.randn(batch or 128, WIDTH), 5)
    if not batch:
        batch = 128
        for _ in range(4):
            seconds = step_seconds(torch.randn(batch, WIDTH), 4)
            scaled = torch.tensor(max(int(batch * STEP_SECONDS / seconds), 1))
            dist.broadcast(scaled, 0)
            batch = int(scaled)
    data = torch.randn(batch, WIDTH)
    for line in sys.stdin:
        began = time.thread_time()
        step_seconds(data, int(line))
        print(time.thread_time() - began, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    return {"batch": batch, "ring": RING}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

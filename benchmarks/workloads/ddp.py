"""Trains a small network with DistributedDataParallel on Gloo, and times its steps."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

WIDTH = 512
STEP_SECONDS = 0.07
RING = 2000


def main(store: str, steps: int, batch: int = 0) -> dict[str, float]:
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

    def step_seconds(size: int, count: int) -> float:
        data = torch.randn(size, WIDTH)
        began = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - began) / count

    step_seconds(batch or 128, 5)
    if not batch:
        batch = 128
        for _ in range(4):
            scaled = torch.tensor(max(int(batch * STEP_SECONDS / step_seconds(batch, 4)), 1))
            dist.broadcast(scaled, 0)
            batch = int(scaled)
    began = time.thread_time()
    seconds = step_seconds(batch, steps)
    running = (time.thread_time() - began) / steps
    dist.barrier()
    dist.destroy_process_group()
    return {"batch": batch, "step_seconds": seconds, "off_cpu_seconds": seconds - running}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

"""One rank of an NCCL job: `nccl_job.py healthy|stall|graph`. It checks every result."""

import os
import sys
import time

import torch
import torch.distributed as dist


def step(rank, world, value):
    tensor = torch.full((1 << 20,), float(value + rank), device="cuda")
    dist.all_reduce(tensor)
    assert torch.all(tensor == world * value + sum(range(world))).item()


def healthy(rank, world):
    for value in range(200):
        step(rank, world, value)
        time.sleep(0.02)


def stall(rank, world):
    for value in range(20):
        if rank == 1 and value == 10:
            time.sleep(600)
        step(rank, world, value)


def graph(rank, world):
    source = torch.zeros(1024, device="cuda")
    for round_ in range(3):
        # This warms NCCL up, and leaves the hook fresh entries to read during the capture.
        for value in range(20):
            step(rank, world, value)
        torch.cuda.synchronize()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            result = source * 2
            for _ in range(2):
                dist.all_reduce(result)
                time.sleep(1)  # keeps the capture open across several of the hook's reads
        for value in range(round_, round_ + 5):
            source.fill_(value + rank)
            captured.replay()
            assert torch.all(result == 2 * world * (world * value + sum(range(world)))).item()
        del captured  # NCCL does not destroy a communicator while a graph refers to it


if __name__ == "__main__":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, world = dist.get_rank(), dist.get_world_size()
    {"healthy": healthy, "stall": stall, "graph": graph}[sys.argv[1]](rank, world)
    dist.destroy_process_group()
    print(f"rank {rank} has the right results\n", end="", flush=True)

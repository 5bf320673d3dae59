"""One rank of a job that forks new loader workers in every epoch: `loader_job.py EPOCHS`."""

import json
import os
import sys

import torch
import torch.distributed as dist

_ITEMS = 8


def usage() -> dict[str, int]:
    spool = os.environ["FR_AGENT_SOCKET"] + ".spool"
    places = {"descriptors": "/proc/self/fd", "threads": "/proc/self/task", "spool files": spool}
    return {name: len(os.listdir(path)) for name, path in places.items()}


def main(epochs: int) -> None:
    dist.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(
        range(_ITEMS), batch_size=4, num_workers=1, multiprocessing_context="fork"
    )
    samples = []
    for _ in range(epochs):
        total = sum(batch.sum() for batch in loader)
        dist.all_reduce(total)
        if total != sum(range(_ITEMS)) * dist.get_world_size():
            raise RuntimeError(f"the epoch's items add up to {total}")
        samples.append(usage())
    os.write(1, f"{json.dumps(samples)}\n".encode())  # one write, as the ranks share a file
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))

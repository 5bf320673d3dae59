"""One rank with a full Flight Recorder ring, which pauses after every burst of collectives."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.workloads import cost

BURST, GAP_SECONDS = 50, 0.7


def main(store: str, bursts: int, windows: int, nccl: bool) -> dict[str, object]:
    dist.init_process_group("nccl" if nccl else "gloo", init_method=store, rank=0, world_size=1)
    tensor = torch.zeros(16).to("cuda" if nccl else "cpu")
    for _ in range(int(os.environ["TORCH_FR_BUFFER_SIZE"])):
        dist.all_reduce(tensor)
    tensor.cpu()
    time.sleep(1)

    def train() -> None:
        for _ in range(bursts):
            for _ in range(BURST):
                dist.all_reduce(tensor)
            time.sleep(GAP_SECONDS)

    costs = [cost(train) for _ in range(windows)]
    with open("/proc/self/status") as status:
        (peak,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
    dist.destroy_process_group()
    return {"costs": costs, "megabytes": peak * 1024 / 1e6}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

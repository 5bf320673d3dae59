"""The CPU time of one reading of Flight Recorder's counters, beside groups with many members."""

import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from fr_agent.hook.adapters.pytorch import recorders

GROUPS, MEMBERS = 4, 16_384
_READINGS = 50


def _wide_group(number: int) -> object:
    """Only this rank is in it, but Flight Recorder is told of many members."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(interface="lo")]
    options.global_ranks_in_group, options.group_name = list(range(MEMBERS)), f"wide{number}"
    group = gloo(dist.HashStore(), 0, 1, options)
    group.allreduce([torch.zeros(1)]).wait()
    return group


def main(store: str) -> dict[str, object]:
    groups = [_wide_group(number) for number in range(GROUPS)]
    recorder, seconds = recorders.FlightRecorder(torch, "gloo"), []
    for _ in range(_READINGS):
        time.sleep(0.02)
        began = time.thread_time()
        counters = recorder.counters()
        seconds.append(time.thread_time() - began)
    return {"seconds": seconds, "complete": len(counters) == len(groups)}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

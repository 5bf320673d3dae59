"""One Gloo rank that issues 500 small collectives a second, with a full Flight Recorder ring."""

import json
import os
import pickle
import sys
import threading
import time

import torch
import torch.distributed as dist

from benchmarks.rig import peak_megabytes
from benchmarks.workloads import cost

RATE = 500
POLL_SECONDS = 0.25
_BURST, _WARM_UP = 1250, 750  # together they fill the ring
_SETTLE_SECONDS = 1.0  # for the dump that follows the last collective


def _issue(count: int, spin: bool) -> list[float]:
    """For each collective, the longest time between two of the loop's readings of the clock."""
    tensor, pauses = torch.zeros(16), []
    due = last = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(tensor)
        due, longest = max(due + 1 / RATE, last), 0.0
        if not spin:
            time.sleep(max(due - time.perf_counter(), 0))
        while True:
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
            if now >= due:
                break
        pauses.append(longest)
    return pauses


def _poll(stop: threading.Event) -> None:
    while not stop.wait(POLL_SECONDS):
        pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))


def main(
    store: str, seconds: float, spin: bool = False, poll: bool = False, idle_seconds: float = 0
) -> dict[str, object]:
    dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    for _ in range(_BURST):
        dist.all_reduce(torch.zeros(16))
    _issue(_WARM_UP, spin)
    stop = threading.Event()
    poller = threading.Thread(target=_poll, args=(stop,))
    if poll:
        poller.start()
    count = int(seconds * RATE)
    pauses: list[float] = []
    busy = cost(lambda: pauses.extend(_issue(count, spin)))
    stop.set()
    if poll:
        poller.join()
    result: dict[str, object] = {"busy": busy, "rate": count / busy["seconds"], "pauses": pauses}
    if idle_seconds:
        time.sleep(_SETTLE_SECONDS)
        result["idle"] = cost(lambda: time.sleep(idle_seconds))
    result |= {"issued": _BURST + _WARM_UP + count, "megabytes": peak_megabytes(os.getpid())}
    dist.destroy_process_group()
    return result


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

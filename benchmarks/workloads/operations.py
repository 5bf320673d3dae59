"""Records operations through the public Recorder, in timed batches."""

import json
import sys
import time

from benchmarks.workloads import hook_cpu_seconds
from fr_agent.hook import Recorder

BATCH = 500
_SETTLE_SECONDS = 0.5  # the reporter connects, or sends what is left


def main(store: str, seconds: float, rate: float) -> dict[str, object]:
    group = Recorder(rank=0, world_size=1).group("world", ranks=[0])
    time.sleep(_SETTLE_SECONDS)
    batches, before = [], hook_cpu_seconds()
    for _ in range(int(seconds * rate / BATCH)):
        began = time.perf_counter()
        for _ in range(BATCH):
            operation = group.record("all_reduce", sizes=[[1024]], dtype="float32")
            operation.started()
            operation.completed()
        batches.append(time.perf_counter() - began)
        time.sleep(max(BATCH / rate - batches[-1], 0))
    time.sleep(_SETTLE_SECONDS)
    issued = len(batches) * BATCH
    return {
        "issued": issued,
        "caller_us": sum(batches) / issued * 1e6,
        "reporter_us": (hook_cpu_seconds() - before) / issued * 1e6,
    }


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))

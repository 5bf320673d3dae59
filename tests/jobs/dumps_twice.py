"""Two ranks, of which the first saves the hook's dump beside PyTorch's at each stage."""

import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fr_agent.hook import flight, native

SCRATCH, RANK, BACKEND = Path(os.environ["SCRATCH"]), int(os.environ["RANK"]), sys.argv[1]
DEVICE = f"cuda:{RANK}" if BACKEND == "nccl" else "cpu"
stages = {}


def ones(*size, dtype=torch.float32):
    return torch.ones(size, dtype=dtype).to(DEVICE)


def states(data):
    dump = pickle.loads(data)
    return dump["pg_status"], [(e["state"], e["retired"]) for e in dump.get("entries", ())]


def keep(name, afresh=False):
    """Once PyTorch's watchdog has nothing more to discover."""
    if RANK:
        return
    before = None
    while states(whole := recorder._entries(True, False, False)) != before:
        before = states(whole)
        time.sleep(0.25)
    stages[name] = recorder.entries(afresh), whole, recorder.counters()


def alone(count):
    for _ in range(count * (not RANK)):
        dist.all_reduce(small, group=own)


if BACKEND == "nccl":
    torch.cuda.set_device(RANK)
dist.init_process_group(BACKEND)
own, late = dist.new_group([0]), dist.new_group(group_desc="a group with a long description")
small = ones(4)
dist.all_reduce(small, group=late)
native.load()
backend = dist.group.WORLD._get_backend(torch.device(DEVICE)).name().lower()
recorders = [flight.FlightRecorder(torch, name) for name in flight.recorder_names(torch, {backend})]
(recorder,) = [each for each in recorders if each.counters()]
assert recorder.reads_in_place

dist.all_reduce(ones(2, 3, 4, 5, 1, 1, 1, 1, 2, dtype=torch.bfloat16))
dist.broadcast(ones(70_000, dtype=torch.int64), 0)
dist.all_gather([ones(3), ones(3)], ones(3))
dist.all_reduce(torch.tensor(1.0).to(DEVICE))
transfers = [dist.P2POp(op, ones(8), 1 - RANK) for op in (dist.isend, dist.irecv)]
for work in dist.batch_isend_irecv(transfers[:: 1 - 2 * RANK]):
    work.wait()
alone(1)
keep("begun")

while RANK and not (SCRATCH / "go").exists():
    time.sleep(0.05)
work = dist.all_reduce(ones(4), group=late, async_op=True)
alone(10)
keep("pending")
alone(4200)
keep("left behind")
small.cpu()
alone(1)  # only now does nccl2 notice that the earlier ones have ended
keep("caught up")
alone(3)
keep("few")
keep("afresh", afresh=True)
(SCRATCH / "go").touch()
work.wait()
small.cpu()
dist.all_reduce(small, group=late)
small.cpu()
keep("finished")
alone(400)
keep("wrapped")
if recorder.resettable and not RANK:
    bindings = torch._C._distributed_c10d
    if recorder.name == flight.LEGACY_NCCL:
        bindings._reset_fr_recording_nccl()
    else:
        bindings._reset_fr_trace(backend=recorder.name)
    alone(5)
    keep("reset")
if not RANK:
    (SCRATCH / "stages").write_bytes(pickle.dumps(stages))
dist.barrier()
dist.destroy_process_group()

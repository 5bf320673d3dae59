"""Two ranks, of which the first saves the hook's dump beside PyTorch's at each stage."""

import os
import pickle
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from fr_agent.hook.adapters.pytorch import recorders

SCRATCH, RANK, BACKEND = Path(os.environ["SCRATCH"]), int(os.environ["RANK"]), sys.argv[1]
DEVICE = f"cuda:{RANK}" if BACKEND == "nccl" else "cpu"
stages = {}


def ones(*size, dtype=torch.float32):
    return torch.ones(size, dtype=dtype).to(DEVICE)


def states():
    dump = pickle.loads(recorder._entries(True, False, False))
    entries = dump.get("entries", ())
    if recorder.name == recorders.LEGACY_NCCL:  # the members of its batches never retire
        entries = [e for e in entries if not e["is_p2p"]]
    return dump["pg_status"], [e["state"] for e in entries if not e["retired"]]


def keep(name, held=0, full=False):
    """Once PyTorch has noticed the end of all but `held` operations, and nothing else changes."""
    if RANK:
        return
    before = None
    while (now := states()) != before or len(now[1]) > held:
        before = now
        time.sleep(0.1)
    ours, in_place = recorder.entries(full)
    assert in_place
    stages[name] = ours, recorder._entries(True, False, False), recorder.counters()


def alone(count):
    for _ in range(count * (not RANK)):
        dist.all_reduce(small, group=own)


if BACKEND == "nccl":
    torch.cuda.set_device(RANK)
dist.init_process_group(BACKEND)
own, late = dist.new_group([0]), dist.new_group(group_desc="a group with a long description")
small = ones(4)
dist.all_reduce(small, group=late)
backend = dist.group.WORLD._get_backend(torch.device(DEVICE)).name().lower()
found = [
    recorders.FlightRecorder(torch, name) for name in recorders.recorder_names(torch, {backend})
]
(recorder,) = [each for each in found if each.counters()]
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
keep("pending", held=1)
alone(4200)
keep("left behind", held=1)
small.cpu()
alone(1)
keep("caught up", held=1)
alone(3)
keep("few", held=1)
keep("full", held=1, full=True)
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
    if recorder.name == recorders.LEGACY_NCCL:
        bindings._reset_fr_recording_nccl()
    else:
        bindings._reset_fr_trace(backend=recorder.name)
    alone(5)
    keep("reset")
if not RANK:
    (SCRATCH / "stages").write_bytes(pickle.dumps(stages))
dist.barrier()
dist.destroy_process_group()

"""One rank that reads its ring while other threads fill, wrap and reset it.

It prints what it saw. Then it reads with an offset that is wrong, which the sanitizer must catch.
"""

import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from fr_agent.hook.adapters.pytorch import read_ring, recorders, ring_layout

BACKEND = sys.argv[1]
DEVICE = "cuda:0" if BACKEND == "nccl" else "cpu"
OPERATIONS = 500  # of each writer
DUMPS = Path(os.environ["SCRATCH"])


def write(group, depth):
    """Many dimensions and tensors put an entry's sizes on the heap, which overwriting it frees."""
    for step in range(OPERATIONS):
        tensor = torch.ones([1] * (step % depth) + [1 + step % 7]).to(DEVICE)
        if step % 3 or BACKEND == "nccl":
            dist.all_reduce(tensor, group=group)
        else:
            group.allreduce_coalesced([tensor.clone() for _ in range(step % 11 + 1)]).wait()
        if recorder.resettable and depth == 3 and step % 100 == 50:
            torch._C._distributed_c10d._reset_fr_trace(backend=recorder.name)


def read_as_at_a_signal():
    while any(writer.is_alive() for writer in writers):
        recorder._ring.dump(2)  # LAST
        recorder.counters()


def with_offset(member, offset):
    """A second reader of the same ring, which takes this member of an entry to lie elsewhere."""
    layout = ring_layout.read(f"{torch.__path__[0]}/include")
    names = [*ring_layout._RECORDER.split(), "size", *(f".{n}" for n in ring_layout._ENTRY.split())]
    right = dict(zip(names, layout.offsets, strict=True))
    layout.offsets[:] = (right | {f".{member}": right[offset]}).values()
    reader = recorders.FlightRecorder(torch, recorder.name)
    layout.offsets[:] = right.values()
    assert reader.reads_in_place
    return reader


if BACKEND == "nccl":
    torch.cuda.set_device(0)
dist.init_process_group(BACKEND, store=dist.HashStore(), rank=0, world_size=1)
groups = [dist.new_group(group_desc="a description that is on the heap " * n) for n in (1, 2, 3)]
for each in groups:
    dist.all_reduce(torch.ones(1).to(DEVICE), group=each)
recorder = recorders.FlightRecorder(torch, BACKEND)
writers = [threading.Thread(target=write, args=a) for a in zip(groups, (3, 9, 20), strict=True)]
threads = [*writers, threading.Thread(target=read_as_at_a_signal)]
for thread in threads:
    thread.start()
count = 0
while any(thread.is_alive() for thread in threads):
    if recorder._legacy:
        recorders.devices.bind_thread()
    if data := recorder._ring.dump(read_ring.CHANGES if count % 5 else read_ring.FULL):
        (DUMPS / f"dump-{count:06}").write_bytes(data)
        count += 1

reason = read_ring.adapter.state()[1]
misled, overrunning = with_offset("id", ".timeout_ms"), with_offset("op_id", "size")
seen = {
    "reason": reason,
    "misled": [misled.entries().in_place, misled.reads_in_place or read_ring.adapter.state()[1]],
}
print(json.dumps(seen), flush=True)
overrunning._ring.dump(read_ring.FULL)  # just past the last entry

"""Two ranks whose all_reduce has as many elements as the number of its line.

Between those calls comes everything that moves a back end's count apart from Flight Recorder's.
"""

import contextlib
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from listening import listen

backend, scratch = sys.argv[1:]
rank, device = int(os.environ["RANK"]), "cuda" if "nccl" in backend else "cpu"
slow = []


def here(device=device):
    return torch.zeros(sys._getframe(1).f_lineno).to(device)


def begin(name):
    store = dist.FileStore(f"{scratch}/{name}", 2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2)
    # It runs after the hook has noted the call, as a wait inside PyTorch would.
    listen(dist.group.WORLD, lambda _: lambda: slow and time.sleep(slow.pop()))
    dist.all_reduce(here())


def twice():
    dist.all_reduce(here())
    slow.append(0.3 * ("," not in backend or torch.__version__ >= "2.15"))
    dist.all_reduce(here())


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1000).to(device))

    def forward(self, x):
        return x * self.weight


if device == "cuda":
    torch.cuda.set_device(rank)
begin("first")
dist.destroy_process_group()
begin("second")

(dist.recv if rank else dist.send)(here(), 1 - rank)
slow.append(0.3 * ("," not in backend))
dist.all_reduce(here())
transfers = [dist.P2POp(dist.isend, here(), 1 - rank), dist.P2POp(dist.irecv, here(), 1 - rank)]
[work.wait() for work in dist.batch_isend_irecv(transfers)]
twice()

with dist._coalescing_manager(device=torch.device("cuda", rank) if device == "cuda" else None):
    dist.all_reduce(torch.zeros(1000).to(device))
    dist.all_reduce(torch.zeros(1000).to(device))
dist.reduce_scatter(torch.zeros(2000).to(device), [torch.zeros(2000).to(device)] * 2)
if "gloo" in backend:
    dist.monitored_barrier()
    dist.all_reduce(here("cpu"))
with contextlib.suppress(TypeError):
    dist.group.WORLD.allreduce("no tensor")
twice()

if device == "cuda":
    captured = here()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(captured)
    del graph
    twice()

model = torch.nn.parallel.DistributedDataParallel(Scale())
for _ in range(3):
    model(torch.zeros(1000).to(device)).backward(torch.zeros(1000).to(device))
    dist.all_reduce(here())


def on_a_thread():
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.all_reduce(here())


thread = threading.Thread(target=on_a_thread)
thread.start()
thread.join()

dist.broadcast(torch.zeros(1).to(device), 0)
while not os.path.exists(f"{scratch}/read"):
    time.sleep(0.05)
for reset in ("_reset_fr_trace", "_reset_fr_recording_nccl"):
    getattr(torch._C._distributed_c10d, reset, int)()
twice()
dist.broadcast(torch.zeros(2).to(device), 0)
threading.Event().wait()

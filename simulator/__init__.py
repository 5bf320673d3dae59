"""Seeded simulations of NCCL and Gloo jobs, for the tests and the benchmarks.

`engine` plays a job, `recorder` and `hook` tell what its ranks would report, `replay` gives that to
the daemon's own code, and `scoring` compares the findings with the truth. The behaviour follows
PyTorch's sources, real dumps, and its NCCL back ends run without a GPU.
"""

from simulator.faults import FAULTS, Case, faulty
from simulator.healthy_runs import LOOKALIKES, HealthyRun, healthy
from simulator.pickling import torch_pickle
from simulator.scale import LargeJob, large

__all__ = [
    "FAULTS",
    "LOOKALIKES",
    "Case",
    "HealthyRun",
    "LargeJob",
    "faulty",
    "healthy",
    "large",
    "torch_pickle",
]

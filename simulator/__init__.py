"""Seeded simulations of NCCL jobs, as their Flight Recorders would show them.

The behaviour follows PyTorch's sources and real dumps. None of it has been checked on a GPU.
"""

from simulator.faults import AMBIGUITIES, FAULTS, Case, ambiguous, faulty
from simulator.live import LOOKALIKES, LiveRun, Reading, Straggler, healthy
from simulator.pickling import torch_pickle
from simulator.recorder import START_NS
from simulator.scale import LargeJob, large

__all__ = [
    "AMBIGUITIES",
    "FAULTS",
    "LOOKALIKES",
    "START_NS",
    "Case",
    "LargeJob",
    "LiveRun",
    "Reading",
    "Straggler",
    "ambiguous",
    "faulty",
    "healthy",
    "large",
    "torch_pickle",
]

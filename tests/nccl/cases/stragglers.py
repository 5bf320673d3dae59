"""One rank's host or GPU is slower than the others."""

import time

from .truth import TIMING, case
from .work import compute, fault_begins, steps, training

SLOW_LINKS = {"STANDIN_LATENCY_US": "5000"}


def slow_rank(**truth):
    return case("straggler", severity="warning", culprits=(1,), ends=True, **truth)


@slow_rank(env=SLOW_LINKS)
def straggler(rank):
    steps(5)
    fault_begins()
    steps(150, pause=0.08 if rank == 1 else 0.02)


@slow_rank(name="straggler_gpu")
@slow_rank(name="straggler_gpu_timing", env=TIMING)
def slow_gpu(rank):
    steps(5)
    fault_begins()
    for _ in range(150):
        compute(0.08 if rank == 1 else 0.02)
        steps(1, pause=0)


@slow_rank(env=SLOW_LINKS)
def straggler_ddp(rank):
    for step in training(150):
        if step == 5:
            fault_begins()
        if step >= 5 and rank == 1:
            time.sleep(0.06)

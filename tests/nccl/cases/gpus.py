"""Hangs with the GPU sampler on. Rank 1 is the culprit, and the others' GPUs spin in NCCL."""

from .frozen import frozen_sync
from .missing import missing
from .truth import FULL_SPIN, STALL_AFTER, case, missing_rank
from .work import compute, fault_begins, steps, tensor


def culprit_reads(state):
    return {"sampled": True, "readings": ("spinning", state, "spinning")}


missing_rank(name="gpu_named", waiting=(0, 2), sampled=True)(missing)
missing_rank(name="gpu_idle", waiting=(0, 2), **culprit_reads("idle"))(missing)

FALLEN_OFF_THE_BUS = {"xid": 79, "mentions": ("Xid 79",), **culprit_reads("idle")}
case("gpu_fault", name="gpu_xid", culprits=(1,), waiting=(0, 2), **FALLEN_OFF_THE_BUS)(missing)

SPINS = {"env": FULL_SPIN, **culprit_reads("spinning")}
case("missing_rank", name="gpu_spinning", culprits=(1,), **SPINS)(frozen_sync)


@case(
    "missing_rank",
    severity="warning",
    culprits=(1,),
    ends=True,
    env=FULL_SPIN,
    **culprit_reads("computing"),
)
def gpu_computing(rank):
    """Until its long kernel ends, only NVML tells this from gpu_spinning."""
    steps(20)
    if rank == 1:
        fault_begins()
        compute(STALL_AFTER + 6)
        tensor()[0].item()
    steps(20)

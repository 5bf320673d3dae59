"""One rank's GPU never finishes a kernel."""

from .truth import FULL_SPIN, TIMING, case
from .work import FOREVER, compute, fault_begins, ring, steps, tensor


@case("stuck_collective", "missing_rank", name="frozen", culprits=(1,), unprovable=True)
@case("missing_rank", name="frozen_timing", culprits=(1,), env=TIMING | FULL_SPIN)
def frozen_behind_a_collective(rank):
    steps(20)
    if rank == 1:
        fault_begins()
        compute(FOREVER)
    steps(20)


@case("missing_rank", culprits=(1,), env=FULL_SPIN)
def frozen_sync(rank):
    """It reads a result before the next collective, and so spins without having issued that."""
    steps(20)
    if rank == 1:
        fault_begins()
        compute(FOREVER)
        tensor()[0].item()
    steps(20)


@case("stuck_collective", "missing_rank", culprits=(1,), unprovable=True)
def frozen_batch_p2p(rank):
    """A batch's sends and receives advance together, so this ring is no deadlock."""
    steps(1)
    ring(rank, 20, size=1 << 20)
    if rank == 1:
        fault_begins()
        compute(FOREVER)
    ring(rank, 20, size=1 << 20)

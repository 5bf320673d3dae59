"""Events as a daemon gives them to its outputs."""

from fr_agent.export.output import Event
from fr_agent.gpu.xids import xid_event
from fr_agent.model import Gpu, JobState
from tests.builders import NOW, World


def gpu_fault(host, **fields):
    """A confirmed one, of rank 1 on that host."""
    gpu = Gpu("GPU-1", events=(xid_event(79, NOW - 60),))
    world = World(2).issue([0, 1]).wait([0]).set([1], host=host, gpu=gpu, **fields)
    job = JobState(world.snapshot(), world.report())
    job.report.findings[0].incident = "saved"
    return Event("confirmed", job.report.findings[0], job)

"""The UUID of the GPU that a rank uses. Without it, the daemon goes by the rank's variables."""

from __future__ import annotations

import sys

from fr_agent.hook.adapters.cuda import devices
from fr_agent.hook.core import events
from fr_agent.hook.core.adapter import Adapter
from fr_agent.hook.core.reporter import Reporter
from fr_agent.hook.core.source import Look, Source
from fr_agent.hook.transport import pb

adapter = Adapter(
    __name__,
    "Asks PyTorch for the UUID of the GPU on which the rank has a context",
    ran_on="PyTorch 2.9.1 and 2.16.0, over a stand-in for CUDA",
    misses="which GPU is the rank's, where its variables do not say",
)


class _Uuid(Source):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._hint = reporter, b""

    def examine(self, look: Look) -> bytes:
        wanted = not self._hint and not look.unchanged and self._reporter.communicates
        if wanted and (index := devices.device()) is not None:
            uuid = sys.modules["torch.cuda"]._get_device_properties(index).uuid
            self._hint = pb.Activity.gpu(pb.GpuHint.uuid(str(uuid)))
        return self._hint


@adapter.on(events.RANK)
def _begin(reporter: Reporter) -> None:
    reporter.sources.add(adapter, _Uuid(reporter))

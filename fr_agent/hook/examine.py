"""Run by `fr-agent doctor` in the job's Python: starts every adapter, and prints their states."""

import importlib
import json
from contextlib import suppress

from fr_agent.hook.adapters import ADAPTERS
from fr_agent.hook.adapters.pytorch import recorders
from fr_agent.hook.core import loader, process, states


def _examine_torch() -> dict[str, object]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    backends = {"gloo", "nccl"} if dist.is_nccl_available() else {"gloo"}
    names = sorted(recorders.recorder_names(torch, backends))
    found = [recorders.FlightRecorder(torch, name) for name in names]
    dist.destroy_process_group()
    return {
        "version": torch.__version__,
        "buffer_size": recorders.buffer_size(),
        "recorders": {r.name: {"mode": r.mode, "releases_gil": r.releases_gil} for r in found},
    }


def main() -> None:
    process.confirm(0, 1)
    for path in ADAPTERS:
        adapter = loader.load(path.rpartition(".")[2])
        for patch in adapter.patches():
            with suppress(ImportError):  # a library that is not installed needs no adapter
                importlib.import_module(patch.module)
    torch = None
    with suppress(ImportError):
        torch = _examine_torch()
    print(json.dumps({"torch": torch, "adapters": states.current()}))


if __name__ == "__main__":
    main()

"""Run by `fr-agent doctor` in the job's Python: prints what the hook would find in its PyTorch."""

import json
import os
import sys


def main() -> None:
    import torch

    sys.path.append(os.path.join(os.path.dirname(__file__), "..", ".."))
    from fr_agent.hook import flight

    backends = {"gloo", "nccl"} if torch.distributed.is_nccl_available() else {"gloo"}
    found = [
        flight.FlightRecorder(torch, n) for n in sorted(flight.recorder_names(torch, backends))
    ]
    recorders = {r.name: {"mode": r.mode, "releases_gil": r.releases_gil} for r in found}
    size = flight.buffer_size()
    print(json.dumps({"version": torch.__version__, "buffer_size": size, "recorders": recorders}))


if __name__ == "__main__":
    main()

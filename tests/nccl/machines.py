"""Where a case runs: a Python's PyTorch, over the stand-in or on GPUs."""

import json
import os
import subprocess
from dataclasses import dataclass

from tests.nccl import standin
from tests.nccl.cases.truth import RANKS

_VERSION = "from importlib.metadata import version; print(version('torch'))"
_SURVEY = """
import json, time, torch, torch.distributed as dist
count = torch.cuda.device_count() if torch.cuda.is_available() and dist.is_nccl_available() else 0
uuids, rate = [str(torch.cuda.get_device_properties(n).uuid) for n in range(count)], 0
for _ in range(2 if count else 0):  # the first round wakes the GPU up
    began = time.monotonic()
    torch.cuda._sleep(500_000_000)
    torch.cuda.synchronize()
    rate = 500_000_000 / (time.monotonic() - began)
print(json.dumps([uuids, rate]))
"""


@dataclass(frozen=True)
class Machine:
    python: str
    version: str  # PyTorch's
    uuids: tuple  # of each rank's GPU
    env: dict  # for the job alone
    real: bool = False  # it is hardware, or is taken for hardware in a rehearsal

    @property
    def preloaded(self):
        return "LD_PRELOAD" in self.env

    @property
    def backend(self):
        release = tuple(map(int, self.version.split(".")[:2]))
        return "nccl2" if release >= (2, 16) else "legacy"


def _ask(python, code, env=None):
    environment = os.environ | (env or {})
    output = subprocess.check_output([python, "-c", code], env=environment, text=True, timeout=300)
    return output.splitlines()[-1]


def _preloaded(python):
    return {
        "LD_PRELOAD": str(standin.library(python)),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(RANKS))),
        # Full spins would starve a small machine. The cases that depend on them ask for them.
        "STANDIN_SPIN": os.environ.get("STANDIN_SPIN", "30"),
    }


def survey(python, env=None):
    """Torch's UUID of each GPU, and the cycles that `torch.cuda._sleep` counts in a second."""
    return json.loads(_ask(python, _SURVEY, env))


def simulated(python):
    uuids = tuple(map(standin.uuid, range(RANKS)))
    return Machine(python, _ask(python, _VERSION), uuids, _preloaded(python))


def hardware(python, one_gpu=False, rehearse=False):
    """None without a GPU. With too few for a rank each, all ranks share the first.

    A rehearsal takes the stand-in for the hardware.
    """
    env = _preloaded(python) if rehearse else {}
    found, rate = survey(python, env)
    if not found:
        return None
    uuids = ["GPU-" + uuid.removeprefix("GPU-") for uuid in found[:RANKS]]
    env["CYCLES_PER_SECOND"] = str(rate)
    if one_gpu or len(uuids) < RANKS:
        first = (os.environ | env).get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        env |= {"ONE_GPU": "1", "CUDA_VISIBLE_DEVICES": first}
        uuids = uuids[:1] * RANKS
    return Machine(python, _ask(python, _VERSION), tuple(uuids), env, real=True)

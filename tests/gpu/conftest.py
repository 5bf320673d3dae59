import json
import os
import subprocess
import sys

import pytest

LIST_UUIDS = """
import json, torch, torch.distributed as dist
count = torch.cuda.device_count() if torch.cuda.is_available() and dist.is_nccl_available() else 0
print(json.dumps([str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]))
"""


@pytest.fixture(scope="session")
def cuda_uuids():
    """Torch's UUIDs in CUDA's order. No GPU is promised in CI, so this skips there too."""
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has no NVIDIA GPU")
    # In another process, so that the tests' own never holds a CUDA context.
    output = subprocess.check_output([sys.executable, "-c", LIST_UUIDS], text=True, timeout=300)
    return json.loads(output.splitlines()[-1]) or pytest.skip("torch has no CUDA device or no NCCL")

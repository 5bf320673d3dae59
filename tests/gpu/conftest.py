import os
import sys

import pytest

from tests.nccl import machines


@pytest.fixture(scope="session")
def gpu_python():
    """A Python with a CUDA build of torch."""
    return os.environ.get("GPU_PYTHON") or sys.executable


@pytest.fixture(scope="session")
def cuda_uuids(gpu_python):
    """Torch's UUIDs in CUDA's order. No GPU is promised in CI, so this skips there too."""
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("this machine has no NVIDIA GPU")
    return machines.survey(gpu_python)[0] or pytest.skip("torch has no CUDA device or no NCCL")

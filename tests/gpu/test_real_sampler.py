"""The sampler and the mapping against NVIDIA's own library and CUDA's own numbering."""

import os
import subprocess

import pytest

from fr_agent.gpu.monitor import GpuMonitor
from fr_agent.model import GpuHint
from tests.support import wait_for

MULTIPLY = """
import torch
a = torch.rand(8192, 8192, device="cuda")
while True:
    (a @ a).sum().item()
"""
FIRST_UUID = "import torch; print(torch.cuda.get_device_properties(0).uuid)"


@pytest.fixture
def monitor(cuda_uuids):
    monitor = GpuMonitor(0.5)
    monitor.start()
    try:
        wait_for(lambda: monitor.status()[0] == "ok", "NVML's first readings")
        if any(gpu.status == "mig" for gpu in monitor.gpus().values()):
            pytest.skip("these tests need whole GPUs, not MIG instances")
        yield monitor
    finally:
        monitor.stop()


def test_nvmls_uuids_match_torchs(monitor, cuda_uuids):
    for uuid in cuda_uuids:
        assert monitor.resolve(GpuHint(uuid=uuid)) == "GPU-" + uuid.removeprefix("GPU-")


def test_an_index_maps_to_the_gpu_that_cuda_picks(monitor, gpu_python):
    index = str(len(monitor.gpus()) - 1)
    variables = {"CUDA_VISIBLE_DEVICES": index, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    hint = GpuHint(
        visible_devices=index,
        device_order="PCI_BUS_ID",
        container_devices=os.environ.get("NVIDIA_VISIBLE_DEVICES"),
    )
    mapped = monitor.resolve(hint) or pytest.skip("indices cannot be mapped in this container")
    command = [gpu_python, "-c", FIRST_UUID]
    picked = subprocess.check_output(command, env=os.environ | variables, text=True, timeout=300)
    assert mapped.removeprefix("GPU-") == picked.split()[-1].removeprefix("GPU-")


def test_a_computing_gpu_reads_as_busy(monitor, cuda_uuids, gpu_python):
    uuid = monitor.resolve(GpuHint(uuid=cuda_uuids[0]))
    with subprocess.Popen([gpu_python, "-c", MULTIPLY]) as load:
        try:
            gpu = wait_for(lambda: (now := monitor.gpus()[uuid]).busy and now.busy > 0.8 and now)
        finally:
            load.kill()
    assert gpu.status == "ok"
    assert 0 < gpu.memory_busy <= 1
    assert 10 < gpu.power_watts < 2 * gpu.power_limit_watts
    assert 1e8 < gpu.sm_clock_hertz < 1e10
    assert gpu.pcie_bytes_per_second is not None

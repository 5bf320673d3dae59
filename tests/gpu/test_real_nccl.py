"""Real NCCL jobs under `fr-agent run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import FR_AGENT, free_port

JOB = Path(__file__).with_name("nccl_job.py")


def run(tmp_path, scenario, world, *flags, **variables):
    """The exit code, the output and the report."""
    report, log = tmp_path / "report.json", tmp_path / "output"
    command = [FR_AGENT, "run", "--report", report, *flags, "--"]
    command += [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", JOB, scenario]
    environment = os.environ | {
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
        "FR_AGENT_STATE_DIR": str(tmp_path / "state"),
        "FR_AGENT_METRICS_ADDRESS": "off",
        "FR_AGENT_PAGE_ADDRESS": "off",
        **variables,
    }
    with log.open("w") as output:
        agent = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        code = agent.wait(300)
    finally:
        agent.terminate()  # passed on to the job, which must not stay on the GPU
        agent.wait(90)
    assert report.exists(), log.read_text()
    return code, log.read_text(), json.loads(report.read_text())


@pytest.mark.parametrize(
    ("scenario", "variables"),
    [("healthy", {}), ("graph", {"FR_AGENT_STREAM_LEGACY_NCCL": "1"})],
    ids=["eager", "cuda_graph_capture"],
)
def test_a_healthy_job_is_seen_keeps_its_results_and_has_no_finding(
    cuda_uuids, tmp_path, scenario, variables
):
    world = min(2, len(cuda_uuids))
    code, output, report = run(tmp_path, scenario, world, **variables)
    assert code == 0, output
    assert output.count("has the right results") == world
    assert (report["coverage"]["world_size"], report["coverage"]["reporting"]) == (world, world)
    assert (report["findings"], report["errors"]) == ([], [])


def test_a_stalled_rank_is_named_with_its_gpu(cuda_uuids, tmp_path):
    if len(cuda_uuids) < 2:
        pytest.skip("NCCL needs a GPU for each of two ranks")
    code, output, report = run(tmp_path, "stall", 2, "--stall-after", "10", "--abort-on-hang")
    assert code == 124, output
    finding = report["findings"][0]
    assert (finding["kind"], finding["severity"]) == ("missing_rank", "critical")
    assert (finding["culprit_ranks"], finding["waiting_ranks"]) == ([1], [0])
    assert finding["evidence"]["gpus"] == ["GPU-" + cuda_uuids[1].removeprefix("GPU-")]

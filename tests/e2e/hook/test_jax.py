"""Real JAX on CPU devices."""

import os
import sys

from tests.support import ROOT, free_port, program, unavailable, wait_for

JOB = [sys.executable, str(ROOT / "tests" / "jobs" / "checked.py")]


def devices(count):
    return {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}", "JAX_PLATFORMS": "cpu"}


def test_every_devices_error_is_listed_without_a_daemon(lab):
    job = lab.start(JOB, devices(4))
    assert job.wait(120) == 1
    assert "the healthy step passed" in job.output
    first, second = job.output.partition("DeviceErrors: ")[2].split("#2")
    assert "#1, the odd one out in step (" in first
    assert "checked.py:15" in first
    assert "device 2: the local loss is bad" in first
    assert "device 0, device 1, device 3: the mean is bad" in second


def test_errors_are_reported_by_device(lab):
    report = lab.run(JOB, devices(4)).report
    found = [(g["role"], g["count"], g["where"][0].partition(" ")[2]) for g in report["errors"]]
    assert found == [("origin", 1, "device 2"), ("consequence", 3, "device 0")]


def test_errors_that_the_job_catches_only_warn(lab):
    code = f"""
import runpy
try:
    runpy.run_path({JOB[1]!r}, run_name="__main__")
except ValueError:
    pass
"""
    outcome = lab.run([sys.executable, "-c", code], devices(4))
    assert (outcome.code, outcome.verdict) == (0, [("exception", "warning", [0])])


def test_two_processes_are_one_job_with_one_origin(lab):
    if os.geteuid():
        unavailable("needs root, for a network namespace")
    server = lab.serve()
    shared = devices(2) | {
        "COORDINATOR": f"127.0.0.1:{free_port()}",
        "FR_AGENT_SOCKET": str(server.socket),
    }
    # JAX's Gloo listens on the host name's address, which here can only be loopback.
    both = 'ip link set lo up; hostname localhost; PROCESS=0 "$@" & PROCESS=1 "$@"; wait'
    job = lab.start([program("unshare"), "--net", "--uts", "sh", "-c", both, "sh", *JOB], shared)
    job.wait(120)

    def errors():
        groups = [group for _, report in server.jobs() for group in report["errors"]]
        return groups if sum(group["count"] for group in groups) >= 4 else None

    assert server.critical()["culprit_ranks"] == [1]
    found = [(group["role"], group["ranks"], group["count"]) for group in wait_for(errors)]
    assert found == [("origin", [1], 1), ("consequence", [0, 1], 3)]

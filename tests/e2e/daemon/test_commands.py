"""Settings, errors with a next step, and the daemon's life under a service manager."""

import json
import os
import re
import signal
import socket
import sys

import pytest

from tests.harness import script
from tests.support import wait_for


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["run"], 2, "For example"),
        (["run", "--abort-on-hang", "--", "true"], 2, "explicit --stall-after"),
        (["run", "--", "no-such-program"], 127, "cannot run no-such-program"),
        (["run", "--", "sh", "-c", "exit 42"], 42, "exited with code 42: read its own output"),
        (["run", "--", "sh", "-c", "kill -USR1 $$"], 128 + signal.SIGUSR1, "no rank ever joined"),
        (["status", "--socket", "/nonexistent/a.sock"], 2, "fr-agent serve"),
        (["serve", "--socket", "/proc/a.sock"], 2, "Choose a --socket"),
        (["watch"], 2, "--agents"),
    ],
)
def test_exit_codes_and_next_steps(lab, arguments, code, text):
    done = lab.cli(*arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert text in done.stderr


def test_serve_notifies_systemd_and_logs_json(lab):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0fr-agent-test-{os.getpid()}")
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@fr-agent-test-{os.getpid()}", "WATCHDOG_USEC": "300000"}
        server = lab.serve(env=env, flags=["--log-format", "json"])
        heard = []

        def hears(message, times=1):
            heard.append(manager.recv(100))
            return heard.count(message) >= times

        wait_for(lambda: hears(b"READY=1"))
        wait_for(lambda: hears(b"WATCHDOG=1", 3))
        server.process.terminate()
        wait_for(lambda: hears(b"STOPPING=1"))
    assert heard.count(b"READY=1") == 1
    assert server.process.wait(60) == 0
    assert json.loads(server.process.output.splitlines()[0])["level"] == "info"


def test_serve_keeps_its_socket(lab):
    server = lab.serve()
    server.process.send_signal(signal.SIGUSR1)  # as Slurm's --signal may send
    assert "another daemon is serving" in lab.cli("serve", "--socket", server.socket).stderr
    assert server.socket.stat().st_mode & 0o777 == 0o660
    assert server.get("/healthz") == "ok\n"


def test_an_unusable_state_folder_stops_serve_but_not_a_job(lab):
    lab.state.touch()
    lab.expect_failure("cannot save incident")
    quiet = ["--metrics-address", "off", "--page-address", "off"]
    assert "another --state-dir" in lab.cli("serve", "--socket", lab.path / "s", *quiet).stderr
    rank = {"RANK": "0", "WORLD_SIZE": "1", "FR_AGENT_JOB": "j"}
    assert lab.run(script("1 / 0"), rank).verdict == [("exception", "critical", [0])]


def test_an_ended_jobs_series_expire(lab):
    server = lab.serve(flags=["--job-expiry", 2])
    job = script("import signal; signal.pause()")
    (rank,) = lab.ranks(job, server.socket, world=1, env={"FR_AGENT_JOB": "brief"})
    wait_for(lambda: "brief" in server.get("/metrics"))
    rank.end()
    wait_for(lambda: "brief" not in server.get("/metrics"))


def test_doctor_says_what_it_sees(lab, python):
    done = lab.cli("doctor", "--check", "--python", python)
    told = done.stdout
    assert (done.returncode, lab.cli("doctor", "--check", "--python", "none").returncode) == (0, 1)
    assert re.search(r"ok +gloo +streamed without the GIL", told)
    assert re.search(r"ok +native library", told)
    assert ("nccl2" in told) == (python != sys.executable)


def test_the_demo_ends_with_its_verdict(lab):
    done = lab.cli("demo", "exception")
    assert done.returncode == 0
    assert "#1, the origin (rank 3): ValueError: label 1001" in done.stderr

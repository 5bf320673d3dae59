"""What the stress runs share: a scratch folder, the processes started in it, and the verdict."""

import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rig import wait_for
from fr_agent.launch import HOOK_PATH

JOBS = Path(__file__).resolve().parent / "jobs"
FR_AGENT = [sys.executable, "-m", "fr_agent"]
_CONTAINED = ("fr-agent hook failed", "of a job failed", "diagnosis failed", "a stream failed")

Process = subprocess.Popen[bytes]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def end(process: Process) -> None:
    """Kill it and everything below it."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
    process.wait()


def conclude(problems: Sequence[str]) -> int:
    """Print the verdict, and give the exit code."""
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    return 1 if problems else 0


def torchrun(python: str, ranks: int, script: str, *arguments: str) -> list[str]:
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *address]
    return [*launcher, str(JOBS / script), *arguments]


@dataclass
class Outcome:
    code: int | None  # None when it ran out of time
    stdout: str
    stderr: str
    report: dict[str, Any]


class Rig:
    """A context manager that ends every process that it started."""

    def __init__(self) -> None:
        # Some jobs crash on purpose, and should leave no core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self._folder = tempfile.TemporaryDirectory(prefix="fr-")
        self._processes: list[Process] = []
        self.path = Path(self._folder.name)
        self.state, self.temporary = self.path / "state", self.path / "tmp"
        self.socket = self.path / "run" / "agent.sock"
        self.temporary.mkdir()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("FR_AGENT_", "OTEL_"))
        }
        self._environment = inherited | {
            "FR_AGENT_DEBUG": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.temporary),
        }

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            end(process)
        self._folder.cleanup()

    def start(
        self, command: Sequence[str], log: str, variables: Mapping[str, str] | None = None
    ) -> Process:
        """Its output is appended to LOG.out and LOG.err."""
        with (
            (self.path / f"{log}.out").open("ab") as out,
            (self.path / f"{log}.err").open("ab") as err,
        ):
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**self._environment, **(variables or {})},
            )
        self._processes = [*(p for p in self._processes if p.poll() is None), process]
        return process

    def read(self, name: str) -> str:
        return (self.path / name).read_text(errors="replace")

    def ranks(
        self, job: str, script: str, *arguments: str, attempt: int = 0, hooked: bool = True
    ) -> list[Process]:
        """Two ranks, started as a scheduler would. They log under the script's name."""
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        if hooked:
            shared |= {
                "FR_AGENT_SOCKET": str(self.socket),
                "FR_AGENT_JOB": job,
                "FR_AGENT_ATTEMPT": str(attempt),
                "PYTHONPATH": str(HOOK_PATH),
            }
        command = [sys.executable, str(JOBS / script), *arguments]
        return [self.start(command, script, shared | {"RANK": str(rank)}) for rank in range(2)]

    def run(self, command: Sequence[str], flags: Sequence[str], seconds: float) -> Outcome:
        """The command under `fr-agent run`. Use it once for each rig."""
        report = self.path / "report.json"
        places = ["--state-dir", str(self.state), "--report", str(report), "--gpu", "off"]
        process = self.start([*FR_AGENT, "run", *places, *flags, "--", *command], "run")
        wait_for(lambda: process.poll() is not None, seconds)
        code = process.returncode
        end(process)
        written = report.read_text() if report.exists() else ""
        return Outcome(
            code, self.read("run.out"), self.read("run.err"), json.loads(written or "{}")
        )

    def contained_failures(self) -> list[str]:
        """The agent's own failures, which it prints and then carries on from."""
        return [
            f"{log.name} says: {text[text.index(sign) :][:2000]}"
            for log in sorted(self.path.glob("*.err"))
            for text in [self.read(log.name)]
            for sign in _CONTAINED
            if sign in text
        ]


class Daemon:
    """`fr-agent serve` on the rig's socket."""

    def __init__(self, rig: Rig, *flags: str, variables: Mapping[str, str] | None = None) -> None:
        self._address = f"127.0.0.1:{free_port()}"
        places = ["--socket", str(rig.socket), "--state-dir", str(rig.state)]
        outputs = ["--metrics-address", self._address, "--page-address", "off", "--gpu", "off"]
        self.process = rig.start(
            [*FR_AGENT, "serve", *places, *outputs, *flags], "daemon", variables
        )
        wait_for(lambda: self.process.poll() is not None or self._answers(), 60)
        if not self._answers():
            raise SystemExit(f"FAILED: the daemon did not start: {rig.read('daemon.err')[-2000:]}")

    def _get(self, path: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._address}{path}", timeout=30) as reply:
            return str(reply.read().decode())

    def _answers(self) -> bool:
        try:
            return bool(self._get("/healthz"))
        except OSError:
            return False

    def series(self) -> dict[str, float]:
        lines = [line for line in self._get("/metrics").splitlines() if not line.startswith("#")]
        return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines)}

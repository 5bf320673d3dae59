"""The processes under measurement: a real daemon, and workloads with or without the hook."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
FR_AGENT = (sys.executable, "-m", "fr_agent")
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "LD_LIBRARY_PATH")

Process = subprocess.Popen[str]


class BenchmarkError(Exception):
    """What was measured did not do its work, so its figures mean nothing."""


def environment(**extra: str) -> dict[str, str]:
    """None of the caller's settings, so that nothing reports to a daemon or collector of theirs."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | extra


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="fr-bench-") as folder:
        yield Path(folder)


@contextmanager
def started(command: Sequence[str], **options: Any) -> Iterator[Process]:
    with subprocess.Popen(command, cwd=ROOT, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def peak_megabytes(pid: int) -> float:
    """The most resident memory that a process has had; 0 once it has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024 / 1e6
    return 0.0


class Daemon:
    """A running `fr-agent serve`. Its costs include those of its children."""

    def __init__(self, pid: int, socket_path: str, port: int) -> None:
        self.pid, self.socket = pid, socket_path
        self._process, self._port = psutil.Process(pid), port

    def scrape(self) -> str:
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def answers(self) -> bool:
        try:
            return bool(self.scrape())
        except OSError:
            return False

    def count(self, event: str) -> int:
        """One of fr_agent.health's counters."""
        return int(float(self.scrape().split(f"\nfr_agent_{event}_total ")[1].split()[0]))

    def findings(self) -> list[dict[str, Any]]:
        command = [*FR_AGENT, "status", "--json", "--socket", self.socket]
        status = json.loads(subprocess.check_output(command, env=environment(), cwd=ROOT))
        return [finding for job in status["jobs"] for finding in job["findings"]]

    def _tree(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._tree():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def peak_megabytes(self) -> float:
        return sum(peak_megabytes(process.pid) for process in self._tree())


@contextmanager
def serve(variables: Mapping[str, str] | None = None, **settings: object) -> Iterator[Daemon]:
    """A daemon with a state folder and loopback ports of its own."""
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        metrics, page = first.getsockname()[1], second.getsockname()[1]
    with scratch() as folder, open(folder / "log", "w") as log:
        path = str(folder / "agent.sock")
        flags = {
            "socket": path,
            "state_dir": folder / "state",
            "metrics_address": f"127.0.0.1:{metrics}",
            "page_address": f"127.0.0.1:{page}",
            **settings,
        }
        command = [*FR_AGENT, "serve", *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
        env = environment(**(variables or {}))
        with started(command, env=env, stdout=log, stderr=log) as process:
            daemon = Daemon(process.pid, path, metrics)
            wait_for(lambda: process.poll() is not None or daemon.answers(), 30)
            if not daemon.answers():
                raise BenchmarkError(f"the daemon did not start: {(folder / 'log').read_text()}")
            yield daemon


@contextmanager
def running(
    name: str,
    daemon: Daemon | None,
    ranks: int = 1,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
    **options: float,
) -> Iterator[list[Process]]:
    """The ranks of a module of benchmarks.workloads, hooked if there is a daemon."""
    before = daemon.count("records_received") if daemon else 0
    with scratch() as folder, ExitStack() as stack:
        env = environment(
            WORLD_SIZE=str(ranks),
            FR_AGENT_JOB=folder.name,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            **({"FR_AGENT_SOCKET": daemon.socket} if daemon else {}),
            **(variables or {}),
        )
        arguments = json.dumps({"store": f"file://{folder}/store", **options})
        command = [python, "-m", f"benchmarks.workloads.{name}", arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        yield [
            stack.enter_context(started(command, env=env | {"RANK": str(n)}, **pipes))
            for n in range(ranks)
        ]
    if daemon and daemon.count("records_received") == before:
        raise BenchmarkError(f"the hook in the {name} workload reported nothing")


def result_of(processes: Sequence[Process]) -> dict[str, Any]:
    """Let a workload finish, and give rank 0's result."""
    for process in processes:
        if process.stdin:
            process.stdin.close()
            process.stdin = None
    outputs = [process.communicate(timeout=300)[0] for process in processes]
    if any(process.returncode for process in processes):
        raise BenchmarkError("a workload failed")
    result: dict[str, Any] = json.loads(outputs[0].splitlines()[-1])
    return result


def workload(
    name: str,
    daemon: Daemon | None,
    ranks: int = 1,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
    **options: float,
) -> dict[str, Any]:
    with running(name, daemon, ranks, python, variables, **options) as processes:
        return result_of(processes)

"""A job's leading daemon, and then `watch`, over 2,048 simulated nodes, with real gRPC on loopback.

simulated_nodes.py serves the nodes of large_job.py from the other core. The healthy figures are
over 40 s, once every node is followed. Then one node hints at a straggler, which has the reader
fetch and diagnose every rank's times. Then every node reports a stall, as it would at
`stall_after`. That is timed until the reader has logged the right culprit and saved the incident,
and a leader has sent it to every node. Memory is the peak so far.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rig import BenchmarkError, environment, peak_megabytes, scratch, started, wait_for
from benchmarks.table import Row


class _Nodes:
    def __init__(self, process: "subprocess.Popen[Any]") -> None:
        self._process = process
        self.facts = self._read()

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        facts: dict[str, Any] = json.loads(self._process.stdout.readline())
        return facts

    def say(self, command: str = "count") -> dict[str, Any]:
        print(command, file=self._process.stdin, flush=True)
        return self._read()


def _command(role: str, nodes: _Nodes, count: int, now: float, folder: Path) -> list[str]:
    flags = ["--metrics-address", "off", "--page-address", "off", "--state-dir", str(folder)]
    if role == "watch":
        (folder / "config").write_text(f"agents = {json.dumps(nodes.facts['agents'])}")
        return [
            sys.executable,
            "-m",
            "fr_agent",
            "watch",
            "--config",
            str(folder / "config"),
            *flags,
        ]
    (folder / "token").write_text("0123456789abcdef")
    job = [str(count), str(now), str(nodes.facts["store"]), str(folder / "stall")]
    flags += ["--socket", str(folder / "socket"), "--token-file", str(folder / "token")]
    flags += ["--query-address", "127.0.0.1:0", "--gpu", "off"]
    return [sys.executable, "-m", "benchmarks.simulated_leader", *job, *flags]


def _until(condition: Callable[[], object], log: Path) -> None:
    if not wait_for(condition, 120):
        raise BenchmarkError(f"gave up waiting. The reader's log ends: {log.read_text()[-2000:]}")


def _measure(
    role: str, nodes: _Nodes, reader: psutil.Process, folder: Path, quick: bool
) -> list[Row]:
    count, log, seconds = len(nodes.facts["agents"]), folder / "log", 5 if quick else 40

    def cpu() -> float:
        return sum(reader.cpu_times()[:2])

    time.sleep(seconds * 0.75)
    before, counts = cpu(), nodes.say()
    time.sleep(seconds)
    share, memory, after = (cpu() - before) / seconds, peak_megabytes(reader.pid), nodes.say()
    sent = sum(after.get(k, 0) - counts.get(k, 0) for k in ("summary bytes", "answer bytes"))
    measured = f"{share:.1%} of a core, {memory:.0f} MB; {sent / seconds / count:.0f} B/s a node"
    rows = [Row(f"{role}, healthy", measured, "", "10%, 300 MB", share <= 0.1 and memory <= 300)]

    before, answers = cpu(), nodes.say("hint").get("answers", 0)
    _until(lambda: nodes.say().get("answers", 0) >= answers + count, log)
    nodes.say("healthy")
    _until(lambda: reader.cpu_percent(1) < 30, log)
    measured = f"{cpu() - before:.1f} s of CPU, {peak_megabytes(reader.pid):.0f} MB"
    rows.append(Row(f"{role}, after a hint of a straggler", measured))

    time.sleep(seconds / 4)
    (folder / "stall").touch()
    before, began, counts = cpu(), time.monotonic(), nodes.say("stall")
    _until(lambda: f"Rank {nodes.facts['culprit']} (" in log.read_text(), log)
    _until(lambda: role == "watch" or nodes.say()["informed"] == count, log)
    _until(lambda: list(folder.glob("incidents/*.gz")), log)
    used, lasted, memory = cpu() - before, time.monotonic() - began, peak_megabytes(reader.pid)
    fetched = (nodes.say()["answer bytes"] - counts["answer bytes"]) / 1e6
    measured = f"{used:.1f} s of CPU in {lasted:.1f} s, {memory:.0f} MB; {fetched:.1f} MB fetched"
    met = used <= 3 and memory <= 600
    return [
        *rows,
        Row(f"{role}, from `stall_after` to the verdict", measured, "", "3 s, 600 MB", met),
    ]


def _run(role: str, count: int, quick: bool) -> list[Row]:
    now, first = time.time(), int(role == "leader")
    simulate = [
        sys.executable,
        "-m",
        "benchmarks.simulated_nodes",
        str(count),
        str(first),
        str(now),
    ]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with scratch() as folder, started(simulate, env=environment(), **pipes) as process:
        nodes = _Nodes(process)
        command = _command(role, nodes, count, now, folder)
        with (
            (folder / "log").open("w") as log,
            started(command, env=environment(), stderr=log) as reader,
        ):
            rows = _measure(role, nodes, psutil.Process(reader.pid), folder, quick)
        calls = nodes.say()["store calls"] / (count - first)
    if role == "leader":
        rows.append(Row(f"Calls to the store, at {count:,} nodes", f"{calls:.1f} a node"))
    return rows


def run(quick: bool) -> list[Row]:
    return [
        row for role in ("leader", "watch") for row in _run(role, 160 if quick else 2048, quick)
    ]

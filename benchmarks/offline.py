"""Times a command that reads a simulated job's dump files, and checks whom it blames."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from benchmarks.rig import FR_AGENT, BenchmarkError, environment, peak_megabytes, started

ENTRIES = 2000


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # the sum of every process's own peak, which is an upper bound


def _watch(pid: int, peaks: dict[int, float], done: threading.Event) -> None:
    pids, turn = [pid], 0
    while not done.wait(0.025):
        turn += 1
        if turn % 8 == 0:  # listing children reads all of /proc
            with suppress(psutil.Error):
                pids = [pid, *(c.pid for c in psutil.Process(pid).children(recursive=True))]
        for each in pids:
            peaks[each] = max(peaks.get(each, 0.0), peak_megabytes(each))


def timed(command: Sequence[str]) -> tuple[Cost, str, str]:
    peaks: dict[int, float] = {}
    done = threading.Event()
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        began = time.perf_counter()
        with started(
            command, env=environment(), stdin=subprocess.DEVNULL, stdout=out, stderr=err
        ) as process:
            watcher = threading.Thread(target=_watch, args=(process.pid, peaks, done), daemon=True)
            watcher.start()
            process.wait()
            seconds = time.perf_counter() - began
            done.set()
            watcher.join()
        out.seek(0)
        err.seek(0)
        return Cost(seconds, sum(peaks.values())), out.read(), err.read()


def analyze(folder: Path, culprit: int) -> Cost:
    cost, out, err = timed([*FR_AGENT, "analyze", "--json", str(folder)])
    if not out:
        raise BenchmarkError(f"analyze failed: {err[-2000:]}")
    blamed = [finding["culprit_ranks"] for finding in json.loads(out)["findings"]]
    if blamed != [[culprit]]:
        raise BenchmarkError(f"analyze blamed {blamed}, not rank {culprit}")
    return cost


def torchfrtrace(folder: Path, culprit: int) -> tuple[Cost, bool]:
    """Its cost, and whether it lists the culprit as missing from some collective."""
    cost, _, err = timed([str(Path(sys.executable).with_name("torchfrtrace")), str(folder)])
    if "missing ranks" not in err:
        raise BenchmarkError(f"torchfrtrace found no stall: {err[-2000:]}")
    return cost, f"missing ranks: {{{culprit}}}" in err

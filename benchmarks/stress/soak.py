"""Soak: does one daemon stay the same size while jobs come and go?

One `fr-agent serve` with a short --job-expiry and every exporter on follows a job that resets its
recorder for the whole run. Every five seconds a small two-rank job joins it, which in turn
finishes, resets, hangs, raises, restarts, is killed or crashes; once a minute a real Gloo job does.
Every job has a new name, so whatever is kept by name adds up.

The daemon is sampled before each new job. The first fifth of the run is warm-up. The median of the
second fifth is compared with that of the last, and must stay within ALLOWANCE; a run under five
minutes is too short for that. When the jobs have expired, no spool file or series of theirs may be
left. Every faulty job must have an incident that blames its rank 1, and no healthy job may have
one. No record may be lost.
"""

import argparse
import importlib
import math
import resource
import statistics
import sys
import time
from typing import Any

import psutil

from benchmarks.rig import wait_for
from benchmarks.stress.jobs.recorder_job import FAULTS
from benchmarks.stress.rig import Daemon, Process, Rig, conclude, free_port
from fr_agent.store.incidents import Incidents

# By how much the late median may exceed the early one: a share of it, plus an amount.
ALLOWANCE = {
    "RSS, MB": (0.05, 2),
    "a rank's RSS, MB": (0.05, 2),
    "threads": (0.1, 3),
    "file descriptors": (0.1, 6),
    "spool files": (0.1, 10),
    "metric series": (0.15, 10),
}
_TURNS = ("exception", "restart", "hang", "healthy", "kill", "reset", "segfault")
_TURN_SECONDS = 5
_TURNS_PER_GLOO_JOB = 12
_EXPIRY_SECONDS = 8
_LEAST_MINUTES = 5
_ERRORS = (
    "internal_errors",
    "hook_errors",
    "messages_malformed",
    "incidents_failed",
    "records_lost",
)

Sample = dict[str, float]


def sample(rig: Rig, daemon: Daemon, rank: Process | None = None) -> Sample:
    process = psutil.Process(daemon.process.pid)
    return {
        "RSS, MB": process.memory_info().rss / 1e6,
        "a rank's RSS, MB": psutil.Process(rank.pid).memory_info().rss / 1e6 if rank else 0,
        "threads": process.num_threads(),
        "file descriptors": process.num_fds(),
        "spool files": len(list(rig.socket.parent.glob("*.spool/*"))),
        "metric series": len(daemon.series()),
    }


class Load:
    """Starts the jobs, and remembers which are meant to fail."""

    def __init__(self, rig: Rig, seconds: float) -> None:
        self._rig = rig
        self.faulty: set[str] = set()
        self.started = 1
        self.healthy = rig.ranks("steady", "recorder_job.py", "reset", str(seconds + _TURN_SECONDS))
        self.failing: list[Process] = []

    def turn(self, number: int) -> None:
        rig, behaviour = self._rig, _TURNS[number % len(_TURNS)]
        job = f"{behaviour}-{number}"
        if behaviour == "restart":
            failed = f"exception-{number - 1}"
            self.healthy += rig.ranks(failed, "recorder_job.py", "healthy", "2", attempt=1)
        elif behaviour in FAULTS:
            self.faulty.add(job)
            self.failing += rig.ranks(job, "recorder_job.py", behaviour, "1")
        else:
            self.healthy += rig.ranks(job, "recorder_job.py", behaviour, "3")
        self.started += 1
        if number % _TURNS_PER_GLOO_JOB == 0:
            self.healthy += rig.ranks(f"gloo-{number}", "gloo_job.py", "--steps=40", "--pause=0.05")
            self.started += 1

    def over(self) -> bool:
        return None not in [process.poll() for process in self.healthy + self.failing]


def compare(samples: list[Sample], idle: Sample, drained: Sample) -> list[str]:
    """Print the table, and list what grew."""
    fifth, grown = max(len(samples) // 5, 1), []
    windows = samples[fifth : 2 * fifth] or samples, samples[-fifth:]
    print(f"{'':18}" + "".join(f"{h:>9}" for h in ("idle", "early", "late", "peak", "drained")))
    for name, (share, amount) in ALLOWANCE.items():
        early, late = (statistics.median(s[name] for s in window) for window in windows)
        row = idle[name], early, late, max(s[name] for s in samples), drained[name]
        print(f"{name:18}" + "".join(f"{value:9.1f}" for value in row))
        if late > early * (1 + share) + amount:
            grown.append(f"{name} grew from {early:.1f} to {late:.1f}")
    return grown


def soak(rig: Rig, minutes: float, collector: Any) -> list[str]:
    flags = "--stall-after=3", f"--job-expiry={_EXPIRY_SECONDS}", "--max-incidents=30"
    more = "--gpu=on", f"--page-address={free_port()}"
    daemon = Daemon(rig, *flags, *more, variables=collector.environment)
    incidents = Incidents(rig.state)
    idle, began = sample(rig, daemon), time.monotonic()
    load = Load(rig, minutes * 60)
    samples: list[Sample] = []
    blamed: dict[str, str] = {}
    for number in range(math.ceil(minutes * 60 / _TURN_SECONDS)):
        load.turn(number)
        time.sleep(max(began + (number + 1) * _TURN_SECONDS - time.monotonic(), 0))
        if daemon.process.poll() is not None:
            return [f"the daemon ended: {rig.read('daemon.err')[-2000:]}"]
        samples.append(sample(rig, daemon, load.healthy[0]))
        blamed |= {saved.job: saved.summary for saved in incidents.summaries()[0]}

    def left() -> list[str]:
        files = [path.name for path in rig.socket.parent.glob("*.spool/*")]
        return files or [name for name in daemon.series() if 'job="' in name or "rank=" in name]

    problems = [] if wait_for(load.over, 120) else ["a job did not end"]
    if not wait_for(lambda: not left(), _EXPIRY_SECONDS + 30):
        problems.append(f"expired jobs left behind {left()[:10]}")
    grown = compare(samples, idle, sample(rig, daemon))
    if minutes < _LEAST_MINUTES:
        print(f"Growth is not judged in a run of under {_LEAST_MINUTES} minutes.")
    else:
        problems += grown
    blamed |= {saved.job: saved.summary for saved in incidents.summaries()[0]}
    problems += [f"{job} has no incident" for job in sorted(load.faulty - blamed.keys())]
    problems += [f"{job} is healthy: {blamed[job]}" for job in sorted(blamed.keys() - load.faulty)]
    problems += [
        f"{job} is wrongly blamed: {told}" for job, told in blamed.items() if told[:7] != "Rank 1 "
    ]
    problems += [] if collector.spans else ["no span reached the collector"]
    if failed := sum(process.returncode != 0 for process in load.healthy):
        problems.append(f"{failed} healthy ranks failed")
    series = daemon.series()
    problems += [f"{name} is {n:g}" for name in _ERRORS if (n := series[f"fr_agent_{name}_total"])]
    elapsed = time.monotonic() - began
    own = sum(psutil.Process(daemon.process.pid).cpu_times()[:2]) / elapsed
    jobs = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / elapsed
    print(
        f"{load.started} jobs in {elapsed / 60:.1f} minutes; {len(load.faulty)} faulty, "
        f"{len(blamed)} with an incident; {series['fr_agent_records_received_total']:.0f} records, "
        f"{series['fr_agent_records_lost_total']:.0f} lost; "
        f"CPU: daemon {own:.0%} of a core, jobs {jobs:.0%}"
    )
    return problems + rig.contained_failures()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    if not 0 < minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    # Imported by name, since test helpers have no types.
    with importlib.import_module("tests.servers.otlp").OtlpReceiver() as collector, Rig() as rig:
        return conclude(soak(rig, minutes, collector))


if __name__ == "__main__":
    sys.exit(main())

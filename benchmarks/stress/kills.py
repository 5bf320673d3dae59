"""Kills: does a job come to harm, or an incident get lost, when the daemon dies or freezes?

One seeded two-rank Gloo job trains throughout. At seeded random moments the daemon is either killed
and started again, or stopped and continued; one freeze in ten outlasts --stall-after. Meanwhile
small jobs raise, crash or are killed, so that incidents are being saved.

The job is then run for as many steps without the agent. The digests of every loss and of the final
weights must be the same, and the job must have written nothing to stderr and have no incident. It
must be reporting again at the end, and no step may have lasted as long as the longest freeze.
Incidents are listed while the daemon is down or frozen, and each one ever listed must open at the
end. Every small job must have exactly one, since its evidence waits in the spool.
"""

import argparse
import json
import signal
import sys
import time
from collections import Counter
from random import Random
from typing import Any

from benchmarks.rig import wait_for
from benchmarks.stress.rig import Daemon, Process, Rig, conclude
from fr_agent.errors import AgentError
from fr_agent.store.incidents import Incidents, load

_STALL_SECONDS = 3
_FLAGS = f"--stall-after={_STALL_SECONDS}", "--max-incidents=100000"
_JOB = "gloo_job.py"


def results(rig: Rig, ranks: list[Process]) -> list[dict[str, Any]]:
    """By rank, once the latest Gloo job has ended."""
    wait_for(lambda: all(rank.poll() is not None for rank in ranks), 600)
    if (codes := [rank.poll() for rank in ranks]) != [0, 0]:
        raise SystemExit(f"FAILED: the job's exit codes are {codes}: {rig.read(f'{_JOB}.err')}")
    lines = rig.read(f"{_JOB}.out").splitlines()[-2:]
    return sorted(map(json.loads, lines), key=lambda result: result["rank"])


class Ledger:
    """Every incident that was ever listed."""

    def __init__(self, rig: Rig) -> None:
        self._incidents = Incidents(rig.state)
        self._unreadable: set[str] = set()
        self.jobs: dict[str, str] = {}  # by incident

    def look(self) -> set[str]:
        """The jobs that have had an incident so far."""
        summaries, notes = self._incidents.summaries()
        self.jobs |= {summary.id: summary.job for summary in summaries}
        self._unreadable.update(notes)
        return set(self.jobs.values())

    def problems(self, failed: set[str]) -> list[str]:
        found = [f"{job} has no incident" for job in sorted(failed - self.look())]
        for id, job in self.jobs.items():
            try:
                findings = load(self._incidents.path(id)).report.findings
            except AgentError as error:
                found.append(str(error))
                continue
            if job not in failed or {n for f in findings for n in f.culprit_ranks} != {1}:
                found.append(f"{job} is wrongly blamed: {[f.summary for f in findings]}")
        return found + sorted(self._unreadable)


def disrupt(rig: Rig, times: int, rng: Random) -> list[str]:
    daemon, ledger, flag = Daemon(rig, *_FLAGS), Ledger(rig), rig.path / "training"
    options = "--steps=1000000", "--pause=0.05", f"--while-exists={flag}"
    ranks = rig.ranks("training", _JOB, *options)
    if not wait_for(flag.exists, 120):
        return [f"the job did not start: {rig.read(f'{_JOB}.err')}"]
    failed: set[str] = set()
    kills, began = 0, time.monotonic()
    for number in range(times):
        if number % 2 == 0:
            fault = rng.choice(["exception", "kill", "segfault"])
            failed.add(job := f"{fault}-{number}")
            rig.ranks(job, "recorder_job.py", fault, "0.2")
        time.sleep(rng.uniform(0, 0.8))
        if daemon.process.poll() is not None:
            code, log = daemon.process.returncode, rig.read("daemon.err")[-2000:]
            return [f"the daemon ended by itself, with {code}: {log}"]
        if rng.random() < 0.5:
            daemon.process.kill()
            daemon.process.wait()
            ledger.look()
            daemon, kills = Daemon(rig, *_FLAGS), kills + 1
        else:
            daemon.process.send_signal(signal.SIGSTOP)
            ledger.look()
            time.sleep(_STALL_SECONDS + 1 if rng.random() < 0.1 else rng.uniform(0, 0.5))
            daemon.process.send_signal(signal.SIGCONT)
    elapsed = time.monotonic() - began
    wanted = [f'{{rank="{rank}",training_job="training"}}' for rank in range(2)]

    def is_watched() -> bool:
        series = daemon.series()
        return all(f"fr_agent_collectives_failed_total{labels}" in series for labels in wanted)

    reconnected = wait_for(is_watched, 20)
    flag.unlink()
    watched = results(rig, ranks)
    steps = watched[0]["steps"]
    alone = results(rig, rig.ranks("", _JOB, f"--steps={steps}", hooked=False))
    wait_for(lambda: failed <= ledger.look(), 10)
    same = [result["digest"] for result in watched] == [result["digest"] for result in alone]
    problems = ledger.problems(failed) + rig.contained_failures()
    problems += [] if same else ["the job's results differ from those without the agent"]
    problems += [] if reconnected else ["the last daemon had no records from the job's ranks"]
    longest = max(result["longest"] for result in watched)
    problems += [f"a step took {longest:.1f} s"] * (longest > _STALL_SECONDS)
    if noise := rig.read(f"{_JOB}.err"):
        problems.append(f"the job's stderr has: {noise[:2000]}")
    repeated = sum(count > 1 for count in Counter(ledger.jobs.values()).values())
    problems += [f"{repeated} jobs have several incidents"] * bool(repeated)
    print(
        f"{kills} kills and {times - kills} freezes in {elapsed:.0f} s\n"
        f"{steps} steps, the longest {longest:.2f} s; "
        f"results {'bit-identical' if same else 'DIFFERENT'}\n"
        f"{len(failed)} failed jobs, {len(ledger.jobs)} incidents"
    )
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not 1 <= options.times <= 10_000:
        parser.error("--times must be from 1 to 10,000")
    with Rig() as rig:
        return conclude(disrupt(rig, options.times, Random(options.seed)))


if __name__ == "__main__":
    sys.exit(main())

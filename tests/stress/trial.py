"""Runs the job beside a daemon, suspends it now and then, and checks what it left."""

import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from subprocess import PIPE, STDOUT

import psutil

from fr_agent.hook.core import periods
from tests.compat.interpreter import Interpreter
from tests.compat.trial import Witness
from tests.stress.plan import ACTIONS, RANKS, steps
from tests.support import FR_AGENT, wait_for

SPEEDUP = 100


def expected_output(seed, rank, count):
    plans = [list(islice(steps(seed, each), count)) for each in range(RANKS)]
    lines, total = [], 0
    for step in range(count):
        total += sum(plan[step][1] for plan in plans)
        lines.append(f"{step + 1} {plans[rank][step][0]} {total}")
    return lines


def _suspend(draw, job, ranks, daemon):
    """One rank as a debugger would, the job as a scheduler would, or its daemon too."""
    chosen = draw.choice([[draw.choice(ranks)], [-job], [-job, daemon]])
    for pid in chosen:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(draw.choice([0.001, 0.02, 0.02, 0.2, 0.2, 1.2]))
    for pid in chosen:
        os.kill(pid, signal.SIGCONT)


def _await(condition, job, outs):
    """If the job hangs, say where each of its processes stands."""
    try:
        wait_for(lambda: job.poll() is not None or condition())
    except AssertionError:
        told = [out.read_text()[-1000:] for out in outs if out.exists()]
        for process in psutil.Process(job.pid).children(recursive=True):
            dump = [Path(FR_AGENT).with_name("py-spy"), "dump", "--native", f"--pid={process.pid}"]
            told.append(subprocess.run(dump, stdout=PIPE, stderr=STDOUT, text=True).stdout)
        raise AssertionError("\n".join(["the job hangs", *told])) from None


def run(lab, python, seed, seconds, speedup=SPEEDUP):
    """Each rank's figures, once every check has passed."""
    path, witness = Interpreter(python, lab.path / "venv").path, Witness(lab.serve())
    command = [path, "-m", "tests.stress.job", lab.path, str(seed), str(speedup)]
    env = {"FR_AGENT_SOCKET": str(witness.server.socket), "FR_AGENT_JOB": "stress"}
    job = lab.start(command, env, start_new_session=True)
    outs = [lab.path / f"out{rank}" for rank in range(RANKS)]

    def have_taken(count):
        lines = (out.read_text().count("\n") if out.exists() else 0 for out in outs)
        return min(lines) >= count

    _await(lambda: have_taken(1), job, outs)
    ranks = [int((lab.path / f"pid{rank}").read_text()) for rank in range(RANKS)]
    draw, until, suspensions = random.Random(seed), time.monotonic() + seconds, 0
    with suppress(ProcessLookupError):  # a rank has died, which the checks below tell of
        while time.monotonic() < until:
            time.sleep(draw.uniform(0.1, 1))
            _suspend(draw, job.pid, ranks, witness.server.process.pid)
            suspensions += 1
    _await(lambda: have_taken(len(ACTIONS)), job, outs)
    lab.touch("stop")
    _await(lambda: False, job, outs)

    told = [out.read_text()[-3000:] for out in outs]
    assert (job.returncode, job.output.split()) == (0, ["0"] * RANKS), (job.output, *told)
    figures = [json.loads((lab.path / f"figures{rank}").read_text()) for rank in range(RANKS)]
    for rank, own in enumerate(figures):
        lines = zip_longest(
            outs[rank].read_text().splitlines(), expected_output(seed, rank, own["steps"])
        )
        wrong = [pair for pair in lines if pair[0] != pair[1]]
        assert not wrong, f"rank {rank}'s output, and what it should be: {wrong[:20]}"
        assert own["finalized"] == own["made"] > 0, own
        assert not own["foreign"], f"finalizers ran on threads that are not the job's: {own}"
        # Suspensions and the wait for the GIL take their share of the hundredfold rate.
        usual = own["seconds"] / periods.STALLED_STACKS
        assert own["samples"] > 5 * usual, f"the hook's rate was not raised: {own}"
    witness.confirm([{"job": "stress", "ranks": RANKS, "collectives": figures[0]["steps"]}], 30)
    assert not witness.server.metric("fr_agent_hook_errors_total"), "the hook counted failures"
    return [own | {"suspensions": suspensions} for own in figures]

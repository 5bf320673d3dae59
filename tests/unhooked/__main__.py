"""Runs jobs without the hook, and counts how often `inspect` and `analyze` are right about them."""

import argparse
import io
import os
import shutil
from collections import Counter
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path

from fr_agent.cli import analyze
from tests.harness import Lab
from tests.nccl import machines
from tests.support import ROOT
from tests.unhooked import jobs, trial


def parse():
    parser = argparse.ArgumentParser("python -m tests.unhooked", description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=["*"], metavar="JOB", help="names or patterns; by default all")
    add("--nccl", metavar="PYTHON", help="run the NCCL cases with this Python, and not Gloo's")
    add("--again", action="store_true", help="only judge what an earlier run left")
    add("--out", type=Path, default=ROOT / "build" / "unhooked", help="where the evidence goes")
    return parser.parse_args()


def run(job, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    lab = Lab()
    try:
        return trial.run(lab, job, folder)
    finally:
        with redirect_stdout(io.StringIO()):
            lab.close()


def judge(job, folder):
    """By what was read. A job that ended before it could be inspected leaves no stacks."""
    read = {"stacks": [folder / "stacks"], "log": [folder / "job.log"]}
    if dumps := sorted(folder.glob("trace_*")):
        read["log and dumps"] = [folder / "job.log", *dumps]
    found = {way: paths for way, paths in read.items() if paths[0].exists()}
    return {way: trial.judge(job, analyze.read(paths).report) for way, paths in found.items()}


def score(chosen, out, again):
    counts = Counter()
    for job in chosen:
        took = None if again else run(job, out / job.name)
        words = judge(job, out / job.name)
        told = ", ".join(f"{way} {word}" for way, word in words.items())
        print(f"{job.name}: {told}" + (f" (inspect took {took:.1f} s)" if took else ""), flush=True)
        course = "healthy or slow" if job.course in ("healthy", "slow") else job.course
        counts.update((way, course, word) for way, word in words.items())
    for (way, course, word), number in sorted(counts.items()):
        print(f"{way:14} {course:16} {word:10} {number}")
    return any(word == "WRONG" for _, _, word in counts)


def main():
    options, known, name = parse(), jobs.GLOO, "gloo"
    if options.nccl:
        machine = machines.simulated(os.path.abspath(options.nccl))
        known, name = jobs.nccl(machine), machine.version
    chosen = [job for job in known.values() if any(fnmatchcase(job.name, p) for p in options.jobs)]
    return score(chosen, options.out / name, options.again)


if __name__ == "__main__":
    raise SystemExit(main())

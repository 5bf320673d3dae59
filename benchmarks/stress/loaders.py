"""Loader churn: does the hook bear a rank that forks all the time?

Two Gloo ranks under `fr-agent run` each fork a new DataLoader worker in every one of 1,000 short
epochs. The job must exit with 0 and write nothing to stderr, and the report must have two ranks, no
finding and no error. Each rank counts its descriptors and threads, and the files in the spool,
after every epoch: the median of the last quarter may not exceed that of the second by more than
ALLOWANCE. No file may be left in the job's TMPDIR, where the agent keeps its socket and spool.
"""

import argparse
import json
import statistics
import sys
import time

from benchmarks.stress.rig import Rig, conclude, torchrun

ALLOWANCE = 4


def churn(rig: Rig, epochs: int) -> list[str]:
    began = time.monotonic()
    outcome = rig.run(torchrun(sys.executable, 2, "loader_job.py", str(epochs)), [], 120 + epochs)
    if outcome.code != 0:
        return [f"the job's exit code is {outcome.code}: {outcome.stderr[-3000:]}"]
    print(f"{epochs} epochs and {2 * epochs} forked workers in {time.monotonic() - began:.0f} s")
    report = outcome.report
    problems = [f"stderr has: {outcome.stderr[:3000]}"] if outcome.stderr else []
    problems += [f"found: {finding['summary']}" for finding in report["findings"]]
    problems += [f"reported {error['type']}: {error['message']}" for error in report["errors"]]
    if report["coverage"]["reporting"] != 2 or report["coverage"]["records_lost"]:
        problems.append(f"coverage is {report['coverage']}")
    ranks, quarter = [json.loads(line) for line in outcome.stdout.splitlines()], epochs // 4
    for name in ranks[0][0]:
        early, late = (
            statistics.median(sample[name] for samples in ranks for sample in samples[window])
            for window in (slice(quarter, 2 * quarter), slice(-quarter, None))
        )
        print(f"{name}: {early:g} early, {late:g} late")
        if late > early + ALLOWANCE:
            problems.append(f"{name} grew from {early:g} to {late:g}")
    left = [str(path.relative_to(rig.temporary)) for path in rig.temporary.rglob("*")]
    # torchrun leaves its own folder, with or without the agent.
    if left := [name for name in left if not name.startswith(("torchelastic_", "torchinductor_"))]:
        problems.append(f"{len(left)} files are left, such as {left[:5]}")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=1000)
    epochs = parser.parse_args().epochs
    if not 4 <= epochs <= 100_000:
        parser.error("--epochs must be from 4 to 100,000")
    with Rig() as rig:
        return conclude(churn(rig, epochs))


if __name__ == "__main__":
    sys.exit(main())

"""Real frameworks on CPU under `fr-agent run`: silent when healthy, right with one rank stalled.

Each framework trains a small model twice. The healthy run must exit with 0, have every rank report,
and give no finding, no error and no line from the agent. In the other, rank 1 blocks for ever in
`next_batch`: --abort-on-hang must end the job, with one critical missing_rank finding that names
exactly that rank and that function. The pipeline has three stages, so that its middle one stalls.

Lightning starts its own ranks; torchrun starts the others. The job's interpreter needs torch and
the framework, and nothing of fr-agent.
"""

import argparse
import subprocess
import sys
import time

from benchmarks.stress.rig import JOBS, Outcome, Rig, conclude, torchrun
from fr_agent.launch import ABORTED

RANKS = {"ddp": 2, "fsdp2": 2, "pipelining": 3, "lightning": 2, "accelerate": 2}
CASES = [f"{name}:{health}" for name in RANKS for health in ("healthy", "stalled")]
_STALLED_RANK = 1
_CASE_SECONDS = 60
_VERSIONS = """
from importlib.metadata import distributions
wanted = "torch", "lightning", "accelerate"
print(", ".join(sorted(f"{d.name} {d.version}" for d in distributions() if d.name in wanted)))
"""


def faults(outcome: Outcome, ranks: int, stalled: bool) -> list[str]:
    if outcome.code != (ABORTED if stalled else 0):
        how = "ran out of time" if outcome.code is None else f"exited with {outcome.code}"
        return [f"{how}: {outcome.stderr[-3000:]}"]
    report, problems = outcome.report, []
    found = [(f["kind"], f["severity"], f["culprit_ranks"]) for f in report["findings"]]
    if found != [("missing_rank", "critical", [_STALLED_RANK])] * stalled:
        problems.append(f"found {found}")
    elif stalled and "next_batch" not in report["findings"][0]["summary"]:
        problems.append("the verdict does not say where the rank is")
    if report["coverage"]["reporting"] != ranks or report["coverage"]["records_lost"]:
        problems.append(f"coverage is {report['coverage']}")
    problems += [f"reported {error['type']}: {error['message']}" for error in report["errors"]]
    if not stalled:
        lines = outcome.stderr.splitlines()
        problems += [f"said {line}" for line in lines if "fr-agent" in line or "fr_agent" in line]
    return problems


def run_case(case: str, python: str) -> list[str]:
    name, _, health = case.partition(":")
    stalled = health == "stalled"
    arguments = name, str(_STALLED_RANK if stalled else -1)
    command = torchrun(python, RANKS[name], "framework_job.py", *arguments)
    if name == "lightning":
        command = [python, str(JOBS / "framework_job.py"), *arguments]
    # A healthy job trains for a few times its threshold, so that a false hang would show.
    flags = ["--stall-after=4", "--abort-on-hang"] if stalled else ["--stall-after=2"]
    began = time.monotonic()
    with Rig() as rig:
        outcome = rig.run(command, flags, _CASE_SECONDS)
        problems = faults(outcome, RANKS[name], stalled) + rig.contained_failures()
    print(f"{case:20} {'WRONG' if problems else 'right'}  {time.monotonic() - began:3.0f} s")
    for finding in outcome.report.get("findings", []):
        print(f"  {finding['severity']} {finding['kind']}: {finding['summary']}", flush=True)
    return [f"{case}: {problem}" for problem in problems]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the job's interpreter")
    parser.add_argument("--only", nargs="+", choices=[*RANKS, *CASES], default=CASES)
    options = parser.parse_args()
    try:
        subprocess.run([options.python, "-c", _VERSIONS], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        parser.error(f"cannot run --python: {error}")
    chosen = [case for case in CASES if {case, case.partition(":")[0]} & set(options.only)]
    return conclude([problem for case in chosen for problem in run_case(case, options.python)])


if __name__ == "__main__":
    sys.exit(main())

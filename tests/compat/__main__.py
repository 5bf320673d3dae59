"""Runs PyTorch's and CPython's tests with and without the hook, and prints what differs."""

import argparse
import io
import json
import re
import shutil
import sys
from collections import Counter
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path

from tests.compat.comparison import compare, shard
from tests.compat.suites import SUITES
from tests.compat.trial import Outcome, Trial
from tests.harness import Lab
from tests.support import ROOT


def _suite(text):
    if text not in SUITES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(SUITES)}")
    return text


def _python(text):
    if not shutil.which(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program")
    return text


def _shard(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError("expected K/N with K from 1 to N, such as 1/4")
    return int(match[1]) - 1, int(match[2])


def parse():
    parser = argparse.ArgumentParser("python -m tests.compat", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", type=_suite, metavar="SUITE", help=f"of {', '.join(SUITES)}")
    add("--python", action="append", type=_python, help="one with torch, numpy and expecttest")
    add("--only", default="*", metavar="PATTERN", help="of names, which are SUITE.CLASS.METHOD")
    add("--shard", type=_shard, default=(0, 1), metavar="K/N", help="run one of N parts")
    add("--again", type=int, default=2, metavar="N", help="more runs of a test that differs (2)")
    add("--record", action="store_true", help="only record the outcomes without the hook")
    add("--out", type=Path, default=ROOT / "build" / "compat", help="where those are kept")
    return parser.parse_args()


def recorded(trial, names, folder):
    """The outcomes without the hook. Only the tests that have none in `folder` are run."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: folder / f"{name}.json" for name in names}
    missing = [name for name, file in files.items() if not file.exists()]
    for name, outcome in trial.run(missing, hooked=False).items():
        files[name].write_text(json.dumps(outcome))
    return {name: Outcome(*json.loads(file.read_text())) for name, file in files.items()}


def tally(outcomes):
    counts = Counter(outcome.status for outcome in outcomes.values())
    return ", ".join(f"{number} {status}" for status, number in counts.most_common())


def check(lab, python, suite, options):
    """Whether the hook leaves this suite's outcomes as they are."""
    trial = Trial(lab, python)
    names = [n for n in shard(trial.names(suite), *options.shard) if fnmatchcase(n, options.only)]
    if not names:
        sys.exit(f"no test of {suite} is chosen")
    plain = recorded(trial, names, options.out / trial.python.name)
    print(f"{trial.python.name} {suite}\n  without the hook: {tally(plain)}", flush=True)
    if options.record:
        return True
    hooked, seen = trial.run(names, hooked=True), trial.witness
    print(f"  with the hook:    {tally(hooked)}")
    collectives = sum(seen.collectives.values())
    print(f"  the daemon saw {len(seen.ranks)} ranks and {collectives} collectives", flush=True)
    differences = compare(trial, plain, hooked, options.again)
    for difference in differences:
        print(f"  {difference}")
    if errors := seen.server.metric("fr_agent_hook_errors_total"):
        print(f"  the hook counted {errors:.0f} failures of its own")
    return not errors and all(each.kind != "DIFFERS" for each in differences)


def close(lab):
    """Whether no part of fr-agent printed a failure."""
    outputs = "".join(process.output for process in lab.processes)
    try:
        with redirect_stdout(io.StringIO()):
            lab.close()
    except AssertionError as failure:
        print(failure, *re.findall(r"fr-agent hook failed:\n(?:.*\n){,30}", outputs)[:3], sep="\n")
        return False
    return True


def main():
    options, same = parse(), True
    for python in options.python or [sys.executable]:
        for suite in options.suites or SUITES:
            lab = Lab()
            try:
                same &= check(lab, python, suite, options)
            finally:
                same &= close(lab)
    return int(not same)


if __name__ == "__main__":
    raise SystemExit(main())

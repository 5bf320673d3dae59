"""Runs in the Python under test: `list OUT SUITE...`, or `run OUT NAME...`.

`run` appends a line of JSON to OUT as each test ends.
"""

import gc
import importlib
import json
import os
import signal
import sys
import unittest

from tests.compat.suites import ALL, suite_of


def load(suite):
    """Its tests by name, in the suite's own order."""
    if ALL[suite].ranks != "own":
        # No network, and nothing slow. Left unset, it would enable every resource.
        importlib.import_module("test.support").use_resources = []
    module = importlib.import_module(ALL[suite].module)
    classes = unittest.defaultTestLoader.loadTestsFromModule(module)
    return {
        f"{suite}.{type(test).__name__}.{test._testMethodName}": test
        for tests in classes
        for test in tests
    }


class Rank:
    """Makes this process a rank with a real group, so that every part of the hook is at work."""

    def __init__(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._reduce = lambda: dist.all_reduce(torch.ones(1))
        self.close, self.collectives = dist.destroy_process_group, 0

    def step(self):
        self._reduce()
        self.collectives += 1


class Result(unittest.TestResult):
    def __init__(self, out, names, rank):
        super().__init__()
        self._out, self._names, self._rank = out, names, rank
        self._job = os.environ["FR_AGENT_JOB"]
        self._outcome, self._last = {}, {}

    def startTest(self, test):
        name = os.environ["FR_AGENT_JOB"] = self._names[test.id()]
        if self._rank:
            # A child that has its parent's rank and world is no rank itself. Any other is.
            os.environ["WORLD_SIZE"] = "2" if suite_of(name).ranks == "all" else "1"

    def stopTest(self, test):
        name = self._names[test.id()]
        if self._rank:
            self._rank.step()
            expected = {"job": self._job, "ranks": 1, "collectives": self._rank.collectives}
        else:
            expected = {"job": name, "ranks": int(test.world_size), "collectives": 0}
        outcome, self._outcome = self._outcome or {"status": "pass", "detail": ""}, {}
        self._write({"name": name, "expected": expected} | outcome)

    def _write(self, line):
        self._last = line
        with open(self._out, "a") as file:
            print(json.dumps(line), file=file)

    def _note(self, test, status, detail):
        outcome = {"status": status, "detail": detail}
        if isinstance(test, unittest.TestCase):
            if self._outcome.get("status", "skip") == "skip":
                self._outcome = outcome
        elif test.id().startswith("tearDown") and self._last:  # of a class or module
            self._write(self._last | outcome)
        else:
            print(f"{test}: {status}: {detail}", file=sys.stderr)

    def addError(self, test, error):
        self._note(test, "error", self._exc_info_to_string(error, test))

    def addFailure(self, test, error):
        self._note(test, "fail", self._exc_info_to_string(error, test))

    def addSubTest(self, test, subtest, error):
        if error:
            self.addFailure(subtest, error)

    def addSkip(self, test, reason):
        self._note(test, "skip", reason)

    def addExpectedFailure(self, test, error):
        self._note(test, "expected failure", "")

    def addUnexpectedSuccess(self, test):
        self._note(test, "unexpected success", "")


def run(out, *names):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    suites = dict.fromkeys(name.partition(".")[0] for name in names)
    rank = Rank() if "RANK" in os.environ else None
    tests = {name: test for suite in suites for name, test in load(suite).items()}
    gc.freeze()  # the suites collect all the time, and torch has a million objects
    result = Result(out, {tests[name].id(): name for name in names}, rank)
    unittest.TestSuite(tests[name] for name in names).run(result)
    if rank:
        rank.close()


def list_names(out, *suites):
    with open(out, "w") as file:
        json.dump([name for suite in suites for name in load(suite)], file)


if __name__ == "__main__":
    {"list": list_names, "run": run}[sys.argv[1]](*sys.argv[2:])

"""Runs tests on either side: without the hook, or with it and a daemon that must see the ranks."""

import itertools
import json
import time
from subprocess import TimeoutExpired
from typing import NamedTuple

from fr_agent.model import SETUP_RECORDER
from tests.compat.interpreter import Interpreter
from tests.compat.suites import suite_of
from tests.support import wait_for

HANG_SECONDS = 240  # without a test's end


class Outcome(NamedTuple):
    status: str
    detail: str = ""


class Witness:
    """What the daemon has seen. It keeps only a few ended jobs, so it must be asked often."""

    def __init__(self, server):
        self.server = server
        self.ranks = set()  # as (job, pid)
        self.collectives = {}  # by job and rank, for the ranks that have sent a record

    def look(self):
        for job, _ in self.server.jobs():
            for number, rank in job.ranks.items():
                self.ranks.add((job.name, rank.pid))
                if rank.last:
                    self.collectives[job.name, number] = sum(
                        max(progress.issued, 0)
                        for key, progress in rank.progress.items()
                        if job.groups[key].recorder != SETUP_RECORDER
                    )

    def has_seen(self, job, ranks, collectives):
        return all(self.collectives.get((job, rank), -1) >= collectives for rank in range(ranks))

    def confirm(self, expectations, patience):
        def confirmed():
            self.look()
            expectations[:] = [each for each in expectations if not self.has_seen(**each)]
            return not expectations

        wait_for(confirmed, ("the daemon to see these ranks' records", expectations), patience)


class Trial:
    def __init__(self, lab, python, patience=30):
        """`patience` is for how many seconds the daemon may lag."""
        self._lab, self._patience, self._numbers = lab, patience, itertools.count()
        self.python = Interpreter(python, lab.path / "venv")
        self.witness = Witness(lab.serve())

    def _start(self, command, arguments, env):
        out = self._lab.path / f"results{next(self._numbers)}"
        out.touch()
        env = env | {"FR_AGENT_JOB": out.name, "TMPDIR": str(self._lab.path), "PYTHONPATH": ""}
        env["PYTHONDONTWRITEBYTECODE"] = ""  # or each of a thousand children compiles the hook
        runner = [self.python.path, "-m", "tests.compat.runner", command, out, *arguments]
        return self._lab.start(runner, env, start_new_session=True), out

    def names(self, *suites):
        process, out = self._start("list", suites, {})
        assert process.wait(HANG_SECONDS) == 0, f"cannot load {suites}:\n{process.output}"
        return json.loads(out.read_text())

    def run(self, names, hooked):
        """Each test's outcome. After a test that ends the runner, a new one runs the rest."""
        outcomes = {}
        while left := [name for name in names if name not in outcomes]:
            lines, ending = self._run_once(left, hooked)
            ended = {line["name"]: Outcome(line["status"], line["detail"]) for line in lines}
            if ending:
                reached = left.index(lines[-1]["name"]) + 1 if lines else 0
                left = left[: reached + 1]
                ended[left[-1]] = ending
            # A test has no line if the set-up of its class failed, or skipped it.
            outcomes |= {name: ended.get(name, Outcome("not run")) for name in left}
        return outcomes

    def _run_once(self, names, hooked):
        """The runner's lines, and the outcome of the test that it did not survive, if any."""
        env = {"FR_AGENT_SOCKET": str(self.witness.server.socket)} if hooked else {}
        if suite_of(names[0]).ranks != "own":
            env |= {"RANK": "0", "WORLD_SIZE": "1"}
        process, out = self._start("run", names, env)
        ending = self._wait(process, out, hooked)
        lines = [json.loads(line) for line in out.read_text().splitlines()]
        if hooked and not ending:
            passed = [line["expected"] for line in lines if line["status"] == "pass"]
            self.witness.confirm(passed, self._patience)
        return lines, ending

    def _wait(self, process, out, hooked):
        while time.time() - out.stat().st_mtime < HANG_SECONDS:
            try:
                code = process.wait(1)
            except TimeoutExpired:
                if hooked:
                    self.witness.look()
            else:
                return code and Outcome("crash", f"exit code {code}\n{process.output[-4000:]}")
        process.end()
        return Outcome("hang", process.output[-4000:])

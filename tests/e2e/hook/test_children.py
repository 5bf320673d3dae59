"""A job's children behave as they do without the hook."""

import os
import sys

import pytest

from tests.support import wait_for

PYTHON = os.environ.get("JOB_PYTHON", sys.executable)
ACTOR = """
import multiprocessing, subprocess, sys
context = multiprocessing.get_context(sys.argv[1])
class Actor(context.Process):
    def prefetch(self): pass
    def run(self):
        child = multiprocessing.get_context("spawn").Process(target=self.prefetch)
        child.start(), child.join()
        print(child.exitcode, sorted(vars(self)), sorted(vars(child._popen)), flush=True)
        raise LookupError("no such shard")
class Adopted(context.Process):
    def __init__(self):
        super().__init__()
        self.run = self.work
    def work(self): print(self.run == self.work, flush=True)
if __name__ == "__main__":
    (tool := subprocess.Popen(["true"])).wait()
    print(sorted(vars(tool)), flush=True)
    for process in Actor(), Adopted():
        process.start(), process.join()
        print(process.exitcode, flush=True)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_process_objects_pickle_as_before_and_a_subclass_reports_its_error(lab, method):
    (job := lab.path / "job.py").write_text(ACTOR)
    server = lab.serve()
    plain, hooked = (
        lab.ranks([PYTHON, job, method], socket, world=1)[0] for socket in (None, server.socket)
    )
    assert (plain.wait(60), hooked.wait(60)) == (0, 0)
    assert "LookupError: no such shard\n1\nTrue\n0\n" in plain.output
    assert hooked.output == plain.output
    (error,) = wait_for(lambda: [e for job, _ in server.jobs() for e in job.ranks[0].errors])
    assert (error.type, error.source, error.frames[0].function) == ("LookupError", "child", "run")

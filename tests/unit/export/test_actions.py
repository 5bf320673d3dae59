"""What the Slurm actions ask for, where a real Slurm cannot easily be made to refuse."""

import pytest

from fr_agent.config import Settings
from fr_agent.context import Context
from fr_agent.errors import AgentError
from fr_agent.export.act import Actions, slurm
from tests.events import gpu_fault


@pytest.fixture
def act(tmp_path, monkeypatch):
    """Acts on a fault in the last task of an array, and returns what scontrol was given."""

    def act(action, host, refused=None):
        given = []

        def ask(program, *arguments):
            if program == "scontrol" and refused in arguments:
                raise AgentError("refused")
            given.extend([" ".join(arguments)] * (program == "scontrol"))
            tasks = "101|RUNNING|gpu0||100_0\n100|RUNNING|gpu[1-2]||100_1\n"
            return tasks if program == "squeue" else ""

        monkeypatch.setattr(slurm, "_ask", ask)
        event = gpu_fault(host)
        event.job.snapshot.slurm_job = "100"
        Actions(Context(Settings(act=action, state_dir=tmp_path, act_max_nodes=1))).handle(event)
        return given

    return act


def test_one_task_of_an_array_is_requeued_and_only_once(act):
    assert act("requeue", "gpu1") == ["requeue 100_1", "update JobId=100_1 ExcNodeList=gpu1"]
    assert act("requeue", "gpu1") == []


def test_a_drain_that_was_refused_does_not_use_up_the_bound(act):
    assert act("drain", "gpu1", refused="update") == []
    assert len(act("drain", "gpu2")) == 1
    assert act("drain", "gpu1") == []

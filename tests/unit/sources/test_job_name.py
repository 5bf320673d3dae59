"""`inspect` names a job from its rank's environment, as the hook does."""

import os

import pytest

from fr_agent.sources.inspection import job_name

ADDRESS = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({}, "unnamed"),
        (ADDRESS | {"TORCHELASTIC_RUN_ID": "none"}, "node0:29500"),
        (ADDRESS | {"MASTER_ADDR": "127.0.0.1"}, f"{os.uname().nodename}:29500"),
        (ADDRESS | {"TORCHELASTIC_RUN_ID": "run", "SLURM_JOB_ID": "7"}, "7"),
    ],
)
def test_the_ranks_environment_names_the_job_and_not_our_own(environment, name, monkeypatch):
    monkeypatch.setenv("FR_AGENT_JOB", "ours")
    assert job_name(environment) == name

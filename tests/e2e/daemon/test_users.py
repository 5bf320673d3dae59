"""Users who share a daemon stay apart."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.users import ALICE, BOB, DAEMON, as_user
from tests.harness import script
from tests.support import unavailable, wait_for

WAITS = script("import threading; threading.Event().wait()")


@pytest.fixture
def server(lab):
    if os.geteuid():
        unavailable("needs root, to be other users")
    lab.path.chmod(0o777)
    return lab.serve(prefix=as_user(DAEMON))


@pytest.mark.parametrize(("second", "jobs"), [(ALICE, [[0, 1]]), (BOB, [[0], [1]])])
def test_only_the_same_user_joins_a_job_by_its_name(lab, server, second, jobs):
    for rank, user in enumerate((ALICE, second)):
        env = {"FR_AGENT_JOB": "llama"}
        lab.ranks(WAITS, server.socket, only=[rank], env=env, prefix=as_user(user), port=1)
    wait_for(lambda: sum(len(snapshot.ranks) for snapshot, _ in server.jobs()) == 2)
    assert sorted(sorted(snapshot.ranks) for snapshot, _ in server.jobs()) == jobs


def test_only_its_user_and_the_daemon_read_a_ranks_spool_files(lab, server):
    lab.ranks(WAITS, server.socket, world=1, prefix=as_user(ALICE))
    wait_for(server.jobs)
    files = list(Path(f"{server.socket}.spool").iterdir())
    assert len(files) >= 5

    def readable(user):
        commands = ([*as_user(user, reads_anything=False), "cat", path] for path in files)
        return {subprocess.run(c, capture_output=True).returncode == 0 for c in commands}

    assert [readable(user) for user in (ALICE, DAEMON, BOB)] == [{True}, {True}, {False}]

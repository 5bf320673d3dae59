"""The guard of conftest.py."""

import os
import subprocess

import pytest

STARTS = {
    "subprocess": lambda: subprocess.run(["true"]),
    "fork": lambda: os.fork() or os._exit(0),
    "posix_spawn": lambda: os.posix_spawnp("true", ["true"], {}),
    "system": lambda: os.system("true"),
}


@pytest.fixture(scope="module")
def refusal_in_a_fixture():
    with pytest.raises(pytest.fail.Exception) as refusal:
        subprocess.run(["true"])
    return str(refusal.value)


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_a_unit_test_cannot_start_a_process(start):
    with pytest.raises(pytest.fail.Exception, match="belongs in tests/e2e"):
        start()


def test_nor_can_its_fixtures(refusal_in_a_fixture):
    assert "belongs in tests/e2e" in refusal_in_a_fixture

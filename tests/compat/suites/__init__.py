"""The suites. This folder is imported by the Python under test, which has no fr-agent."""

from typing import NamedTuple


class Suite(NamedTuple):
    module: str
    # Which processes are ranks:
    # "own": those that each test starts, which call init_process_group.
    # "runner": the one that runs the tests. Its children are a rank's workers.
    # "all": also every Python that a test starts, since that is where these suites do their work.
    ranks: str


SUITES = {
    "distributed": Suite(f"{__name__}.distributed", "own"),
    "fork": Suite(f"{__name__}.fork", "runner"),
    "spawn": Suite(f"{__name__}.spawn", "runner"),
    "forkserver": Suite(f"{__name__}.forkserver", "runner"),
    "subprocess": Suite("test.test_subprocess", "runner"),
    "signal": Suite("test.test_signal", "all"),
    "threading": Suite("test.test_threading", "all"),
    "faulthandler": Suite("test.test_faulthandler", "all"),
}
ALL = SUITES | {"canaries": Suite(f"{__name__}.canaries", "runner")}


def suite_of(test):
    """A test's name is SUITE.CLASS.METHOD."""
    return ALL[test.partition(".")[0]]

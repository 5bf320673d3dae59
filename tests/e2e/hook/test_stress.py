import sys

from tests.stress import trial


def test_a_hook_at_100_times_its_rate_spares_a_job_that_forks_collects_and_is_suspended(lab):
    trial.run(lab, sys.executable, seed=0, seconds=8)

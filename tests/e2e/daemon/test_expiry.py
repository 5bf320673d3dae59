"""What the daemon keeps of a job goes with the job."""

import gc
import weakref

import pytest

from fr_agent import garbage
from fr_agent.config import Settings
from fr_agent.daemon.node import Daemon
from tests.harness import scenario
from tests.support import wait_for


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def test_an_expired_jobs_rings_are_freed(lab, monkeypatch, no_automatic_collection):
    monkeypatch.setattr(garbage, "_EVERY_SECONDS", 1.0)
    settings = Settings(
        socket=str(lab.path / "agent.sock"),
        state_dir=str(lab.state),
        metrics_address="",
        page_address="",
        gpu=False,
        job_expiry=1,
    )
    with Daemon(settings) as daemon:

        def rank_records():
            with daemon.jobs.lock:
                every = [process.records for process in daemon.jobs.processes.values()]
                read = [b for b in every if any(r.call.op == "all_reduce" for r in b.ordered())]
            return len(read) == 2 and list(map(weakref.ref, read))

        ranks = lab.ranks(scenario("stalls"), settings.socket)
        kept = wait_for(rank_records)
        for rank in ranks:
            rank.end()
        wait_for(lambda: not daemon.jobs.processes)
        wait_for(lambda: all(reference() is None for reference in kept))

"""Incidents across a restart of the daemon, and on a stuck disk."""

import pytest

from fr_agent.config import Settings
from fr_agent.context import Context
from fr_agent.daemon import dispatch
from fr_agent.export.incident_files import IncidentFiles
from fr_agent.store.incidents import Incidents
from tests.builders import NOW, World, stack
from tests.dispatching import Listener, hang, observed, started
from tests.support import wait_for


def later_hang():
    return World(4).issue(range(4)).issue(range(4)).wait([0, 1, 3]).set([2], at=stack("load"))


@pytest.mark.parametrize(
    ("world", "command", "started_at", "incidents"),
    [
        (hang, "watch", 0, 1),
        (later_hang, "watch", 0, 2),
        (hang, "watch", NOW + 50, 2),
        (hang, "serve", 0, 2),
    ],
    ids=["the same", "a later hang", "a rerun", "another command"],
)
def test_a_restart_resumes_only_the_same_failure(tmp_path, world, command, started_at, incidents):
    after = observed(world(), NOW + 100)
    after.snapshot.started_at = started_at
    for by, job in (("watch", observed(hang())), (command, after)):
        context = Context(Settings(state_dir=str(tmp_path)), by)
        dispatcher = started(IncidentFiles(context), context=context)
        dispatcher.take("a", job)
        dispatcher.close()
    assert len(Incidents(tmp_path).summaries()[0]) == incidents


def test_a_stuck_disk_holds_up_no_verdict_and_what_its_queue_dropped_is_saved_later(monkeypatch):
    monkeypatch.setattr(dispatch, "_SAVE_SECONDS", 0.01)
    store, console, jobs = Listener(), Listener(), "abcdef"
    store.stores_incidents, store.event_types, store.max_queued = True, ("incident",), 2
    console.event_types = ("opened", "changed")
    store.allowed.clear()
    (traces := Listener()).event_types = ("incident",)
    dispatcher = started(store, console, traces)
    for job in jobs:
        dispatcher.take(job, observed(hang()))
    wait_for(lambda: len(console.events) == len(jobs))
    assert {event.finding.incident for event in console.events} == {""}
    assert not any(map(dispatcher.is_saved, jobs)) and not traces.events
    store.allowed.set()
    wait_for(lambda: dispatcher.publish(jobs, NOW) and len(console.of("changed")) == len(jobs))
    dispatcher.close()
    assert all(map(dispatcher.is_saved, jobs)) and len(traces.events) == len(jobs)
    assert {e.finding.incident for e in console.of("changed")} == {
        e.incident.id for e in store.events
    }

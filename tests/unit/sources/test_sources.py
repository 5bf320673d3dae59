"""Sources add facts about ranks, and cannot harm the daemon."""

import threading

import pytest

from fr_agent.context import Context
from fr_agent.model import Thread
from fr_agent.sources.source import Poller, Source
from fr_agent.store.process import Facts
from fr_agent.store.registry import Registry
from fr_agent.wire.messages import Hello
from tests.builders import NOW, stack
from tests.support import wait_for

HELLO = Hello("hook-0", "job", 0, 2)


def threads(function):
    return (Thread("main", stack(function), main=True),)


def polling(observe):
    context, jobs = Context(), Registry(0)
    jobs.greet(HELLO, NOW)
    source = Source(context)
    source.name, source.observe = "logs", observe
    return Poller(source, jobs, context.health), jobs, context.health


def ranks(jobs):
    (attempt,) = jobs.attempts
    return attempt.snapshot(NOW, 10).ranks


def test_a_slow_source_is_not_waited_for_or_called_twice_and_its_facts_still_arrive(monkeypatch):
    calls, allowed = [], threading.Event()

    def observe(targets):
        calls.append(targets)
        allowed.wait()
        yield Facts(targets[0].hello, NOW, threads("load"))

    poller, jobs, _ = polling(observe)
    poller.poll()
    monkeypatch.setattr("fr_agent.sources.source._WAIT_SECONDS", 3600)
    later_polls = threading.Thread(target=lambda: [poller.poll() for _ in range(3)], daemon=True)
    later_polls.start()
    wait_for(lambda: not later_polls.is_alive(), "polls that do not wait for the source")
    allowed.set()
    wait_for(lambda: ranks(jobs)[0].threads == threads("load"))
    assert len(calls) == 1


def test_a_failing_source_is_counted_and_called_again():
    poller, _, health = polling(lambda targets: 1 / 0)
    wait_for(lambda: poller.poll() or health.counts()["internal_errors"] >= 2)
    assert list(health.counts_by_component()) == [("component_failures", "logs")]


@pytest.mark.parametrize("order", [1, -1])
def test_the_newest_stacks_win_in_whatever_order_they_arrive(order):
    _, jobs, _ = polling(None)
    for origin, at in [("py_spy", NOW - 4), ("hook", NOW - 1), ("spool", NOW - 2)][::order]:
        jobs.add_facts(origin, Facts(HELLO, at, threads(origin)))
    assert ranks(jobs)[0].threads == threads("hook")
    ending = jobs.processes[HELLO.token].ending
    ending.at, ending.stacks_written = NOW, True
    assert ranks(jobs)[0].threads == threads("spool")


def test_facts_about_a_process_that_has_expired_do_not_bring_it_back():
    _, jobs, _ = polling(None)
    jobs.add_facts("py_spy", Facts(Hello("gone-1", "job", 1, 2), NOW, threads("load")))
    assert (list(jobs.processes), list(ranks(jobs))) == ([HELLO.token], [0])

"""Sources add facts about ranks, and cannot harm the daemon."""

import signal
import threading
import time
from dataclasses import replace

import pytest

from fr_agent.config import Settings
from fr_agent.context import Context
from fr_agent.daemon.node import Daemon
from fr_agent.model import Thread
from fr_agent.sources.source import Poller, Source
from fr_agent.store.process import Ending, Facts, Process
from fr_agent.store.registry import Registry
from fr_agent.wire.convert import Hello
from tests.builders import NOW, error, stack
from tests.harness import script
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


def test_a_slow_source_is_not_waited_for_or_called_twice_and_its_facts_still_arrive():
    calls, allowed = [], threading.Event()

    def observe(targets):
        calls.append(targets)
        allowed.wait()
        yield Facts(targets[0].hello, NOW, threads("load"))

    poller, jobs, _ = polling(observe)
    began = time.monotonic()
    for _ in range(100):
        poller.poll()
    assert time.monotonic() - began < 3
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


def test_a_source_introduces_a_rank_whose_records_are_unknown_until_a_hook_reports_it():
    facts = Facts(Hello("logs-1", "job", 1, 2), NOW, errors=(error("bad row"),))
    poller, jobs, _ = polling(lambda targets: [facts, facts])
    poller.poll()
    rank = wait_for(lambda: (rank := ranks(jobs).get(1)) and rank.errors and rank)
    assert (len(rank.errors), rank.current, rank.whole) == (1, False, False)
    jobs.greet(Hello("hook-1", "job", 1, 2), NOW)
    assert [(rank.current, rank.whole) for rank in ranks(jobs).values()] == [(True, True)] * 2


def test_the_spool_changes_a_process_only_under_the_lock(lab, monkeypatch):
    settings = Settings(socket=str(lab.path / "agent.sock"), state_dir=str(lab.state), gpu=False)
    daemon, unlocked = Daemon(replace(settings, metrics_address="", page_address="")), []

    def checked(self, name, value):
        if not daemon.jobs.lock.locked():
            unlocked.append(name)
        object.__setattr__(self, name, value)

    for kind in (Process, Ending):
        monkeypatch.setattr(kind, "__setattr__", checked)
    with daemon:
        (rank,) = lab.ranks(script("import signal; signal.pause()"), settings.socket, world=1)
        wait_for(lambda: any(process.pid for process in list(daemon.jobs.processes.values())))
        rank.send_signal(signal.SIGSTOP)
        wait_for(lambda: daemon.states and daemon.states[0].snapshot.ranks[0].status == "stopped")
        rank.kill()
        wait_for(lambda: daemon.states[0].snapshot.ended)
    assert unlocked == []


@pytest.mark.parametrize(("library", "status"), [("PyDLL", "gil"), ("CDLL", "running")])
def test_without_the_native_library_py_spy_shows_a_held_gil(lab, library, status):
    hook = lab.path / "hook"
    lab.cli("install-hook", hook)
    for built in hook.rglob("*.so"):
        built.unlink()
    server = lab.serve()
    code = f"def holds(): ctypes.{library}(None).sleep(99)\nimport ctypes; holds()"
    lab.ranks(script(code), server.socket, world=1, env={"PYTHONPATH": str(hook)})

    def seen():
        every = [rank for snapshot, _ in server.jobs() for rank in snapshot.ranks.values()]
        inside = [r for r in every if r.threads and r.threads[0].frames[0].function == "holds"]
        return [rank.status for rank in inside] == [status]

    wait_for(seen, timeout=30)

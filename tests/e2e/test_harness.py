"""The harness fails a test in which a part of fr-agent failed, and keeps its ports."""

import errno
import socket

import pytest

from tests.harness import Lab, script
from tests.support import free_port

DAEMON = """
import os
from fr_agent.export import logs
from fr_agent.export.output import Event, Output, Worker
from fr_agent.health import Health
from fr_agent.sources.source import Poller, Source
from fr_agent.store.registry import Registry

logs.configure(os.environ["FORM"], "info")

def poll(observe):
    source = Source(None)
    source.name, source.observe = "probe", observe
    Poller(source, Registry(0), Health())._run()

def deliver(handle):
    output = Output()
    output.name, output.event_types, output.handle = "pager", ("opened",), handle
    worker = Worker(output, Health())
    worker.send(Event("opened", None, None, None))
    worker.start(), worker.finish(), worker.join()
"""
FAILURES = {
    "a source raises": "poll(lambda _: 1 / 0)",
    "an output raises": "deliver(lambda _: 1 / 0)",
    "an output cannot write": "deliver(lambda _: open('/no/such/folder/file', 'w'))",
}


def close_after(code, form="text", expected=()):
    lab = Lab()
    for text in expected:
        lab.expect_failure(text)
    try:
        assert lab.start(script(DAEMON + code), {"FORM": form}).wait(60) == 0
    finally:
        lab.close()


@pytest.mark.parametrize("form", ["text", "json"])
@pytest.mark.parametrize("code", FAILURES.values(), ids=FAILURES)
def test_a_contained_failure_fails_the_test(code, form):
    with pytest.raises(AssertionError, match="a part of fr-agent failed"):
        close_after(code, form)


def test_parts_that_work_and_a_jobs_own_error_do_not():
    own_error = "import traceback\ntry: open('/no/such')\nexcept OSError: traceback.print_exc()"
    close_after(f"poll(lambda _: ()); deliver(print)\n{own_error}")


def test_an_expected_failure_has_to_come():
    close_after(FAILURES["an output cannot write"], expected=["pager failed"])
    with pytest.raises(AssertionError, match="did not come"):
        close_after("deliver(print)", expected=["pager failed"])


def test_a_free_port_is_reserved_and_refuses_connections_until_a_server_takes_it():
    address = "127.0.0.1", free_port()
    with socket.socket() as other:
        assert other.connect_ex(address) == errno.ECONNREFUSED
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with socket.create_server(address):
        socket.create_connection(address).close()

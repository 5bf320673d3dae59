"""What the probe concludes from its queries. tests/nccl has it in real jobs."""

import hashlib
import threading

import pytest

from fr_agent.hook import native, streams, threads


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(streams, "_issuer", threading.get_ident())
    return streams.DefaultStream()


def polled(stream, main_thread, busy=True, advanced=False):
    """Whether it is held and whether that is unknown, at each poll during `main_thread`."""
    found, over = [], threading.Event()

    def poll():
        while not over.wait(0.02):
            stream.follow(busy, advanced)
            found.append((bool(stream.held_since_ns), stream.unknown))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        main_thread(found)
    finally:
        over.set()
        thread.join()
    return found


def spins_in_one_call(found):
    rounds = 100_000
    while True:
        before = len(found)
        hashlib.pbkdf2_hmac("sha256", b"", b"", rounds := rounds * 2)
        if len(found) - before >= 8:
            return


def test_a_busy_stream_is_held_while_the_main_thread_spins_in_one_call(stream):
    assert (True, False) in polled(stream, spins_in_one_call)


@pytest.mark.parametrize("poll", [{"busy": False}, {"advanced": True}])
def test_a_stream_that_is_empty_or_passes_events_is_not(stream, poll):
    assert set(polled(stream, spins_in_one_call, **poll)) == {(False, False)}


def test_nor_is_one_whose_main_thread_runs_python_between_polls(stream):
    for _ in range(5):
        thread = threading.Thread(target=stream.follow, args=(True, False))
        thread.start()
        thread.join()
        assert (stream.held_since_ns, stream.unknown) == (0, False)


def test_nothing_is_known_while_the_main_thread_waits_for_another(stream, monkeypatch):
    monkeypatch.setattr(streams, "_issuer", 1)
    found = []

    def poll():
        while len(found) < 8 and not threading.Event().wait(0.02):
            stream.follow(True, False)
            found.append((stream.held_since_ns, stream.unknown))

    thread = threading.Thread(target=poll)
    thread.start()
    thread.join()
    assert found[-1] == (0, True)

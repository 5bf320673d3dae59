"""What the probe concludes from its queries. tests/nccl has it in real jobs."""

import hashlib
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fr_agent.hook import native
from fr_agent.hook.adapters.cuda import devices, stream_probe
from fr_agent.hook.core import threads
from fr_agent.hook.core.adapter import Adapter
from tests.unit.hook.fakes import fake_cuda


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(devices, "issuer", threading.get_ident())
    return stream_probe.DefaultStream()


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
    monkeypatch.setattr(devices, "issuer", 1)
    found = []

    def poll():
        while len(found) < 8 and not threading.Event().wait(0.02):
            stream.follow(True, False)
            found.append((stream.held_since_ns, stream.unknown))

    thread = threading.Thread(target=poll)
    thread.start()
    thread.join()
    assert found[-1] == (0, True)


@pytest.fixture
def torch(monkeypatch):
    """One with a context on device 0, in a process that has no CUDA runtime."""
    made = fake_cuda(monkeypatch, {0})
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(devices, "_device", None)
    monkeypatch.setattr(devices, "issuer", 1)
    monkeypatch.setattr(devices, "_this_thread", threading.local())
    monkeypatch.setattr(stream_probe, "adapter", Adapter("stream_probe", "", ran_on=""))
    stream_probe.adapter.runs = True
    return made


def failure():
    """The reason that a probe gives once its thread has ended."""
    probe = stream_probe.Probe()
    assert threads.start(probe._run).wait(60)
    state, reason = stream_probe.adapter.state()
    assert (state, probe.device, probe.pulse(0)) == ("failed", None, b"")
    return reason


def test_the_probe_gives_up_on_rocm_without_touching_the_device(torch):
    torch.version.hip = "7.0"
    stream_probe._follow(SimpleNamespace(nccl=True))
    assert stream_probe.adapter.state() == ("off", "it does not support ROCm")
    assert stream_probe._probe is None
    torch._C._cuda_setDevice.assert_not_called()


def test_it_waits_for_a_context_and_gives_up_without_a_runtime(torch):
    torch._C._cuda_getDeviceCount = Mock(side_effect=[0] * 4 + [4] * 8)
    assert failure() == "the CUDA runtime is missing or gave an error"


def test_it_gives_up_when_no_device_is_the_ranks_own(torch):
    torch._C._cuda_hasPrimaryContext = {1, 2}.__contains__
    assert failure() == "the rank uses several GPUs"


def test_it_gives_up_at_cudas_first_error(torch, monkeypatch):
    answers = {"fr_bind_thread": iter([1]), "fr_poll_streams": iter([0, 710])}
    answers = {native.address_of(name): its for name, its in answers.items()}
    real = threads.call

    def call(function, *arguments):
        return next(answers[function]) if function in answers else real(function, *arguments)

    monkeypatch.setattr(threads, "call", call)
    assert failure() == "CUDA gave error 710"


def test_a_thread_that_cannot_be_bound_sets_its_device_only_once(torch):
    assert [devices.bind_thread() for _ in range(3)] == [False] * 3
    torch._C._cuda_setDevice.assert_called_once_with(0)

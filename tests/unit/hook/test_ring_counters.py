"""The counters of a real recorder, read in place."""

import ctypes

import pytest
import torch
import torch.distributed as dist

from fr_agent.hook.adapters.pytorch import recorders, ring_layout
from fr_agent.hook.core import loader
from tests.support import wait_for


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(loader, "loaded", {})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield recorders.FlightRecorder(torch, "gloo")
    dist.destroy_process_group()


def test_a_locked_recorder_gives_the_last_reading(recorder):
    dist.all_reduce(torch.ones(1))
    first = wait_for(recorder.counters)
    dist.all_reduce(torch.ones(1))
    address = ctypes.c_void_p.from_address(recorder._ring.handle.value + 8).value
    offset = ring_layout.read(f"{torch.__path__[0]}/include").recorder["mutex"]
    libc, mutex = ctypes.CDLL(None), ctypes.c_void_p(address + offset)
    libc.pthread_mutex_lock(mutex)
    try:
        assert recorder.counters() is first
    finally:
        libc.pthread_mutex_unlock(mutex)
    assert wait_for(lambda: recorder.counters() != first)

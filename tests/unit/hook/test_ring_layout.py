"""The ring's layout is read from PyTorch's headers, and never guessed."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from fr_agent.hook.adapters.pytorch import read_ring, recorders, ring_layout
from fr_agent.hook.core import loader

INCLUDE = Path(torch.__file__).with_name("include")
HEADER = "torch/csrc/distributed/c10d/FlightRecorder.hpp"


@pytest.mark.parametrize(
    ("old", "new", "known"),
    [
        ("size_t op_id_;", "size_t op_id_; // a comment", True),
        ("size_t op_id_;", "size_t op_id_; size_t stream_id_;", False),
        ("size_t op_id_;", "uint32_t op_id_;", False),
        ("size_t op_id_;", "", False),
        ("std::mutex mutex_;", "std::shared_mutex mutex_;", False),
        ("std::mutex mutex_;", "virtual void f(); std::mutex mutex_;", False),
    ],
)
def test_a_changed_header_is_not_guessed_at(tmp_path, old, new, known):
    others = "torch/headeronly/core/ScalarType.h", "torch/csrc/distributed/c10d/logger.hpp"
    for name in (HEADER, *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(INCLUDE / name, tmp_path / name)
    text = (INCLUDE / HEADER).read_text()
    assert old in text
    (tmp_path / HEADER).write_text(text.replace(old, new))
    assert bool(ring_layout.read(str(tmp_path))) == known


def test_without_headers_there_is_no_layout(tmp_path):
    assert ring_layout.read(str(tmp_path)) is None


@pytest.mark.parametrize(
    "address", [0, 8, 1 << 46, (1 << 64) - 1, pytest.param(id(HEADER), id="heap")]
)
def test_other_memory_is_not_taken_for_a_recorder(address):
    assert not read_ring._is_recorder(address, ring_layout.read(str(INCLUDE)).recorder, 2000)


@pytest.mark.parametrize(
    ("version", "switch", "state"),
    [
        ("2.13.0", None, ("active", "")),
        ("2.13.0+cu130", None, ("active", "")),
        ("2.13.0", "no", ("off", "")),
        ("2.13.1", "1", ("active", "")),
        *(
            (version, None, ("off", f"it has not been tested on PyTorch {version}"))
            for version in (
                "2.13.1",
                "2.13.0.dev20260601+cu130",
                "2.13.0a0+1a.nv26",
                "2.13.0+rocm7",
            )
        ),
    ],
)
def test_only_compared_releases_are_read_in_place_by_default(monkeypatch, version, switch, state):
    monkeypatch.setattr(loader, "loaded", {})
    monkeypatch.setattr(read_ring.adapter, "limit", "")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(os, "environ", {"FR_AGENT_READ_RING": switch} if switch else {})
    recorder = recorders.FlightRecorder(torch, "gloo")
    assert (read_ring.adapter.state(), recorder.reads_in_place) == (state, state[0] == "active")

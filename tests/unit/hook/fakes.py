"""A PyTorch that has contexts on some of four GPUs, and none of torch.cuda's public functions."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock


def fake_cuda(monkeypatch, contexts):
    bindings = SimpleNamespace(
        _cuda_isInBadFork=bool,
        _cuda_getDeviceCount=lambda: 4,
        _cuda_hasPrimaryContext=contexts.__contains__,
        _cuda_setDevice=Mock(),
    )
    torch = SimpleNamespace(_C=bindings, version=SimpleNamespace(hip=None))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.cuda", SimpleNamespace(_initialized=True))
    return torch

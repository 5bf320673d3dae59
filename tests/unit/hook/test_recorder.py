"""Recorder's ids and arguments."""

import threading

import pytest

from fr_agent.hook import Recorder
from fr_agent.wire.v1 import ingest_pb2 as pb


def test_threads_never_share_an_id_or_a_position(monkeypatch):
    monkeypatch.delenv("FR_AGENT_SOCKET", raising=False)
    recorder = Recorder(0, 2)
    group = recorder.group("world", [0, 1])

    def work():
        for _ in range(1000):
            group.record("all_reduce", sizes=[1024], dtype="float32").completed()

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    recorder._log.observe()
    sent = [
        r for m in recorder._log.drain() for r in pb.ReportRequest.FromString(m).records.records
    ]
    assert [(record.id, record.seq) for record in sent] == [(n, n + 1) for n in range(4000)]
    assert list(sent[0].call.sizes[0].dims) == [1024]


def test_wrong_ranks_are_named(monkeypatch):
    monkeypatch.delenv("FR_AGENT_SOCKET", raising=False)
    with pytest.raises(ValueError, match="rank 4 is not in a world of 4"):
        Recorder(4, 4)
    with pytest.raises(ValueError, match="rank 0 is not a member"):
        Recorder(0, 4).group("pair", [2, 3])

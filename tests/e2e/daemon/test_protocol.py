"""The gRPC services, used as a client in another language would use them."""

import json
import os
import pickle
import queue
import subprocess

import grpc
import pytest

from fr_agent.wire.v1 import ingest_pb2 as pb
from tests.support import program, wait_for


class Rank:
    def __init__(self, server, rank, job="typed"):
        self._outbox = queue.Queue()
        self.channel = grpc.insecure_channel(f"unix:{server.socket}")
        report = self.channel.stream_stream("/fr_agent.wire.v1.IngestService/Report")
        self.call = report(iter(self._outbox.get, None))
        self.send(hello=pb.Hello(token=f"{job}-{rank}", job=job, rank=rank, world_size=2))
        self.send(group=pb.Group(recorder="lib", name="world", ranks=[0, 1]))

    def send(self, raw=None, **body):
        self._outbox.put(raw or pb.ReportRequest(**body).SerializeToString())

    def records(self, ids, state=pb.STATE_COMPLETED):
        call = pb.Call(op="all_reduce")
        listed = [pb.Record(id=n, seq=n + 1, group="world", state=state, call=call) for n in ids]
        self.send(records=pb.Records(recorder="lib", records=listed))

    def refusal(self):
        with pytest.raises(grpc.RpcError) as raised:
            list(self.call)
        return raised.value

    def close(self):
        self._outbox.put(None)
        self.channel.close()


@pytest.fixture
def connect():
    ranks = []
    yield lambda *args, **options: ranks.append(Rank(*args, **options)) or ranks[-1]
    for rank in ranks:
        rank.close()


def test_grpcurl_finds_the_services_checks_health_and_reports(lab):
    server = lab.serve()

    def grpcurl(*arguments, data=None):
        sent = ["-d", data] if data else []
        command = [program("grpcurl"), "-plaintext", *sent, f"unix://{server.socket}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "fr_agent.wire.v1.IngestService" in grpcurl("list")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    messages = [
        {"hello": {"token": "t", "job": "by-hand", "rank": 0, "worldSize": 1}},
        {"error": {"id": "1", "type": "Panic", "message": "index \x1b[2Jout of range"}},
    ]
    grpcurl("fr_agent.wire.v1.IngestService/Report", data="\n".join(map(json.dumps, messages)))
    assert server.critical()["kind"] == "exception"
    shown = lab.cli("status", "--socket", server.socket).stdout
    assert "index \\x1b[2Jout of range" in shown
    assert "\x1b" not in shown + server.process.output


class Exploit:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_messages_are_refused_and_counted_and_harm_no_other_stream(lab, connect):
    server = lab.serve()
    good = connect(server, 0)
    unknown_group = pb.Record(group="nowhere", state=pb.STATE_QUEUED, call=pb.Call(op="x"))
    malformed = [
        {"raw": b"\xff\xff\xff"},
        {"raw_dump": pb.RawDump(recorder="gloo", data=pickle.dumps(Exploit(lab.path / "ran")))},
        {
            "raw_dump": pb.RawDump(
                recorder="gloo", data=pickle.dumps({"entries": [{"record_id": "x"}]})
            )
        },
        {"records": pb.Records(recorder="lib", records=[unknown_group])},
        {"hello": pb.Hello(token="../etc", job="j", world_size=1)},
        {"pulse": pb.Pulse(still_seconds=float("nan"))},
    ]
    for number, message in enumerate(malformed):
        bad = connect(server, 1, job=f"bad{number}")
        bad.send(**message)
        assert bad.refusal().code() == grpc.StatusCode.INVALID_ARGUMENT
    for megabytes in (33, 65):
        big = connect(server, 1, job=f"big{megabytes}")
        big.send(raw_dump=pb.RawDump(data=bytes(megabytes << 20)))
        assert big.refusal().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    good.records(range(3))
    wait_for(lambda: server.metric("fr_agent_collectives_total") == 3)
    assert server.metric("fr_agent_messages_malformed_total") == len(malformed)
    assert server.metric("fr_agent_messages_oversized_total") >= 1
    assert not (lab.path / "ran").exists()
    assert server.findings() == []


def test_past_its_limit_the_daemon_sheds_counts_and_still_names_a_hang(lab, connect):
    server = lab.serve(flags=["--max-records-per-second", 100])
    waiter, absent = connect(server, 0), connect(server, 1)
    for rank in (waiter, absent):
        rank.records(range(5000))
    waiter.records([5000], pb.STATE_STARTED)

    def verdict():
        for rank in (waiter, absent):
            rank.send(pulse=pb.Pulse())
        return server.findings()

    (finding,) = wait_for(verdict)
    assert (finding["severity"], finding["culprit_ranks"]) == ("critical", [1])
    assert server.metric("fr_agent_records_shed_total") == 2 * 4996
    assert server.metric("fr_agent_records_lost_total") == 0


def test_a_silent_rank_is_unknown_and_not_blamed(lab, connect):
    server = lab.serve(stall=5)
    waiter, silent = connect(server, 0), connect(server, 1)
    silent.records([0])
    waiter.records([0])
    waiter.records([1], pb.STATE_STARTED)
    (finding,) = wait_for(lambda: waiter.send(pulse=pb.Pulse()) or server.findings())
    assert (finding["culprit_ranks"], finding["evidence"]["unknown_ranks"]) == ([], [1])

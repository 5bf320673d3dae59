"""A job's secret opens that job and no other."""

from contextlib import closing

import grpc
import pytest

from fr_agent.cluster.tcp_store import TcpStore
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceStub
from tests.harness import scenario
from tests.support import free_port, wait_for


def test_a_jobs_secret_opens_that_job_alone(lab):
    (lab.path / "token").write_text("0123456789abcdef")
    addresses, port = [f"127.0.0.1:{free_port()}" for _ in range(2)], free_port()
    flags = ["--token-file", lab.path / "token", "--query-address"]
    servers = [lab.serve(f"n{n}", flags=[*flags, address]) for n, address in enumerate(addresses)]
    for rank, server in enumerate(servers):
        lab.ranks(scenario("stalls"), server.socket, 2, [rank], {"FR_AGENT_JOB": "a"}, port=port)
    lab.ranks(scenario("runs_until_stopped"), servers[1].socket, 1, env={"FR_AGENT_JOB": "b"})
    assert servers[1].critical()["culprit_ranks"] == [1]
    wait_for(lambda: len(servers[1].jobs()) == 2)
    with closing(TcpStore(f"127.0.0.1:{port}", "/fr-agent/a/0/2/")) as store:
        secret = store.get_or_set("secret", b"none").decode()

    def code(method, request, secret):
        with pytest.raises(grpc.RpcError) as raised:
            list(method(request, metadata=[("job-secret", secret)]))
        return raised.value.code()

    with grpc.insecure_channel(addresses[1], [("grpc.enable_http_proxy", 0)]) as channel:
        stub = QueryServiceStub(channel)
        seen = next(stub.Follow(pb.FollowRequest(), metadata=[("job-secret", secret)]))
        assert [b'"name":"a"' in job.outline for job in seen.jobs] == [True]
        assert code(stub.GetRecords, pb.GetRecordsRequest(job="b"), secret).name == "NOT_FOUND"
        assert code(stub.Tell, pb.TellRequest(report=b"x"), secret).name == "INVALID_ARGUMENT"
        for name in ("GetJobs", "GetRecords", "Follow", "Introduce", "Tell"):
            request = getattr(pb, f"{name}Request")()
            for wrong in ("", "0" * 32):
                assert code(getattr(stub, name), request, wrong).name == "UNAUTHENTICATED"
    (incident,) = lab.state.glob("incidents/*.gz")
    written = lab.cli("analyze", "--json", incident).stdout + "".join(
        p.output for p in lab.processes
    )
    assert len(secret) == 32 and secret not in written

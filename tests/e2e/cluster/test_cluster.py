"""Finding daemons, guarding their TCP port, and merging their snapshots."""

import json
import socket
import subprocess

import grpc
import pytest

from tests.harness import script
from tests.support import free_port, program, wait_for


def test_dump_takes_one_job_from_the_daemons_that_answer(lab):
    server, folder = lab.serve(), lab.path / "dump"
    code = """
import threading, fr_agent.hook
fr_agent.hook.Recorder(0, 1).group("world", [0]).record("barrier").completed()
threading.Event().wait()
"""
    for name in "ab":
        lab.ranks(script(code), server.socket, world=1, env={"FR_AGENT_JOB": name})
    wait_for(lambda: server.metric("fr_agent_collectives_total") == len(server.jobs()) == 2)
    ask = ["dump", folder, "--agents", f"unix:{server.socket},unix:{lab.path}/gone"]
    assert "name one of a, b" in lab.cli(*ask).stderr
    assert "no record of epoch 9" in lab.cli(*ask, "--job", "a", "--epoch", 9).stderr
    done = lab.cli(*ask, "--job", "a")
    assert (done.returncode, "cannot reach unix:" in done.stderr) == (0, True)
    (folder / "trace_0").rename(folder / "trace_5")
    assert "trace_5 is left from another dump" in lab.cli(*ask, "--job", "a").stderr


def test_tcp_needs_a_token_and_serves_only_queries(lab):
    address = f"127.0.0.1:{free_port()}"
    refused = lab.cli("serve", "--socket", lab.path / "s", "--query-address", address)
    assert (refused.returncode, "needs a token or mutual TLS" in refused.stderr) == (2, True)
    (lab.path / "right").write_text("\ufeff0123456789abcdef\r\n")
    (lab.path / "wrong").write_text("fedcba9876543210")
    server = lab.serve(flags=["--query-address", address, "--token-file", lab.path / "right"])
    assert (
        lab.cli("status", "--agents", address, "--token-file", lab.path / "right").returncode == 0
    )
    ask = ["status", "--agents", address]
    assert "none was given)\nPass --token-file" in lab.cli(*ask).stderr
    assert "refused the token" in lab.cli(*ask, "--token-file", lab.path / "wrong").stderr
    assert server.metric("fr_agent_queries_refused_total") == 2
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        report = channel.stream_stream("/fr_agent.wire.v1.IngestService/Report")
        with pytest.raises(grpc.RpcError) as raised:
            list(report(iter([b""]), metadata=[("authorization", "Bearer 0123456789abcdef")]))
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_mutual_tls(lab):
    def certificate(name, *signer):
        key, crt = lab.path / f"{name}.key", lab.path / f"{name}.crt"
        command = [
            program("openssl"),
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        command += ["-nodes", "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}"]
        subprocess.run(
            [*command, "-keyout", key, "-out", crt, *signer], check=True, capture_output=True
        )
        return ["--tls-cert", crt, "--tls-key", key, "--tls-ca", lab.path / "ca.crt"]

    certificate("ca")
    signed = ["-CA", lab.path / "ca.crt", "-CAkey", lab.path / "ca.key"]
    address = f"127.0.0.1:{free_port()}"
    lab.serve(flags=["--query-address", address, *certificate("agent", *signed)])
    ask = ["status", "--agents", address, "--tls-name", "agent"]
    assert lab.cli(*ask, *certificate("reader", *signed)).returncode == 0
    assert lab.cli(*ask, *certificate("self-signed")).returncode == 2
    assert lab.cli(*ask, "--tls-ca", lab.path / "ca.crt").returncode == 2


def test_status_raises_its_descriptor_limit_or_says_that_it_cannot(lab):
    server = lab.serve()
    for number in range(100):
        (lab.path / str(number)).symlink_to(server.socket)
    agents = ",".join(f"unix:{lab.path}/{number}" for number in range(100))

    def status(option):
        limit = ["sh", "-c", f'ulimit {option} 64 && exec "$@"', "sh"]
        done = lab.cli("status", "--json", "--agents", agents, prefix=limit)
        return [node["reason"] for node in json.loads(done.stdout)["unreachable"]], done.stderr

    assert status("-Sn") == ([], "")
    reasons, warning = status("-n")
    assert reasons == ["not asked: `ulimit -Hn` is too low here"] * 84
    assert "84 of 100 daemons are not asked, because this process may open only 64" in warning


def test_a_daemon_that_never_answers_is_named(lab):
    server = lab.serve()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        agents = f"unix:{server.socket},{address}"
        done = lab.cli("status", "--json", "--agents", agents, "--agent-deadline", 5)
    assert [(n["address"], n["reason"]) for n in json.loads(done.stdout)["unreachable"]] == [
        (address, "no answer in time")
    ]

"""Real Gloo jobs across network namespaces, with a daemon in each."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.harness import SCENARIOS, STALL, scenario
from tests.support import FR_AGENT, program, unavailable, wait_for

TOKEN = "0123456789abcdef0123"


def is_brief_lateness(finding):
    figures = finding["evidence"].get("figures", {})
    return finding["kind"] == "straggler" and figures["late_until"] - figures["late_since"] < 3


class Cluster:
    """Two nodes joined by two links: `job` carries the training, `ops` the agents."""

    def __init__(self, lab):
        self.lab, self.ip = lab, program("ip")
        self.names = [f"fr{os.getpid()}n{node}" for node in range(2)]
        (lab.path / "token").write_text(TOKEN + "\n")
        self.flags = ["--token-file", lab.path / "token"]
        self.remote = ["--agents", "10.77.1.[1-2]", "--stall-after", str(STALL), *self.flags]

    def build(self):
        def ip(*arguments):
            subprocess.run([self.ip, *arguments], check=True)

        for name in self.names:
            ip("netns", "add", name)
            ip("-n", name, "link", "set", "lo", "up")
        for net, link in enumerate(("job", "ops")):
            ip(
                "-n",
                self.names[0],
                "link",
                "add",
                link,
                "type",
                "veth",
                "peer",
                link,
                "netns",
                self.names[1],
            )
            for node, name in enumerate(self.names):
                ip("-n", name, "addr", "add", f"10.77.{net}.{node + 1}/24", "dev", link)
                ip("-n", name, "link", "set", link, "up")
        self.servers = [
            self.lab.serve(
                f"node{node}",
                prefix=self.inside(node),
                flags=["--query-address", f"10.77.1.{node + 1}:9479", *self.flags],
            )
            for node in range(2)
        ]

    def inside(self, node):
        # Names resolve from this file alone, so that nothing waits for a name server.
        hosts, switch = self.lab.path / "hosts", self.lab.path / "nsswitch"
        hosts.write_text(
            "127.0.0.1 localhost\n10.77.0.1 node0\n10.77.0.2 node1\n"
            "10.77.1.1 agents\n10.77.1.2 agents\n"
        )
        switch.write_text("hosts: files\npasswd: files\ngroup: files\n")
        setup = f"mount --bind {hosts} /etc/hosts; mount --bind {switch} /etc/nsswitch.conf"
        enter = [self.ip, "netns", "exec", self.names[node], "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", f'{setup}; hostname node{node}; exec "$@"', "sh"]

    def job(self, name):
        """Ranks 0 and 1 on the first node, and rank 2 on the second."""
        env = {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": "job"}
        return [
            self.lab.ranks(scenario(name), server.socket, 3, only, env, self.inside(node), 29500)
            for node, (server, only) in enumerate(zip(self.servers, ([0, 1], [2]), strict=True))
        ]

    def status(self, *flags):
        done = self.lab.cli("status", "--json", *self.remote, *flags, prefix=self.inside(0))
        jobs = json.loads(done.stdout)["jobs"]
        for job in jobs:  # `status` takes a core, which can make a rank late for a moment
            job["findings"] = [f for f in job["findings"] if not is_brief_lateness(f)]
        return jobs

    def verdict(self):
        return wait_for(
            lambda: [
                f for job in self.status() for f in job["findings"] if f["severity"] == "critical"
            ]
        )

    def watch(self):
        flags = [
            "--metrics-address",
            "off",
            "--page-address",
            "off",
            "--state-dir",
            self.lab.path / "watch",
        ]
        return self.lab.start([*self.inside(0), FR_AGENT, "watch", *self.remote, *flags])


@pytest.fixture
def cluster(lab):
    if os.geteuid():
        unavailable("needs root, for network namespaces")
    made = Cluster(lab)
    try:
        made.build()
        yield made
    finally:
        for name in made.names:
            subprocess.run([made.ip, "netns", "del", name])


def test_a_remote_culprit_is_named_only_from_every_nodes_view(lab, cluster):
    watch = cluster.watch()
    cluster.job("pauses")
    (finding,) = cluster.verdict()
    assert (finding["kind"], finding["culprit_ranks"]) == ("missing_rank", [2])
    assert "Rank 2 (node1)" in finding["summary"]
    assert finding["evidence"]["stacks"][0]["frames"][-1].startswith("<module>")
    (local,) = wait_for(cluster.servers[0].findings)
    assert (local["severity"], local["culprit_ranks"]) == ("warning", [])
    assert cluster.servers[1].findings() == []
    assert cluster.status("--agents", "agents")[0]["coverage"]["reporting"] == 3

    wait_for(lambda: list((lab.path / "watch").glob("incidents/*.gz")))
    saved = lab.cli("incidents", "last", "--state-dir", lab.path / "watch").stdout
    assert "until_exists" in saved
    lab.touch("resume")
    wait_for(lambda: "RESOLVED missing_rank" in watch.output)


def test_a_killed_node_is_named_with_its_ranks(lab, cluster):
    watch = cluster.watch()
    _, remote = cluster.job("pauses")
    wait_for(lambda: "CRITICAL" in watch.output)
    lab.touch("resume")
    wait_for(lambda: "RESOLVED" in watch.output)
    cluster.servers[1].process.send_signal(signal.SIGSTOP)
    remote[0].kill()
    cluster.servers[1].process.kill()
    wait_for(lambda: "Node node1, with rank 2, does not answer" in watch.output)
    (job,) = cluster.status()
    assert [(node["address"], node["ranks"]) for node in job["coverage"]["unreachable"]] == [
        ("10.77.1.2:9479", [2])
    ]
    assert [finding["culprit_ranks"] for finding in job["findings"]] == [[]]


def test_a_partition_of_the_jobs_network_blames_nobody(lab, cluster):
    cluster.job("runs_until_stopped")
    lab.wait_for_files("running0", "running1", "running2")
    assert [job["findings"] for _ in range(3) for job in cluster.status()] == [[]] * 3
    rules = (
        'table inet cut { chain in { type filter hook input priority 0; iifname "job" drop; }; }'
    )
    for node in range(2):
        subprocess.run(
            [*cluster.inside(node), program("nft"), "-f", "-"], input=rules, text=True, check=True
        )
    (finding,) = cluster.verdict()
    assert (finding["kind"], finding["culprit_ranks"]) == ("stuck_collective", [])


def test_a_resize_and_a_restart_are_new_attempts_on_every_node(lab, cluster):
    def launch(node):
        command = [
            *cluster.inside(node),
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nnodes=1:2",
        ]
        command += [
            "--max-restarts=3",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=node0:29400",
            "--rdzv-id=elastic",
        ]
        command += ["--rdzv-conf=last_call_timeout=8", SCENARIOS, "runs_until_stopped"]
        env = {"FR_AGENT_SOCKET": str(cluster.servers[node].socket), "GLOO_SOCKET_IFNAME": "job"}
        lab.start(command, env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})

    def training(size, after=()):
        for job in cluster.status():
            busy = [rank for rank in job["ranks"] if max(rank["issued"].values(), default=0) > 5]
            if not job["ended"] and len(busy) == size and job["attempt"] not in after:
                return job

    launch(0)
    alone = wait_for(lambda: training(1))
    launch(1)
    resized = wait_for(lambda: training(2))
    assert [job["findings"] for job in cluster.status()] == [[], []]
    victim = next(rank for rank in resized["ranks"] if rank["host"] == "node1")
    os.kill(victim["pid"], signal.SIGKILL)
    restarted = wait_for(lambda: training(2, after=[resized["attempt"]]))
    assert len({job["attempt"] for job in (alone, resized, restarted)}) == 3
    verdicts = [
        (j["attempt"], f["kind"], f["culprit_ranks"])
        for j in cluster.status()
        for f in j["findings"]
    ]
    assert verdicts == [(resized["attempt"], "rank_died", [victim["rank"]])]

"""A real Slurm on two hosts of tests/hosts.py, under the names gpu0 and gpu1."""

import os
import subprocess
from pathlib import Path

from tests.support import FR_AGENT, ROOT, program, wait_for

_CONFIG = """
ClusterName=test
SlurmctldHost=node0(10.77.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=30
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
TaskProlog={home}/prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=gpu[0-1] NodeHostname=node[0-1] NodeAddr=10.77.0.[1-2] CPUs=1 RealMemory=9999 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, hosts):
        self._hosts, self._lab, self.home = hosts, hosts.lab, hosts.lab.path / "slurm"
        home, lab = self.home, hosts.lab
        home.mkdir()
        (home / "slurm.conf").write_text(_CONFIG.format(home=home))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which needs no mount
        self.set_prolog("")
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        self.env = {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "job"}
        self.env["PATH"] = f"{Path(FR_AGENT).parent}:{os.environ['PATH']}"
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed")]
        lab.start([program("munged"), "-Ff", f"--socket={home}/munge.socket", *files])
        wait_for((home / "munge.socket").exists)
        lab.start([*hosts.inside(0), program("slurmctld"), "-D"], self.env)
        for node in range(2):
            (home / f"gpu{node}").mkdir()
            # Each step's daemon leaves slurmd's tree, but not its PID namespace.
            own = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
            slurmd = f"{program('slurmd')} -D -N gpu{node} & wait"
            lab.start([*hosts.inside(node), *own, slurmd], self.env)
        wait_for(lambda: self.nodes() == {"gpu0": "idle", "gpu1": "idle"}, "Slurm's nodes")

    def set_prolog(self, script):
        """What it prints as `export NAME=VALUE` reaches each task."""
        (self.home / "prolog").write_text(f"#!/bin/sh\n{script}\n")
        (self.home / "prolog").chmod(0o755)

    def __call__(self, *command, env=None, check=True):
        environment = self._lab.environment | self.env | (env or {})
        command = [*self._hosts.inside(0), *map(str, command)]
        done = subprocess.run(
            command, env=environment, cwd=self.home, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def nodes(self):
        return dict(
            row.split() for row in self("sinfo", "-hN", "-o%N %t", check=False).splitlines()
        )

    def submit(self, *arguments, env=None):
        script = ROOT / "deploy" / "slurm" / "train.sbatch"
        return self("sbatch", "--parsable", "--gpus-per-node=1", script, *arguments, env=env)

    def field(self, job, name):
        return self("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={name}:99")

    def output(self, job):
        path = self.home / f"slurm-{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

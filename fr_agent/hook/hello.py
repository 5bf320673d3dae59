"""The fields of a Hello that a rank and its launcher have in common."""

from __future__ import annotations

import os

from fr_agent.hook import identity, pb
from fr_agent.hook.builtin import posix

_MAX_NODE_LIST = 4096


def _first(*variables: str) -> str:
    return next(filter(None, map(os.environ.get, variables)), "")


def common(who: identity.Identity) -> bytes:
    nodes = _first("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
    pod = [_first(f"FR_AGENT_POD_{part}") for part in ("NAMESPACE", "NAME", "UID")]
    parts = (
        pb.Hello.job(who.job),
        pb.Hello.attempt(who.attempt),
        pb.Hello.rendezvous(who.rendezvous),
        pb.Hello.world_size(who.world_size),
        pb.Hello.local_world_size(who.local_world_size),
        pb.Hello.host(posix.uname().nodename),
        pb.Hello.pid(posix.getpid()),
        pb.Hello.network(who.network),
        pb.Hello.store(who.store),
        pb.Hello.node_list(nodes if len(nodes) <= _MAX_NODE_LIST else ""),
        pb.Hello.prints(identity.prints()),
        pb.Hello.owner(_first("FR_AGENT_OWNER", "SLURM_JOB_USER", "USER", "LOGNAME")),
        pb.Hello.slurm_job(_first("SLURM_JOB_ID")),
        pb.Hello.pod("/".join(pod) if all(pod) else ""),
    )
    return b"".join(parts)

"""Drains a node, or requeues a job without it."""

import os
import re
import subprocess
import time

from fr_agent import host_lists
from fr_agent.context import Context
from fr_agent.errors import AgentError
from fr_agent.export.act.step import HOUR, Step, host_to_drain
from fr_agent.export.output import Event

_REASON = "fr-agent:"
_TIMEOUT_SECONDS = 20


def _ask(*command: str) -> str:
    """It inherits our blocked signals, so the SIGTERM of a requeue does not end it."""
    # These would override our options.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SINFO_", "SQUEUE_"))}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise AgentError(f"cannot run {command[0]}: {error}") from error
    if done.returncode:
        raise AgentError(f"`{' '.join(command)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def _job(event: Event, host: str) -> tuple[str, str, str]:
    """Its id, state and excluded nodes. The host's name came from the job, and must be its own."""
    if not (job := event.job.snapshot.slurm_job).isdecimal():
        raise AgentError(f"job {event.job.report.job} is not Slurm's")
    listed = _ask("squeue", "-h", "--states=all", f"--jobs={job}", "--format=%A|%T|%N|%x|%i")
    for row in (line.split("|") for line in listed.splitlines()):
        if (
            len(row) == 5
            and row[0] == job
            and (row[1] == "PENDING" or host in host_lists.hosts(row[2]))
        ):
            return row[4], row[1], row[3]  # an array's bare id would stand for all its tasks
    raise AgentError(f"{host} is not among Slurm's nodes of job {job}. Set --node-name there.")


def _drained() -> dict[str, bool]:
    """By node: whether fr-agent drained it in the last hour."""
    rows = (
        line.split("|", 2) for line in _ask("sinfo", "-hNa", "-tdrain", "-o%N|%H|%E").splitlines()
    )
    return {
        node: reason.startswith(_REASON) and at.isdecimal() and time.time() - int(at) < HOUR
        for node, at, reason in rows
    }


def drain(event: Event, context: Context) -> Step | None:
    finding, host = event.finding, host_to_drain(event.finding)
    if not (host and event.job.leads):
        return None
    (job, state, _), drained = _job(event, host), _drained()
    if host in drained or state == "PENDING":  # an earlier reason is kept
        return None
    reason = re.sub(r"[^\w .,:-]", "", f"{_REASON} {finding.kind} in job {job}, {finding.incident}")

    def carry_out() -> None:
        _ask("scontrol", "update", f"NodeName={host}", "State=DRAIN", f"Reason={reason}")

    ours = frozenset(node for node, lately in drained.items() if lately)
    return Step(f"drain {host}", carry_out, host, ours)


def requeue(event: Event, context: Context) -> Step | None:
    if not ((host := host_to_drain(event.finding)) and event.job.leads):
        return None
    job, state, excluded = _job(event, host)
    if state != "RUNNING":
        return None

    def carry_out() -> None:
        # Only a pending job takes a new list. Slurm keeps a requeued one waiting for long enough.
        _ask("scontrol", "requeue", job)
        nodes = ",".join([*host_lists.hosts(excluded), host])
        _ask("scontrol", "update", f"JobId={job}", f"ExcNodeList={nodes}")

    return Step(f"requeue job {job} without {host}", carry_out, host, once=f"requeue {job} {host}")

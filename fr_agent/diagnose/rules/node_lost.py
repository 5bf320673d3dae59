"""A node has stopped answering, and the job waits for its ranks or has lost contact with them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.analysis.wait_graph import Operation
from fr_agent.diagnose.cause import Cause, Course, Kind, Point
from fr_agent.diagnose.state import errors
from fr_agent.diagnose.state.errors import Nature
from fr_agent.diagnose.state.failure import DEATH, Failure
from fr_agent.diagnose.view import View
from fr_agent.model import Node

KIND = Kind("node_lost", Course.HANG)


class Loss(NamedTuple):
    nodes: list[Node]
    lost_contact: bool  # ranks failed for it, as opposed to waiting


def is_communication(failure: Failure) -> bool:
    return failure.number != DEATH and errors.from_communication(failure.error)


def _outlived(view: View, node: Node) -> bool:
    """Whether its ranks took part in collectives well after its daemon fell silent."""
    since = view.now - (node.silent_seconds or 0.0) + limits.OUTLIVED_SECONDS
    recent = {
        key
        for rank in view.snapshot.ranks.values()
        for key, progress in rank.progress.items()
        if (progress.finished_ns - rank.clock_offset_ns) / 1e9 > since
    }
    return any(node.ranks[0] in view.members(key) for key in recent)


def _hosts(view: View) -> set[str]:
    return {rank.host for rank in view.snapshot.ranks.values()}


def _reason(view: View, loss: Loss) -> str:
    """It counts hosts, since `srun` may put a daemon beside each rank."""
    nodes, heard = loss.nodes, _hosts(view)
    silent = len({node.host or node.address for node in nodes})
    if any(_outlived(view, node) for node in nodes[: limits.MAX_CAUSES]):
        return "daemon_silent"
    if nodes[0].host_state != "dark":
        return "processes_gone" if loss.lost_contact and silent == 1 else "daemon_silent"
    down = {interface.host for interface in view.snapshot.interfaces if interface.state}
    if silent > len(heard) or (silent == len(heard) and down >= heard):
        return "cut_off"
    return "partition" if silent == len(heard) else "node_dark"


def _cause(view: View, loss: Loss, operations: list[Operation], hurt: list[int]) -> Cause[Loss]:
    lagging = {n for op in operations for n in op.waiting if n in view.graph.unfinished}
    upstream, leading = view.graph.upstream([*operations, *sorted(lagging)])
    theirs = sorted(n for node in loss.nodes for n in node.ranks)
    waiting = sorted({*upstream, *lagging, *hurt})
    reason, hosts = _reason(view, loss), sorted({node.host or node.address for node in loss.nodes})
    cause = Cause(
        KIND,
        reason,
        loss,
        waiting=waiting,
        unknown=theirs,
        at=Point.of(operations[0]) if operations else None,
        operations=leading,
        blocked_seconds=view.blocked_seconds(waiting),
        identity="node lost",
        hosts=hosts,
    )
    if reason == "cut_off":
        down = [interface for interface in view.snapshot.interfaces if interface.state]
        return replace(cause, hosts=(), interfaces=down)
    if reason in ("partition", "daemon_silent"):
        return replace(cause, suspects=theirs, tie=reason == "partition")
    return replace(cause, culprits=theirs, blame="machine" if reason == "node_dark" else "unknown")


def _cut_short(view: View) -> list[Operation]:
    """A node that goes dark in mid-operation lets some ranks finish it, and not the others."""
    ends = view.dead_ends
    blamed = (rank.number for absence in ends.absences for rank in absence.ranks)
    unfinished = (op for number in blamed for op in view.graph.unfinished.get(number, []))
    return [*ends.doubts, *unfinished]


def find(view: View) -> Iterator[Cause[Loss]]:
    listed = view.snapshot.unreachable
    silent = [n for n in listed if n.ranks and n.host_state and n.silent_seconds is not None]
    if not silent:
        return
    # Beside a host that is dark, a daemon that is merely down explains nothing.
    dark = [node for node in silent if node.host_state == "dark"]
    nodes, failures = dark or silent, view.origins.failures
    if not all(dark and is_communication(failure) for failure in failures):
        return
    theirs = {number for node in nodes for number in node.ranks}
    stalled = view.dead_ends.operations + (_cut_short(view) if dark else [])
    operations = [op for op in dict.fromkeys(stalled) if not theirs.isdisjoint(op.unknown)]
    hurt = [rank.number for rank in view.aborted if dark or rank.suffered is Nature.PEER_GONE]
    hurt += [failure.rank for failure in failures]
    if dark:  # a launcher that loses its store stops the ranks
        hurt += [rank.number for rank in view.troubled if rank.was_stopped and rank.waits]
    if operations or hurt:
        yield _cause(view, Loss(nodes, bool(hurt)), operations, hurt)

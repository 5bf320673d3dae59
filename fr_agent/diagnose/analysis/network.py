"""Finds the host or link whose network evidence differs from its peers'."""

from collections import Counter
from typing import NamedTuple

from fr_agent.diagnose.state.rank import RankState
from fr_agent.model import Interface, Snapshot


class Oddity(NamedTuple):
    reason: str
    hosts: list[str]
    interfaces: list[Interface]


def _retransmitting(interfaces: list[Interface], ranks: list[RankState]) -> Oddity | None:
    """The interface at one end of every connection that retransmits, or the two of the only one."""
    owners = {address: each for each in interfaces for address in each.addresses}
    pairs = {
        frozenset((each.local, each.peer))
        for rank in ranks
        for each in rank.facts.retransmitting
        if each.local in owners and each.peer in owners and each.local != each.peer
    }
    ends = Counter(address for pair in pairs for address in pair)
    common = [owners[address] for address in sorted(ends) if ends[address] == len(pairs)]
    return Oddity("retransmits", sorted({e.host for e in common}), common) if common else None


def find(snapshot: Snapshot, ranks: list[RankState]) -> Oddity | None:
    """`ranks` are those of the operation that is stuck."""
    hosts = {rank.facts.host for rank in ranks}
    interfaces = [each for each in snapshot.interfaces if each.host in hosts]
    if len(hosts) < 2:
        return None
    for reason, odd in (
        ("link_down", [each for each in interfaces if each.state]),
        ("link_errors", [each for each in interfaces if each.errors]),
    ):
        if 0 < 2 * len(theirs := {each.host for each in odd}) <= len(hosts):
            return Oddity(reason, sorted(theirs), odd)
    return _retransmitting(interfaces, ranks)

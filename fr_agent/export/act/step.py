"""What an action would do."""

from collections.abc import Callable
from typing import NamedTuple

from fr_agent.model import Finding

HOUR = 3600.0


class Step(NamedTuple):
    text: str  # what follows "would"
    carry_out: Callable[[], None]
    takes_out: str = ""  # a node
    taken_elsewhere: frozenset[str] = frozenset()  # in the last hour, as the scheduler remembers
    once: str = ""  # a step of this name is not repeated within the hour


def host_to_drain(finding: Finding) -> str:
    remedy = finding.remedy
    return remedy.hosts[0] if remedy and remedy.action == "drain" and len(remedy.hosts) == 1 else ""

"""What a round of diagnosis gives the dispatcher for one job."""

from collections.abc import Callable
from dataclasses import dataclass

from fr_agent.diagnose import Diagnosis
from fr_agent.model import Record, Report, Snapshot


@dataclass
class Observed:
    """One job at one moment."""

    snapshot: Snapshot
    diagnose: Callable[[], Diagnosis]
    records: Callable[[], dict[int, list[Record]]]  # called only for an incident
    earlier: "Observed | None" = None  # a moment that no daemon saw, to be diagnosed first
    own: Snapshot | None = None  # this node's part, if `snapshot` holds other nodes' too


@dataclass
class Deferred:
    """This node's part of a job whose findings come from its leader."""

    snapshot: Snapshot
    report: Report  # the leader's if `is_news`; else one without findings, for a job that is new
    is_news: bool
    leads: bool

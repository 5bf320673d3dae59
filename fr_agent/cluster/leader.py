"""The work of the node that leads a job: it diagnoses the whole, and tells every node."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fr_agent.cluster.fleet import Fleet
from fr_agent.cluster.link import Link, Verdict
from fr_agent.cluster.lookout import SMALL_JOB, Lookout
from fr_agent.cluster.merge import merge_members
from fr_agent.cluster.roster import Member
from fr_agent.diagnose import Diagnosis, Thresholds
from fr_agent.model import Record, Report, Snapshot
from fr_agent.wire.reports import pack_report

_MAX_RINGS = 8  # fetched for an incident


class Look(NamedTuple):
    snapshot: Snapshot
    diagnosis: Diagnosis
    covered: dict[str, int]  # by label: the alarm that it takes into account
    records: dict[int, list[Record]]  # from other nodes


class Leader:
    def __init__(self, fleet: Fleet, own_label: str, thresholds: Thresholds) -> None:
        self._fleet, self._own = fleet, own_label
        self._lookout = Lookout(fleet, None, thresholds, partial(merge_members, own_label))
        self._version = -1
        self._rings: dict[int, list[Record]] = {}
        self._rings_for: object = None
        self._told: Report | None = None

    def step(self) -> Look | None:
        """It may take seconds."""
        fleet, lookout, now = self._fleet, self._lookout, time.monotonic()
        if self._version != fleet.version:
            self._version, links = fleet.version, fleet.links.values()
            lookout.update([(link, its) for link in links for its in link.summaries[-1:]], now)
        while fleet.blocks:
            lookout.trends.add(fleet.blocks.popleft(), now)
        if not all(link.heard or link.silence for link in fleet.links.values()):
            return None  # some have yet to answer or fail
        for snapshot, diagnose in lookout.step().values():
            diagnosis = diagnose()
            if not diagnosis.settling:
                records = self._records(snapshot, diagnosis.report)
                return Look(snapshot, diagnosis, lookout.covered, records)
        return None

    def _records(self, snapshot: Snapshot, report: Report) -> dict[int, list[Record]]:
        """The rings of the ranks that a verdict names, and in a small job all that is pending."""
        critical = [finding for finding in report.findings if finding.severity == "critical"]
        named = [n for finding in critical for n in finding.culprit_ranks or finding.suspect_ranks]
        wanted = set(named[:_MAX_RINGS])
        if self._rings_for != (about := ([finding.key for finding in critical], wanted)):
            owners: dict[Link, list[int]] = {
                link: its
                for label, link in self._fleet.links.items()
                if wanted and label != self._own and label in self._fleet.expected
                if (its := list(wanted.intersection(self._fleet.expected[label].ranks)))
            }
            self._rings, self._rings_for = self._fleet.records(owners) if owners else {}, about
        ranks = snapshot.ranks.items() if critical and snapshot.world_size <= SMALL_JOB else ()
        return {number: rank.pending for number, rank in ranks if rank.pending} | self._rings

    def tell(self, me: Member, report: Report, covered: dict[str, int]) -> None:
        if report is self._told:
            return
        self._told, sender = report, msgspec.json.encode(me)
        findings = [
            replace(each, saved_on=each.saved_on or me.host * bool(each.incident))
            for each in report.findings
        ]
        packed = pack_report(replace(report, findings=findings))
        self._each(lambda link: link.tell(Verdict(packed, covered.get(link.label, 0), sender)))

    def resign(self) -> None:
        self._each(lambda link: link.tell(None))

    def _each(self, work: Callable[[Link], None]) -> None:
        links = [link for label, link in self._fleet.links.items() if label != self._own]
        self._fleet.on_loop(lambda: list(map(work, links)))

    @property
    def is_telling(self) -> bool:
        return any(link.is_telling for link in self._fleet.links.values())

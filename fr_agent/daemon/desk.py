"""Takes each round's diagnoses, and announces, saves and publishes what they change."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.daemon.archive import Archive
from fr_agent.diagnose import Diagnosis
from fr_agent.diagnose.tracker import Tracker
from fr_agent.export.traces import Traces
from fr_agent.export.traces.ids import incident_trace_id
from fr_agent.model import Finding, Incident, JobState, Record, Report, Snapshot
from fr_agent.store import incidents

# Called with a job's state, its findings that opened or were revised, and those that resolved.
Announce = Callable[[JobState, Sequence[Finding], Sequence[Finding]], None]


@dataclass
class Round:
    key: Hashable
    snapshot: Snapshot
    diagnosis: Diagnosis
    records: Callable[[], dict[int, list[Record]]]


@dataclass
class _Case:
    tracker: Tracker = field(default_factory=Tracker)
    state: JobState | None = None
    incident: Incident | None = None
    saved: object = None


def _substance(report: Report) -> object:
    findings = [
        (f.kind, f.severity, f.summary, f.resolved_at, len(f.evidence.stacks))
        for f in report.findings
        if f.incident
    ]
    return findings, [(group.type, group.role, group.ranks, group.count) for group in report.errors]


class Desk:
    def __init__(
        self, stall_after: float, archive: Archive, traces: Traces | None, announce: Announce
    ) -> None:
        self._stall_after, self._archive, self._traces = stall_after, archive, traces
        self._announce = announce
        self._cases: dict[Hashable, _Case] = {}

    def states(self, keys: Sequence[Hashable], now: float) -> list[JobState]:
        """The states of these jobs, oldest first. Any other job is forgotten."""
        self._cases = {key: self._cases[key] for key in keys if key in self._cases}
        cases = [(case, case.state) for case in self._cases.values() if case.state]
        going = {state.snapshot.job for _, state in cases if not state.snapshot.ended}
        for case, state in cases:
            # A failed attempt stays open for a while, so that it is scraped and can page.
            old = [
                f for f in state.report.findings if not f.resolved_at and now - f.detected_at > 60
            ]
            if old and state.snapshot.ended and state.snapshot.job in going:
                case.tracker.close_all(now)
                case.state = replace(state, report=case.tracker.report())
        return [case.state for case in self._cases.values() if case.state]

    def take(self, round: Round, now: float) -> None:
        case = self._cases.setdefault(round.key, _Case())
        open_before = any(f.incident and not f.resolved_at for f in case.tracker.findings)
        events = case.tracker.update(round.snapshot, round.diagnosis, now)
        news = [event.finding for event in events if event.type in ("opened", "changed")]
        resolved = [e.finding for e in events if e.type == "closed" and e.finding.resolved_at]
        critical = [finding for finding in news if finding.severity == "critical"]
        id = case.incident.id if case.incident and open_before else incidents.new_id(now)
        for finding in critical:
            finding.incident = id
            finding.trace_id = incident_trace_id(id) if self._traces else ""
            self._archive.add_record_of(finding)
        state = case.state = JobState(
            round.snapshot, case.tracker.report(), round.diagnosis.wait_caused
        )
        if (critical or open_before) and _substance(state.report) != case.saved:
            self._save(case, round, state, id, now)
        if news or resolved:
            self._announce(state, news, resolved)

    def _save(self, case: _Case, round: Round, state: JobState, id: str, now: float) -> None:
        ours = [finding for finding in state.report.findings if finding.incident == id]
        report = replace(
            state.report, findings=ours + [f for f in state.report.findings if not f.incident]
        )
        diagnosed = {(f.kind, *f.culprit_ranks) for f in round.diagnosis.report.findings}
        if (
            case.incident
            and case.incident.id == id
            and (ours[0].kind, *ours[0].culprit_ranks) not in diagnosed
        ):
            # The job has moved on or ended. The snapshot that shows the fault is the one to keep.
            case.incident = replace(case.incident, report=report)
        else:
            case.incident = Incident(
                format=incidents.FORMAT,
                id=id,
                saved_at=now,
                stall_after=self._stall_after,
                report=report,
                snapshot=round.snapshot,
                records=round.records(),
            )
        case.saved = _substance(state.report)
        self._archive.save(case.incident)
        for finding in ours:
            if self._traces and not finding.resolved_at:
                self._traces.incident(state, finding)

"""Tracks each job's findings, and sends what changes to the outputs."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.context import Context
from fr_agent.diagnose import Diagnosis
from fr_agent.diagnose.tracker import Tracker
from fr_agent.export.output import Event, Output, Worker
from fr_agent.model import FindingEvent, Incident, JobState, Record, RecordOwner, Snapshot
from fr_agent.store import incidents

_SUPERSEDED_SECONDS = 60.0  # a failed attempt stays open this long, so that it is scraped and pages


@dataclass
class Observed:
    """One job at one moment."""

    snapshot: Snapshot
    diagnose: Callable[[], Diagnosis]
    records: Callable[[], dict[int, list[Record]]]  # called only for an incident


@dataclass
class _Tracked:
    state: JobState
    tracker: Tracker = field(default_factory=Tracker)
    incident: Incident | None = None
    saved_evidence: object = None
    superseded: bool = False  # a later attempt has closed its findings, for good


def _evidence(state: JobState) -> object:
    """What makes an incident worth saving again. A working rank's stack changes all the time."""
    working = {number for number, rank in state.snapshot.ranks.items() if rank.working}
    findings = [
        (
            (f.kind, f.severity, f.reason, f.resolved_at),
            (f.culprit_ranks, f.suspect_ranks, f.waiting_ranks),
            {
                (number, stack.title, () if number in working else tuple(stack.frames[:1]))
                for stack in f.evidence.stacks
                for number in stack.ranks
            },
        )
        for f in state.report.findings
        if f.incident
    ]
    return findings, [(g.type, g.role, g.ranks, g.count) for g in state.report.errors]


class Dispatcher:
    def __init__(self, context: Context, outputs: Sequence[Output]) -> None:
        self._stall_after, self._health = context.settings.stall_after, context.health
        self._outputs = outputs
        self._workers = [Worker(output, context.health) for output in outputs]
        self._jobs: dict[Hashable, _Tracked] = {}

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def drain(self) -> None:
        for worker in self._workers:
            worker.finish()
        for worker in self._workers:
            worker.join()

    def close(self) -> None:
        self.drain()
        for output in self._outputs:
            with self._health.contain(output.name):
                output.close()

    def records(self, owner: RecordOwner, records: Sequence[Record]) -> None:
        for output in self._outputs:
            with self._health.contain(output.name):
                output.records(owner, records)

    def take(self, key: Hashable, observed: Observed) -> None:
        if key in self._jobs and self._jobs[key].superseded:
            return
        snapshot, diagnosis = observed.snapshot, observed.diagnose()
        job = self._jobs.setdefault(key, _Tracked(JobState(snapshot, diagnosis.report)))
        was_open = any(f.incident and not f.resolved_at for f in job.tracker.findings)
        events = job.tracker.update(snapshot, diagnosis, snapshot.taken_at)
        news = [event.finding for event in events if event.type in ("opened", "changed")]
        critical = [finding for finding in news if finding.severity == "critical"]
        id = job.incident.id if job.incident and was_open else incidents.new_id(snapshot.taken_at)
        for finding in critical:
            finding.incident = id
            for output in self._outputs:
                with self._health.contain(output.name):
                    output.annotate(finding)
        job.state = JobState(snapshot, job.tracker.report(), diagnosis.wait_caused)
        self._send(job, events)
        if (critical or was_open) and _evidence(job.state) != job.saved_evidence:
            self._send_incident(job, id, observed, diagnosis)

    def publish(self, keys: Collection[Hashable], now: float) -> list[JobState]:
        """Publish the states of these jobs, oldest first, and forget every other job."""
        for key in self._jobs.keys() - keys:
            expired = self._jobs.pop(key)
            self._send(expired, expired.tracker.close_all(None))
        jobs = [self._jobs[key] for key in keys if key in self._jobs]
        running = {job.state.snapshot.job for job in jobs if not job.state.snapshot.ended}
        for job in jobs:
            snapshot, findings = job.state.snapshot, job.state.report.findings
            ages = [now - finding.detected_at for finding in findings if not finding.resolved_at]
            restarted = snapshot.ended and snapshot.job in running
            if restarted and max(ages, default=0) > _SUPERSEDED_SECONDS:
                events, job.superseded = job.tracker.close_all(now), True
                job.state = replace(job.state, report=job.tracker.report())
                self._send(job, events)
        states = [job.state for job in jobs]
        for worker in self._workers:
            worker.publish(states)
        return states

    def _send(self, job: _Tracked, events: Sequence[FindingEvent]) -> None:
        for event in events:
            for worker in self._workers:
                worker.send(Event(event.type, replace(event.finding), job.state))

    def _send_incident(
        self, job: _Tracked, id: str, observed: Observed, diagnosis: Diagnosis
    ) -> None:
        findings = job.state.report.findings
        ours = [finding for finding in findings if finding.incident == id]
        if not ours:
            return
        report = replace(job.state.report, findings=ours + [f for f in findings if not f.incident])
        diagnosed = {(f.kind, *f.culprit_ranks) for f in diagnosis.report.findings}
        is_over = (ours[0].kind, *ours[0].culprit_ranks) not in diagnosed
        if job.incident and job.incident.id == id and is_over:
            # Keep the snapshot that shows the fault.
            job.incident = replace(job.incident, report=report)
        else:
            job.incident = Incident(
                format=incidents.FORMAT,
                id=id,
                saved_at=observed.snapshot.taken_at,
                stall_after=self._stall_after,
                report=report,
                snapshot=observed.snapshot,
                records=observed.records(),
            )
        job.saved_evidence = _evidence(job.state)
        for worker in self._workers:
            worker.send(Event("incident", ours[0], job.state, job.incident))

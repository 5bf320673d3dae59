"""The daemon inside `fr-agent run`, which sums up every attempt in one report."""

import time

from msgspec.structs import replace

from fr_agent.config import Settings
from fr_agent.daemon.node import Daemon
from fr_agent.diagnose import root_cause_first
from fr_agent.model import Coverage, Report

MAX_REPORTS = 256
_LAST_MESSAGES_SECONDS = 1.5


class Embedded(Daemon):
    command = "run"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._expired: list[Report] = []

    def diagnose_jobs(self, last: bool) -> bool:
        deadline = time.monotonic() + _LAST_MESSAGES_SECONDS
        while last and time.monotonic() < deadline and self._has_unread_deaths():
            time.sleep(0.02)
        before, succeeded = self.states, super().diagnose_jobs(last)
        kept = {(s.snapshot.job, s.snapshot.attempt, s.snapshot.started_at) for s in self.states}
        self._expired += [
            s.report
            for s in before
            if s.snapshot.ended
            and (s.snapshot.job, s.snapshot.attempt, s.snapshot.started_at) not in kept
        ]
        del self._expired[:-MAX_REPORTS]
        return succeeded

    def _has_unread_deaths(self) -> bool:
        """Whether a process has gone whose last messages are still on their way."""
        self.spool.scan(time.time())
        with self.jobs.lock:
            not_ended = sum(process.ending.at is None for process in self.jobs.processes.values())
        return not_ended > len(self.spool.pids())

    def should_abort(self) -> bool:
        return any(
            finding.severity == "critical"
            and not finding.resolved_at
            and (finding.culprit_ranks or finding.kind == "mismatch")
            and finding.evidence.blocked_seconds
            >= (state.snapshot.stall_after or self.settings.stall_after)
            for state in self.states
            if not state.snapshot.ended
            for finding in state.report.findings
        )

    def report(self) -> Report:
        reports = [*self._expired, *(state.report for state in self.states)]
        if not reports:
            note = "No rank reported. The command made no process group, or the hook did not load."
            return Report(job="", coverage=Coverage(0, 0, 0), notes=[note])
        main = max(reversed(reports), key=lambda report: report.coverage.reporting)
        findings = sorted((f for report in reports for f in report.findings), key=root_cause_first)
        errors = [group for report in reports for group in report.errors]
        return replace(
            main,
            coverage=replace(
                main.coverage, records_lost=sum(r.coverage.records_lost for r in reports)
            ),
            findings=findings,
            errors=sorted(errors, key=lambda group: group.role != "origin"),
            errors_hidden=sum(report.errors_hidden for report in reports),
            throws=[group for report in reports for group in report.throws],
        )

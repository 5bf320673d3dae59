"""The daemon inside `fr-agent run`: prints findings, and sums up every attempt in one report."""

import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from fr_agent.config import Settings
from fr_agent.daemon.node import Daemon
from fr_agent.diagnose import root_cause_first
from fr_agent.errors import ConfigError
from fr_agent.export import terminal
from fr_agent.export.traces import traces_from_environment
from fr_agent.health import Health
from fr_agent.model import Coverage, Finding, JobState, Report

MAX_REPORTS = 256
_LAST_WORDS_SECONDS = 1.5

log = logging.getLogger(__name__)


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


class Embedded(Daemon):
    needs_state_dir = False  # the job runs all the same

    def __init__(self, settings: Settings) -> None:
        health = Health()
        try:
            traces = traces_from_environment(settings, health)
        except ConfigError as error:
            traces = None  # the variables may be meant for the job
            log.warning("traces are off: %s", error)
        super().__init__(settings, health, traces, self._print)
        self._expired: list[Report] = []

    def _print(self, state: JobState, news: Sequence[Finding], resolved: Sequence[Finding]) -> None:
        for finding in resolved:
            say(terminal.resolution(state.report.job, finding))
        if news:
            say(terminal.verdict(state.report, news, self.settings))

    def diagnose(self, last: bool) -> Sequence[JobState]:
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while last and time.monotonic() < deadline and self._hearing_last_words():
            time.sleep(0.02)
        before, states = self.states, super().diagnose(last)
        kept = {(s.snapshot.job, s.snapshot.attempt, s.snapshot.started_at) for s in states}
        self._expired += [
            s.report
            for s in before
            if s.snapshot.ended
            and (s.snapshot.job, s.snapshot.attempt, s.snapshot.started_at) not in kept
        ]
        del self._expired[:-MAX_REPORTS]
        return states

    def _hearing_last_words(self) -> bool:
        self.spool.scan(time.time())
        with self.jobs.lock:
            going = sum(process.ending.at is None for process in self.jobs.processes.values())
        return going > len(self.spool.pids())

    def should_abort(self) -> bool:
        return any(
            finding.severity == "critical"
            and not finding.resolved_at
            and (finding.culprit_ranks or finding.kind == "mismatch")
            and finding.evidence.blocked_seconds >= self.settings.stall_after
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

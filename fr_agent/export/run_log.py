"""What `run` has printed about one job, so that it prints nothing twice."""

from collections.abc import Hashable

from fr_agent.config import Settings
from fr_agent.export import terminal
from fr_agent.model import Finding, Report


def _name(finding: Finding) -> str:
    return finding.key or finding.cause


def _verdict(finding: Finding) -> Hashable:
    return finding.severity, finding.summary, tuple(finding.suspect_ranks), finding.incident


class RunLog:
    def __init__(self, report: Report, settings: Settings) -> None:
        self.report, self._settings = report, settings
        self._findings: dict[str, Finding] = {}
        self._errors: terminal.ErrorsShown = {}

    def finding(self, finding: Finding, report: Report) -> str:
        """A finding that has opened or changed, with the errors that are new."""
        old, self._findings[_name(finding)] = self._findings.get(_name(finding)), finding
        same = old is not None and _verdict(old) == _verdict(finding)
        return terminal.verdict(report, [] if same else [finding], self._settings, self._errors)

    def resolved(self, finding: Finding) -> None:
        self._findings.pop(_name(finding), None)

    def news(self) -> str:
        """What has been learnt since the job's open verdicts were printed."""
        report = self.report
        unresolved = [f for f in report.findings if f.is_open_and_critical]
        if not unresolved and not report.throws:
            return ""
        unsaid = [finding for finding in unresolved if _name(finding) not in self._findings]
        updates = [
            terminal.update(old, finding)
            for finding in unresolved
            if (old := self._findings.get(_name(finding))) and old.summary != finding.summary
        ]
        self._findings |= {_name(finding): finding for finding in unresolved}
        return "".join(updates) + terminal.verdict(report, unsaid, self._settings, self._errors)

"""Compares findings with the truth about a run."""

from collections.abc import Sequence
from typing import Literal, get_args

from fr_agent.model import Finding, Severity
from simulator.faults import VERDICT_DUE_SECONDS, Case
from simulator.healthy_runs import HealthyRun
from simulator.replay import Look, View

# From best to worst. `partial`: some of several culprits are named. `tie`: nobody is named, and the
# suspects include a culprit. `unknown`: nobody is named or suspected.
Outcome = Literal["exact", "partial", "tie", "unknown", "innocent"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


def _blamed(finding: Finding) -> set[int]:
    return set() if finding.evidence.tie else set(finding.culprit_ranks)


def _suspected(finding: Finding) -> set[int]:
    return {*finding.culprit_ranks, *finding.suspect_ranks} - _blamed(finding)


def wrongs(finding: Finding, culprits: frozenset[int]) -> bool:
    """Whether it names an innocent rank, or is a tie in which every rank is innocent."""
    tied = _suspected(finding) if finding.evidence.tie else set()
    return bool(_blamed(finding) - culprits or (tied and not tied & culprits))


def score(
    findings: Sequence[Finding], culprits: frozenset[int], severity: Severity = "critical"
) -> Outcome:
    """Any finding can wrong a rank. Only those of this severity count as naming a culprit."""
    if any(wrongs(finding, culprits) for finding in findings):
        return "innocent"
    counted = [finding for finding in findings if finding.severity == severity]
    if blamed := {rank for finding in counted for rank in _blamed(finding)}:
        return "exact" if blamed == culprits else "partial"
    return "tie" if any(_suspected(finding) & culprits for finding in counted) else "unknown"


def score_fault(case: Case, looks: Sequence[Look], view: View) -> Outcome:
    """`innocent` at any moment, or else the worst from when the verdict is due to the job's end."""
    due_at = min(case.stalled_at + VERDICT_DUE_SECONDS, looks[-1].time)
    scores = [(look.time, score(look.findings[view], case.culprits)) for look in looks]
    counted = [outcome for time, outcome in scores if time >= due_at or outcome == "innocent"]
    return max(counted, key=OUTCOMES.index)


def ever_open(looks: Sequence[Look], view: View) -> list[Finding]:
    return [finding for look in looks for finding in look.findings[view]]


def score_straggler(run: HealthyRun, looks: Sequence[Look], view: View) -> Outcome:
    return score(ever_open(looks, view), run.culprits, "warning")


def score_healthy(
    run: HealthyRun, looks: Sequence[Look], view: View
) -> Literal["quiet", "true warning", "false warning", "critical"]:
    """A warning is true if the others did wait long for a rank, and it names no other."""
    findings = ever_open(looks, view)
    if any(finding.severity == "critical" for finding in findings):
        return "critical"
    if not findings:
        return "quiet"
    named = {rank for finding in findings for rank in finding.culprit_ranks}
    return "true warning" if run.paused and named <= run.paused else "false warning"

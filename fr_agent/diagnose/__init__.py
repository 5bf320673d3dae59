"""Diagnosis: a pure function of a snapshot, a time and thresholds."""

from dataclasses import dataclass
from typing import get_args

from fr_agent.diagnose import failures, gpus, hangs, mismatches, stragglers, verdicts
from fr_agent.diagnose.error_groups import group_errors, group_throws
from fr_agent.diagnose.standing import Job, Thresholds
from fr_agent.model import Coverage, Finding, Kind, Report, Snapshot

__all__ = ["Diagnosis", "Thresholds", "diagnose", "root_cause_first"]

_ORDER = {kind: place for place, kind in enumerate(get_args(Kind))}


@dataclass
class Diagnosis:
    report: Report
    wait_caused: dict[int, float]  # by rank: rank-seconds of waiting per second
    settling: bool  # something has failed, and the other ranks' evidence is still coming in


def root_cause_first(finding: Finding) -> tuple[object, ...]:
    return (
        finding.severity != "critical",
        finding.resolved_at is not None,
        not finding.culprit_ranks,
        _ORDER[finding.kind],
        finding.detected_at,
    )


def diagnose(snapshot: Snapshot, now: float, thresholds: Thresholds) -> Diagnosis:
    job = Job(snapshot, now, thresholds)
    settling = failures.is_settling(job)
    findings: list[Finding] = []
    origins: set[tuple[int, int]] = set()
    disagreements = [] if settling else mismatches.find(job)
    settling = settling or (bool(disagreements) and mismatches.is_settling(job, disagreements))
    if not settling:
        failed = failures.find(job, disagreements)
        stalls = hangs.find(job, disagreements, failed.roots)
        findings, origins = verdicts.combine(job, failed, disagreements, stalls)
        findings = gpus.apply(job, findings)
    wait_caused: dict[int, float] = {}
    if not settling and not any(finding.severity == "critical" for finding in findings):
        slow, wait_caused = stragglers.find(job)
        findings += slow
    for finding in findings:
        job.complete(finding)
    errors, hidden = group_errors(job, origins, findings) if not settling else ([], 0)
    ranks = snapshot.ranks.values()
    report = Report(
        job=snapshot.job,
        attempt=snapshot.attempt,
        coverage=Coverage(
            snapshot.world_size,
            len(ranks),
            sum(rank.records_lost for rank in ranks),
            list(snapshot.unreachable),
        ),
        findings=sorted(findings, key=root_cause_first),
        errors=errors,
        errors_hidden=hidden + sum(rank.errors_hidden for rank in ranks),
        throws=group_throws(job),
        notes=list(snapshot.notes),
    )
    return Diagnosis(report, wait_caused, settling)

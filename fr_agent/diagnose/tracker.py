"""Follows one job's findings through time: they open, are revised, and resolve."""

from dataclasses import dataclass

from msgspec.structs import replace

from fr_agent.diagnose import Diagnosis, root_cause_first
from fr_agent.model import Finding, FindingEvent, Report, Snapshot

MAX_FINDINGS = 100
_REVISABLE_SECONDS = 10.0
_RESUMING_SECONDS = 2.0  # by then, those who waited for a rank that moved have reported moving too
_STRAGGLER_SECONDS = 3.0  # it has to last this long, in its window or across diagnoses
_STRAGGLER_GONE_SECONDS = 10.0


@dataclass(eq=False)
class _Tracked:
    finding: Finding
    seen_at: float
    revised_at: float
    culprits_still: dict[int, float]  # at that time


def _gist(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.severity, finding.culprit_ranks, finding.suspect_ranks


def _named(finding: Finding) -> set[int]:
    return {*finding.culprit_ranks, *finding.suspect_ranks}


def _culprits_still(finding: Finding, snapshot: Snapshot) -> dict[int, float]:
    ranks = snapshot.ranks
    return {n: ranks[n].still_seconds for n in finding.culprit_ranks if n in ranks}


def _is_resuming(tracked: _Tracked, finding: Finding, snapshot: Snapshot, now: float) -> bool:
    """A hang that is ending looks, for a moment, like a wait for a rank that is busy elsewhere."""
    old, before = tracked.finding, tracked.culprits_still
    worse = (old.severity, finding.severity) == ("warning", "critical")
    if worse or not old.kind == finding.kind == "missing_rank":
        return False
    moved = any(still < before.get(n, 0) for n, still in _culprits_still(old, snapshot).items())
    return moved and now - tracked.revised_at < _RESUMING_SECONDS


def _explains(finding: Finding, warning: Finding) -> bool:
    """Whether a verdict says all that the warning did. A death ends a story without telling it."""
    lesser = (finding.severity, warning.severity) == ("critical", "warning")
    theirs = set() < set(warning.culprit_ranks) <= set(finding.culprit_ranks)
    return lesser and theirs and finding.kind != "rank_died" and warning.kind != "straggler"


class Tracker:
    def __init__(self) -> None:
        self._tracked: list[_Tracked] = []
        self._candidates: dict[str, float] = {}
        self._report: Report | None = None

    @property
    def findings(self) -> list[Finding]:
        return sorted((tracked.finding for tracked in self._tracked), key=root_cause_first)

    def _open(self) -> list[_Tracked]:
        return [tracked for tracked in self._tracked if tracked.finding.resolved_at is None]

    def update(self, snapshot: Snapshot, diagnosis: Diagnosis, now: float) -> list[FindingEvent]:
        """What this diagnosis changes, closed findings first."""
        if diagnosis.settling and self._report:
            return []
        self._report = diagnosis.report
        current = [finding for finding in diagnosis.report.findings if self._has_lasted(finding)]
        causes = {finding.cause for finding in diagnosis.report.findings}
        self._candidates = {cause: at for cause, at in self._candidates.items() if cause in causes}
        same = {tracked.finding.cause: tracked for tracked in self._open()}
        left = [tracked for tracked in self._open() if tracked.finding.cause not in causes]
        blamed = {n for f in current if f.cause not in same for n in f.culprit_ranks}
        resolved = [
            tracked
            for tracked in left
            if blamed.isdisjoint(tracked.finding.culprit_ranks)
            and self._has_moved_on(tracked, snapshot, now)
        ]
        left = [tracked for tracked in left if tracked not in resolved]
        news = []
        for finding in current:
            earlier = same.get(finding.cause) or self._overturned(finding, left, now)
            if earlier in left:
                left.remove(earlier)
            if earlier is None and not finding.culprit_ranks and self._has_verdict():
                continue  # the fallout of what is already known
            if self._revise(earlier, finding, snapshot, now):
                news.append(FindingEvent("changed" if earlier else "opened", finding))
                for tracked in [each for each in left if _explains(finding, each.finding)]:
                    left.remove(tracked)
                    self._tracked.remove(tracked)
        for tracked in resolved:
            tracked.finding = replace(tracked.finding, resolved_at=now)
        while len(self._tracked) > MAX_FINDINGS:
            self._tracked.remove(max(self._tracked, key=lambda t: root_cause_first(t.finding)[:2]))
        return [FindingEvent("closed", tracked.finding) for tracked in resolved] + news

    def _has_verdict(self) -> bool:
        return any(tracked.finding.severity == "critical" for tracked in self._open())

    def _has_lasted(self, finding: Finding) -> bool:
        if finding.kind != "straggler":
            return True
        figures = finding.evidence.figures
        since = self._candidates.setdefault(finding.cause, figures["late_since"])
        return figures["late_until"] - since >= _STRAGGLER_SECONDS

    @staticmethod
    def _overturned(finding: Finding, left: list[_Tracked], now: float) -> _Tracked | None:
        """An open finding that is no longer diagnosed, and that this one takes the place of."""
        involved = _named(finding) | set(finding.waiting_ranks)
        for tracked in left:
            old = tracked.finding
            if "straggler" in (old.kind, finding.kind):
                if old.kind == finding.kind and not _named(old).isdisjoint(finding.culprit_ranks):
                    return tracked
                continue
            related = not involved.isdisjoint([*_named(old), *old.waiting_ranks])
            failure = {old.kind, finding.kind} <= {
                "exception",
                "rank_died",
                "mismatch",
                "gpu_fault",
            }
            if old.severity == "warning" or not old.culprit_ranks:
                if related and (finding.severity == "critical" or old.severity == "warning"):
                    return tracked
            elif finding.severity == "critical" and finding.culprit_ranks:
                young = now - old.detected_at < _REVISABLE_SECONDS
                overlap = not _named(old).isdisjoint(finding.culprit_ranks)
                # A hang whose culprit is then killed stays on record beside the death.
                if (failure and young) or (overlap and finding.kind != "rank_died"):
                    return tracked
        return None

    def _revise(
        self, tracked: _Tracked | None, finding: Finding, snapshot: Snapshot, now: float
    ) -> bool:
        if tracked is None:
            self._tracked.append(_Tracked(finding, now, now, _culprits_still(finding, snapshot)))
            return True
        old, tracked.seen_at = tracked.finding, now
        changed = _gist(old) != _gist(finding)
        ranks = [snapshot.ranks.get(number) for number in (*old.culprit_ranks, *old.waiting_ranks)]
        ending = any(rank and rank.status == "ended" for rank in ranks)
        hang = old.kind in ("missing_rank", "deadlock", "stuck_collective")
        if hang and ending and old.kind == finding.kind and old.severity == "critical":
            return False  # what the job looks like while it is torn down adds nothing
        if _is_resuming(tracked, finding, snapshot, now):
            return False
        if ending and not changed and old.kind == "gpu_fault":
            finding.waiting_ranks = finding.waiting_ranks or old.waiting_ranks
        if old.severity == finding.severity:
            finding.detected_at = old.detected_at
        finding.incident, finding.trace_id = old.incident, old.trace_id
        if not changed and old.evidence.figures.get("earlier_incidents"):
            finding.advice = old.advice
            finding.evidence.figures["earlier_incidents"] = old.evidence.figures[
                "earlier_incidents"
            ]
        tracked.finding, tracked.revised_at = finding, now
        tracked.culprits_still = _culprits_still(finding, snapshot)
        return changed

    @staticmethod
    def _has_moved_on(tracked: _Tracked, snapshot: Snapshot, now: float) -> bool:
        finding, unseen_for = tracked.finding, now - tracked.seen_at
        if finding.kind == "straggler":
            return unseen_for > _STRAGGLER_GONE_SECONDS
        numbers = finding.waiting_ranks or sorted(_named(finding))
        ranks = [snapshot.ranks[number] for number in numbers if number in snapshot.ranks]
        if any(error.source in ("main", "native") for rank in ranks for error in rank.errors):
            return False
        lasted = max(finding.evidence.blocked_seconds, 1.0)
        return any(
            rank.exit.orderly and not rank.exit.code and not rank.pending
            if rank.exit
            else rank.status == "running" and rank.still_seconds < min(lasted, unseen_for + 1.0)
            for rank in ranks
        )

    def close_all(self, resolved_at: float | None) -> list[FindingEvent]:
        """A later attempt replaced this one at that time. None: the job is being forgotten."""
        closing = self._open()
        for tracked in closing:
            tracked.finding = replace(tracked.finding, resolved_at=resolved_at)
        return [FindingEvent("closed", tracked.finding) for tracked in closing]

    def report(self) -> Report:
        """A copy that later updates do not change."""
        assert self._report is not None
        return replace(self._report, findings=[replace(f) for f in self.findings])

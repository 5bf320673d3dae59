"""Follows one job's findings through time: they open, change, are confirmed, and close."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from fr_agent.diagnose import KINDS, Diagnosis, root_cause_first
from fr_agent.diagnose import thresholds as limits
from fr_agent.diagnose.cause import Course, Kind
from fr_agent.diagnose.state.rank import RankState
from fr_agent.diagnose.state.waits import Wait
from fr_agent.model import Finding, FindingEvent, Report, Snapshot
from fr_agent.text import count

States = dict[int, RankState]


@dataclass(eq=False)
class _Tracked:
    finding: Finding
    changed_at: float  # when its verdict last did
    seen_at: float = 0.0
    revised_at: float = 0.0
    confirmed: bool = False
    # As of its last revision: for how long each culprit had been still, and each waiter's wait.
    culprits_still: dict[int, float] = field(default_factory=dict)
    awaited: dict[int, Wait] = field(default_factory=dict)

    def note(self, finding: Finding, states: States, now: float) -> None:
        self.finding, self.seen_at, self.revised_at = finding, now, now
        self.culprits_still = {
            n: states[n].still_seconds for n in finding.culprit_ranks if n in states
        }
        involved = (states[number] for number in _involved(finding) if number in states)
        hang = _kind(finding).course is Course.HANG
        self.awaited = {r.number: r.awaited[0] for r in involved if hang and r.awaited}


def _kind(finding: Finding) -> Kind:
    return KINDS[finding.kind]


def _is_critical(finding: Finding) -> bool:
    return finding.severity == "critical"


def _is_decisive(finding: Finding) -> bool:
    undecided = finding.evidence.tie and _kind(finding).course is Course.HANG
    return bool(finding.culprit_ranks) and not undecided


def _named(finding: Finding) -> set[int]:
    return {*finding.culprit_ranks, *finding.suspect_ranks}


def _involved(finding: Finding) -> set[int]:
    return _named(finding).union(finding.waiting_ranks)


def _verdict(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.severity, finding.culprit_ranks, finding.suspect_ranks


def _overturns(finding: Finding, old: Finding, now: float) -> bool:
    """Whether a finding takes the place of an open one that is no longer diagnosed."""
    courses = {_kind(old).course, _kind(finding).course}
    overlap = not _named(old).isdisjoint(finding.culprit_ranks)
    if Course.TREND in courses:
        return old.kind == finding.kind and overlap
    if not _is_critical(old) or not old.culprit_ranks:
        related = not _involved(finding).isdisjoint(_involved(old))
        return related and (_is_critical(finding) or not _is_critical(old))
    young = courses == {Course.EVENT} and now - old.detected_at < limits.REVISABLE_SECONDS
    # A hang whose culprit is then killed stays on record beside the death.
    better = young or (overlap and _kind(finding).tells_why)
    return _is_critical(finding) and _is_decisive(finding) and better


def _covers(finding: Finding, warning: Finding) -> bool:
    """Whether a verdict says all that an earlier warning did."""
    lesser = _is_critical(finding) and not _is_critical(warning)
    theirs = set() < set(warning.culprit_ranks) <= set(finding.culprit_ranks)
    return (
        lesser and theirs and _kind(finding).tells_why and _kind(warning).course is not Course.TREND
    )


def _adds_nothing(tracked: _Tracked, finding: Finding, states: States, now: float) -> bool:
    """A hang looks different for a moment while the job is torn down, or while it resumes."""
    old = tracked.finding
    if old.kind != finding.kind or _kind(old).course is not Course.HANG:
        return False
    ranks = [states[number] for number in _involved(old) if number in states]
    if _is_critical(old) and any(rank.ended or rank.timed_out for rank in ranks):
        return True
    moved = any(r.still_seconds < tracked.culprits_still.get(r.number, 0.0) for r in ranks)
    worse = _is_critical(finding) and not _is_critical(old)
    return moved and not worse and now - tracked.revised_at < limits.RESUMING_SECONDS


def _is_fallout(finding: Finding, old: Finding, states: States) -> bool:
    """With a verdict in hand, a new finding that singles out nobody adds nothing."""
    if not _is_critical(old) or not _is_decisive(finding):
        return _is_critical(old)
    # While a hung job is torn down, those who waited may be seen to hold each other up.
    hangs = {_kind(old).course, _kind(finding).course} == {Course.HANG}
    ending = any(states[n].ended or states[n].timed_out for n in _involved(old) if n in states)
    waited = set(old.waiting_ranks).issuperset(finding.culprit_ranks)
    return hangs and ending and waited and _is_decisive(old)


def _is_over(tracked: _Tracked, states: States, now: float) -> bool:
    """Whether the job has moved on from a finding that is no longer diagnosed."""
    finding, unseen_for = tracked.finding, now - tracked.seen_at
    if _kind(finding).course is Course.TREND:
        return unseen_for > limits.TREND_GONE_SECONDS
    ranks = [states[n] for n in finding.waiting_ranks or _named(finding) if n in states]
    culprits = (states[number] for number in finding.culprit_ranks if number in states)
    if any(rank.crashed or rank.timed_out for rank in ranks) or any(
        rank.timed_out or rank.was_stopped for rank in culprits
    ):
        return False
    slack = limits.TIMING_SLACK_SECONDS
    recently = min(max(finding.evidence.blocked_seconds, slack), unseen_for + slack)
    return any(
        rank.moved_within(recently) and not rank.still_waits_for(tracked.awaited.get(rank.number))
        for rank in ranks
    )


def _continued(old: Finding, new: Finding, states: States) -> Finding:
    """A revision, with what it inherits."""
    same = _verdict(old) == _verdict(new)
    ending = any(states[number].ended for number in _involved(old) if number in states)
    earlier = {k: v for k, v in old.evidence.figures.items() if k == "earlier_incidents" and same}
    return replace(
        new,
        waiting_ranks=new.waiting_ranks or (old.waiting_ranks if same and ending else []),
        advice=old.advice if earlier else new.advice,
        evidence=replace(new.evidence, figures=new.evidence.figures | earlier),
        detected_at=old.detected_at if old.severity == new.severity else new.detected_at,
        incident=old.incident,
        saved_on=old.saved_on,
        trace_id=old.trace_id,
        key=old.key if old.kind == new.kind else new.key,
    )


class Tracker:
    def __init__(self) -> None:
        self._open: list[_Tracked] = []
        self._resolved: list[Finding] = []
        self._forgotten = 0
        self._trends_since: dict[str, float] = {}
        self._report: Report | None = None
        self._events: list[FindingEvent] = []

    @property
    def findings(self) -> list[Finding]:
        return sorted([*(t.finding for t in self._open), *self._resolved], key=root_cause_first)

    def report(self) -> Report:
        """A copy that later updates do not change."""
        assert self._report is not None
        cut = [f"{count(self._forgotten, 'earlier finding')} left out."] * bool(self._forgotten)
        findings = [replace(finding) for finding in self.findings]
        return replace(self._report, findings=findings, notes=self._report.notes + cut)

    def update(self, snapshot: Snapshot, diagnosis: Diagnosis, now: float) -> list[FindingEvent]:
        """What this diagnosis changes, in order."""
        if diagnosis.settling and self._report:
            return []
        self._report, self._events, states = diagnosis.report, [], diagnosis.states
        causes = {finding.cause for finding in diagnosis.report.findings}
        self._trends_since = {c: at for c, at in self._trends_since.items() if c in causes}
        current = list(filter(self._has_lasted, diagnosis.report.findings))
        known = {tracked.finding.cause for tracked in self._open}
        newly_blamed = {n for f in current if f.cause not in known for n in f.culprit_ranks}
        for tracked in self._undiagnosed(causes):
            if newly_blamed.isdisjoint(tracked.finding.culprit_ranks) and _is_over(
                tracked, states, now
            ):
                self._close(tracked, resolved_at=now)
        for finding in current:
            self._take(finding, causes, states, now)
        self._events += self.confirm(now, snapshot.ended)
        self._bound(causes)
        return self._events

    def adopt(self, report: Report, now: float) -> list[FindingEvent]:
        """Take another node's findings for our own, so that we can go on from them."""
        self._report, self._events, self._forgotten = report, [], 0
        findings = [replace(finding) for finding in report.findings[: limits.MAX_FINDINGS]]
        current = {finding.key: finding for finding in findings if not finding.resolved_at}
        resolved = [finding for finding in findings if finding.resolved_at]
        for tracked in [each for each in self._open if each.finding.key not in current]:
            times = (each.resolved_at for each in resolved if each.key == tracked.finding.key)
            self._close(tracked, next(times, None))
        self._resolved, known = resolved, {each.finding.key: each for each in self._open}
        for key, finding in current.items():
            if key not in known:
                self._add(finding, {}, now)
                continue
            old = known[key].finding
            known[key].note(finding, {}, now)
            if (_verdict(old), old.incident) != (_verdict(finding), finding.incident):
                known[key].changed_at = now
                self._events.append(FindingEvent("changed", finding))
        return self._events

    def close_all(self, resolved_at: float | None) -> list[FindingEvent]:
        """A later attempt replaced this one at that time. None: the job is being forgotten."""
        self._events = []
        for tracked in list(self._open):
            self._close(tracked, resolved_at)
        return self._events

    def _undiagnosed(self, causes: set[str]) -> list[_Tracked]:
        return [tracked for tracked in self._open if tracked.finding.cause not in causes]

    def _has_lasted(self, finding: Finding) -> bool:
        if _kind(finding).course is not Course.TREND:
            return True
        figures, now = finding.evidence.figures, finding.detected_at
        since = self._trends_since.setdefault(finding.cause, figures.get("late_since", now))
        return figures.get("late_until", now) - since >= limits.TREND_SECONDS

    def _close(self, tracked: _Tracked, resolved_at: float | None) -> None:
        self._open.remove(tracked)
        finding = replace(tracked.finding, resolved_at=resolved_at)
        self._resolved += [finding] if resolved_at is not None else []
        self._events.append(FindingEvent("closed", finding))

    def _take(self, finding: Finding, causes: set[str], states: States, now: float) -> None:
        same = (tracked for tracked in self._open if tracked.finding.cause == finding.cause)
        overturned = (t for t in self._undiagnosed(causes) if _overturns(finding, t.finding, now))
        if tracked := next(same, None) or next(overturned, None):
            self._revise(tracked, finding, states, now)
        elif not any(_is_fallout(finding, tracked.finding, states) for tracked in self._open):
            self._add(finding, states, now)
        for tracked in self._undiagnosed(causes):
            if _covers(finding, tracked.finding):
                self._close(tracked, resolved_at=None)

    def _add(self, finding: Finding, states: States, now: float) -> None:
        while any(tracked.finding.key == finding.key for tracked in self._open):
            finding = replace(finding, key=f"{finding.key}+")
        self._open.append(tracked := _Tracked(finding, now))
        tracked.note(finding, states, now)
        self._events.append(FindingEvent("opened", finding))

    def _revise(self, tracked: _Tracked, finding: Finding, states: States, now: float) -> None:
        old, tracked.seen_at = tracked.finding, now
        if _adds_nothing(tracked, finding, states, now):
            return
        finding = _continued(old, finding, states)
        if finding.key != old.key:  # receivers follow a finding by its key
            self._close(tracked, resolved_at=None)
            self._add(finding, states, now)
            return
        tracked.note(finding, states, now)
        if _verdict(finding) != _verdict(old):
            tracked.confirmed, tracked.changed_at = False, now
            self._events.append(FindingEvent("changed", finding))

    def confirm(self, now: float, ended: bool) -> list[FindingEvent]:
        """The critical findings that have now stood for long enough."""
        seconds = limits.ENDED_REVISABLE_SECONDS if ended else limits.REVISABLE_SECONDS
        critical = (each for each in self._open if _is_critical(each.finding))
        due = [each for each in critical if not each.confirmed and now - each.changed_at >= seconds]
        for tracked in due:
            tracked.confirmed = True
        return [FindingEvent("confirmed", tracked.finding) for tracked in due]

    def _bound(self, causes: set[str]) -> None:
        """Resolved warnings go first, then old verdicts, and never what is still diagnosed."""
        while len(self._open) + len(self._resolved) > limits.MAX_FINDINGS:
            if self._resolved:
                self._resolved.remove(min(self._resolved, key=_is_critical))
            elif stale := self._undiagnosed(causes):
                self._close(min(stale, key=lambda tracked: _is_critical(tracked.finding)), None)
            else:
                return
            self._forgotten += 1

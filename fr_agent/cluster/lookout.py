"""Decides when a job's ranks must be fetched from its nodes, and fetches and diagnoses them."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from fr_agent.cluster.answer import Answer
from fr_agent.cluster.client import history_for
from fr_agent.cluster.fleet import Fleet
from fr_agent.cluster.link import Link, Summary
from fr_agent.cluster.merge import JobKey, merge
from fr_agent.cluster.poll import MAX_TRACED_BACK, Merge, Poll
from fr_agent.cluster.trends import Trends
from fr_agent.diagnose import KINDS, Diagnosis, Thresholds
from fr_agent.diagnose.cause import Course
from fr_agent.model import (
    Coverage,
    Exit,
    History,
    Joining,
    Node,
    Rank,
    RankStatus,
    Report,
    Snapshot,
)
from fr_agent.store.recorder_log import HISTORY
from fr_agent.text import unpack_ranks
from fr_agent.wire.v1 import query_pb2 as pb

Jobs = dict[JobKey, tuple[Snapshot, Callable[[], Diagnosis]]]
Parts = Sequence[tuple[Link, Summary]]

SMALL_JOB = 256  # ranks
_LEAST_PAUSE_SECONDS = 0.3
_ALARMED_PAUSE = 10  # times a look's CPU time, between looks at a job that stays alarmed
_CALM_PAUSE = 30  # the same for looks that no alarm asks for
_AFTER_CHANGE_SECONDS = 7.0  # for late evidence, and for a finding to be confirmed
_AFTER_FINDING_SECONDS = 12.0  # for it to be closed
_NODES_PER_SECOND = 2500  # by which the wait for the other nodes' alarms grows
_OUTLINES_PER_SECOND = 200


def _outlined(link: Link, summary: Summary) -> Answer:
    """A part with nothing in it but which ranks it has."""
    its, ended = summary.outline, summary.outline.ended
    status: RankStatus = "ended" if ended else "running"
    end = Exit(time.time()) if ended else None
    ranks = {n: Rank(n, its.host, status=status, exit=end) for n in unpack_ranks(its.ranks)}
    for rank in list(ranks.values())[:1]:
        rank.records_lost = summary.records_lost
    snapshot = Snapshot(
        its.name,
        its.world_size,
        0.0,
        its.attempt,
        its.rendezvous,
        its.started_at,
        local_world_size=its.local_world_size,
        ranks=ranks,
        joining=None if ranks else Joining(0.0, "", gave_up=ended),
    )
    return Answer(link.label, its.host, [snapshot], link.clock.offset_ns)


def _healthy(job: Snapshot) -> Diagnosis:
    lost = sum(rank.records_lost for rank in job.ranks.values())
    coverage = Coverage(job.world_size, len(job.ranks), lost, list(job.unreachable))
    return Diagnosis(Report(job=job.job, attempt=job.attempt, coverage=coverage), {}, False, {})


def _forget_histories(snapshot: Snapshot) -> None:
    nothing = History()
    for rank in snapshot.ranks.values():
        for progress in rank.progress.values():
            progress.history = nothing


class Lookout:
    """For the attempts of one job. `name` is None if the links' secret already selects it."""

    def __init__(
        self, fleet: Fleet, name: str | None, thresholds: Thresholds, merge: Merge = merge
    ) -> None:
        self._fleet, self._name, self._poll = fleet, name, Poll(self, thresholds, merge)
        self.trends = Trends()
        self.keys: Collection[JobKey] = ()  # of the attempts that its nodes last had
        self.covered: dict[str, int] = {}  # by label: the alarm that the last look took in
        self._parts: Parts = ()
        self._links: list[Link] = []
        self._alarms: object = ([], [])
        self._alarmed = self._outline_is_old = self._trend_is_open = False
        self._uneven: list[str] = []
        self._size = 0
        self._changed_at: float | None = None  # the first change of alarms since the last look
        self._looked_at = self._outlined_at = self._until = -math.inf
        self._cost = 0.0
        self._repeats = 0  # looks since the alarms changed
        self._timed = True

    def update(self, parts: Parts, now: float) -> None:
        """Take its nodes' latest summaries."""
        self._parts, self._outline_is_old = parts, True
        self._links = list(dict.fromkeys(link for link, _ in parts))
        heard = [(link, its) for link, its in parts if not link.silence]
        running = {its.outline.attempt for _, its in heard if not its.outline.ended}
        alarms = [(link.label, its.alarm) for link, its in heard if its.alarm]
        silent = [(link.label, link.as_silent().host_state) for link in self._links if link.silence]
        if self._alarms != (latest := (alarms, silent if alarms else [])):
            self._alarms, self._changed_at = latest, self._changed_at or now
        self._alarmed = any(its.alarm and its.outline.attempt in running for _, its in heard)
        self._uneven = [link.label for link, its in heard if its.uneven and not its.outline.ended]
        self._size = max((its.outline.world_size for _, its in parts), default=0)

    def _pause(self, now: float, routine_among: int) -> float:
        """From the last look to the next."""
        if self._changed_at is not None:
            gathered = now - self._changed_at >= min(len(self._links) / _NODES_PER_SECOND, 1.0)
            return self._cost if gathered else math.inf
        if self._alarmed or now < self._until:
            times = min(2**self._repeats, _ALARMED_PAUSE)
        elif self.trends.hinted:
            times = _CALM_PAUSE
        elif routine_among and self._size <= SMALL_JOB:
            times = _CALM_PAUSE * routine_among
        else:
            return math.inf
        return max(_LEAST_PAUSE_SECONDS, self._cost * times)

    def step(self, routine_among: int = 0) -> Jobs:
        """The attempts of which there is news.

        With `routine_among`, a small job is looked at while it is healthy too, and shares the time
        for that with so many jobs.
        """
        now = time.monotonic()
        self.trends.close_older(2 * self._fleet.interval_seconds, now)
        for label in self._uneven:
            self.trends.hint(label, now)
        if self._links and now - self._looked_at > self._pause(now, routine_among):
            return self._look(now)
        looked_at_anyway = routine_among and self._size <= SMALL_JOB
        pause = max(_LEAST_PAUSE_SECONDS, len(self._links) / _OUTLINES_PER_SECOND)
        due = self._outline_is_old and now - self._outlined_at >= pause
        return self._outline(now, bool(looked_at_anyway) or now < self._until) if due else {}

    def _outline(self, now: float, keys_only: bool) -> Jobs:
        self._outlined_at, self._outline_is_old = now, keys_only and now < self._until
        heard = [(link, its) for link, its in self._parts if not link.silence]
        jobs = self._poll.join([_outlined(*part) for part in heard], self._fleet.silent())
        self.keys, alarmed = list(jobs), {its.outline.attempt for _, its in heard if its.alarm}
        if keys_only or (alarmed and self._name is None):
            return {}
        self.covered = {}
        calm = {key: job for key, job in jobs.items() if job.attempt not in alarmed}
        return {key: (job, partial(_healthy, job)) for key, job in calm.items()}

    def jobs(
        self, stack_ranks: Collection[int], *, history: int
    ) -> tuple[list[Answer], list[Node]]:
        """For the Poll."""
        back = HISTORY if self.trends.differs and self._size <= SMALL_JOB else 0
        request = pb.GetJobsRequest(
            job=self._name,
            stack_ranks=stack_ranks,
            history=max(history, back, history_for(len(self._links))),
            factored=True,
            heads_only=self._size > MAX_TRACED_BACK,
            untimed=not self._timed,
        )
        answers, silent = self._fleet.ask(self._links, request)
        self.covered = {answer.address: answer.alarm for answer in answers}
        return answers, silent

    def _look(self, now: float) -> Jobs:
        changed, began = self._changed_at is not None, time.thread_time()
        wants_times = not changed and (self.trends.hinted or self._trend_is_open)
        self._timed = wants_times or self._size <= MAX_TRACED_BACK
        self._changed_at, self._repeats = None, 0 if changed else min(self._repeats + 1, 8)
        try:
            jobs = self._poll.take().jobs
        finally:
            self._cost, self._looked_at = time.thread_time() - began, time.monotonic()
        self.keys, self._trend_is_open = list(jobs), self._trend_is_open and not self._timed
        if self._timed:
            self.trends.hinted = self.trends.differs = False
        if changed:
            self._until = max(self._until, now + _AFTER_CHANGE_SECONDS)
        for snapshot, diagnosis in jobs.values():
            with suppress(Exception):  # it is raised again when the caller asks for it
                self._follow_up(snapshot, diagnosis())
        return jobs

    def _follow_up(self, snapshot: Snapshot, diagnosis: Diagnosis) -> None:
        findings = diagnosis.report.findings
        self._trend_is_open |= any(KINDS[each.kind].course is Course.TREND for each in findings)
        if diagnosis.settling:
            self._repeats = 0
        elif any(each.severity == "critical" for each in findings):
            self._repeats = max(self._repeats, 2)
        if (findings and not snapshot.ended) or diagnosis.settling:
            # Long enough for one more look, however seldom they are.
            lasting = max(_AFTER_FINDING_SECONDS, self._cost * (_ALARMED_PAUSE + 2))
            self._until = self._looked_at + lasting
        elif not findings:
            _forget_histories(snapshot)

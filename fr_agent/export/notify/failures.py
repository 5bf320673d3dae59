"""Turns the events of a job's findings into those of one failure, told once for all its nodes."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass

import msgspec

from fr_agent.context import Context
from fr_agent.export.notify.message import message
from fr_agent.export.output import Event, Output
from fr_agent.health import Count
from fr_agent.model import Finding, JobState


@dataclass
class _Failure:
    finding: Finding  # the first of the job's open ones
    job: JobState
    ours: bool  # this daemon has announced it, as opposed to an earlier leader
    confirmed: bool = False


def _verdict(finding: Finding) -> Hashable:
    return finding.key, finding.severity, *finding.culprit_ranks


class Notifier(Output):
    """A failure lasts while any of the job's findings is open. Its first finding stands for it."""

    on_every_node = True  # so that the next leader knows what has been told
    drain_seconds = 2.0

    def __init__(self, context: Context) -> None:
        self._settings, self._health = context.settings, context.health
        self._is_run = context.command == "run"
        self._failures: dict[Hashable, _Failure] = {}
        self.stopping = threading.Event()
        self._closed = False

    def send(self, event: str, body: bytes) -> bool | None:
        """Whether it was delivered. None if this receiver does not want it."""
        raise NotImplementedError

    def hurry(self) -> None:
        self.stopping.set()

    def _tell(self, event: str, failure: _Failure) -> None:
        told = message(event, failure.finding, failure.job, self._settings)
        if (delivered := self.send(event, msgspec.json.encode(told) + b"\n")) is not None:
            count = Count.notifications_delivered if delivered else Count.notifications_failed
            self._health.add(count, component=self.name)

    def _first_open(self, event: Event) -> Finding | None:
        wanted = ("critical", self._settings.notify_severity)
        gone = event.finding.key if event.type == "closed" else None
        found = (f for f in event.job.report.findings if f.severity in wanted)
        return next((f for f in found if not f.resolved_at and f.key != gone), None)

    def handle(self, event: Event) -> None:
        if self._closed:  # it would come after `closed`
            return
        known, first, leads = (
            self._failures.get(event.key),
            self._first_open(event),
            event.job.leads,
        )
        if first is None:
            if known:
                self._close(known, event)
        elif known is None:
            if event.type != "closed":
                self._failures[event.key] = failure = _Failure(first, event.job, leads)
                if leads and not event.resumed:
                    self._tell("opened", failure)
        elif _verdict(first) != _verdict(known.finding):
            self._failures[event.key] = failure = _Failure(first, event.job, leads)
            if leads:
                self._tell("changed", failure)
        else:
            known.finding, known.job = first, event.job
            is_due = event.type == "confirmed" and event.finding.key == first.key
            if is_due and known.ours and not (known.confirmed or event.resumed):
                known.confirmed = True
                self._tell("confirmed", known)

    def _close(self, failure: _Failure, event: Event) -> None:
        del self._failures[event.key]
        same = (
            f for f in (event.finding, *event.job.report.findings) if f.key == failure.finding.key
        )
        failure.finding, failure.job = next(same, failure.finding), event.job
        # The node that announced it closes it, unless that was lost and the job went on.
        moved_on = failure.finding.resolved_at and not event.job.snapshot.ended
        if (failure.ours and (event.job.leads or not moved_on)) or (event.job.leads and moved_on):
            self._tell("closed", failure)

    def close(self) -> None:
        """A job does not outlive its `run`. A receiver may take any time to answer."""
        self._closed = True
        ours = [failure for failure in list(self._failures.values()) if failure.ours]
        for failure in ours if self._is_run else ():
            thread = threading.Thread(target=self._tell, args=("closed", failure), daemon=True)
            thread.start()
            thread.join(self.drain_seconds)

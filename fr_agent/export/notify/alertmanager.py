"""--alertmanager-url: keeps one alert firing for each open critical finding."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from fr_agent.context import Context
from fr_agent.export import terminal
from fr_agent.export.links import host_of, line_of, links
from fr_agent.export.notify.message import inert
from fr_agent.export.notify.post import post
from fr_agent.export.output import Output
from fr_agent.health import Count
from fr_agent.model import Finding, JobState

_REPEAT_SECONDS = 60.0
_RETRY_SECONDS = 5.0
# An alert ends this long after it was last sent. So one whose job has gone, with its daemon, still
# outlasts Alertmanager's group_wait.
_LIFE_SECONDS = 300.0

Labels = tuple[tuple[str, str], ...]


@dataclass
class _Alert:
    annotations: dict[str, str]
    began: float
    ended: float | None = None


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


class Alertmanager(Output):
    name = "alertmanager"
    event_types = ()
    drain_seconds = 2.0

    def __init__(self, context: Context) -> None:
        self._settings, self._health = context.settings, context.health
        bases = (
            url.rstrip("/").removesuffix("/api/v2/alerts")
            for url in self._settings.alertmanager_url.split()
        )
        self._urls = [f"{base}/api/v2/alerts" for base in bases]
        self._alerts: dict[Labels, _Alert] = {}
        self._due_at, self._stopping = 0.0, threading.Event()

    def hurry(self) -> None:
        self._stopping.set()

    def _labels(self, finding: Finding, job: JobState) -> Labels:
        labels = {
            "alertname": "FrAgentVerdict",
            "severity": "critical",
            "training_job": job.snapshot.name,
            "kind": finding.kind,
            "key": finding.key,
            "host": host_of(finding),
            "owner": job.snapshot.owner,
        }
        return tuple((name, inert(value)) for name, value in labels.items() if value)

    def _annotations(self, finding: Finding, job: JobState) -> dict[str, str]:
        texts = {
            "summary": finding.summary,
            "description": finding.advice,
            "line": line_of(finding, job.report),
            "remedy": finding.remedy.action if finding.remedy else "",
            "evidence": finding.incident and terminal.incident_command(finding, self._settings),
        }
        found = {f"{name}_url": url for name, url in links(finding, self._settings).items()}
        return {name: inert(text) for name, text in texts.items() if text} | found

    def _follow(self, jobs: Sequence[JobState], now: float) -> bool:
        """Whether an alert has begun or ended."""
        firing = {
            self._labels(finding, job): (finding, job)
            for job in jobs
            for finding in job.report.findings
            if finding.is_open_and_critical
        }
        running = {inert(job.snapshot.name) for job in jobs}
        changed = False
        for labels, alert in list(self._alerts.items()):
            if labels in firing and firing[labels][1].leads:
                continue
            # Another node now keeps it firing, or it is left to run out with its job.
            left = labels in firing or dict(labels).get("training_job") not in running
            if (left and not alert.ended) or now - (alert.ended or now) > _LIFE_SECONDS:
                del self._alerts[labels]
            elif not alert.ended:
                alert.ended, changed = now, True
        for labels, (finding, job) in firing.items():
            if job.leads:
                known = self._alerts.get(labels)
                changed |= known is None or known.ended is not None
                began = min(finding.detected_at or now, now)
                self._alerts[labels] = _Alert(self._annotations(finding, job), began)
        return changed

    def publish(self, jobs: Sequence[JobState]) -> None:
        now = time.time()
        if not (self._follow(jobs, now) or now >= self._due_at) or not self._alerts:
            return
        body = msgspec.json.encode(
            [
                {
                    "labels": dict(labels),
                    "annotations": alert.annotations,
                    "startsAt": _time(alert.began),
                    "endsAt": _time(alert.ended or now + _LIFE_SECONDS),
                    "generatorURL": alert.annotations.get("incident_url", ""),
                }
                for labels, alert in self._alerts.items()
            ]
        )
        with ThreadPoolExecutor(len(self._urls)) as threads:
            results = list(threads.map(lambda url: post(url, body, self._stopping, 1), self._urls))
        for delivered in results:
            count = Count.notifications_delivered if delivered else Count.notifications_failed
            self._health.add(count, component=self.name)
        self._due_at = time.time() + (_REPEAT_SECONDS if all(results) else _RETRY_SECONDS)


def alertmanager(context: Context) -> Alertmanager | None:
    return Alertmanager(context) if context.settings.alertmanager_url else None

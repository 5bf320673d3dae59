"""What `serve`, `run` and `watch` share: the exporters, and a loop of diagnosis."""

import gc
import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TypeVar

import msgspec

from fr_agent.config import Settings
from fr_agent.daemon.archive import Archive
from fr_agent.daemon.desk import Announce, Desk
from fr_agent.errors import AgentError
from fr_agent.export import html, systemd, terminal
from fr_agent.export.http import NOT_FOUND, Listener, Reply
from fr_agent.export.metrics import CONTENT_TYPE, Metrics
from fr_agent.export.traces import Traces
from fr_agent.health import Health
from fr_agent.model import Exporter, Finding, JobState
from fr_agent.store import incidents

S = TypeVar("S", bound="Service")
_STUCK_SECONDS = 30.0
_COLLECT_SECONDS = 30.0
_HTML = "text/html; charset=utf-8"

log = logging.getLogger(__name__)


def log_findings(settings: Settings) -> Announce:
    def announce(state: JobState, news: Sequence[Finding], resolved: Sequence[Finding]) -> None:
        job = state.report.job
        for finding in resolved:
            log.info(
                "%s", terminal.resolution(job, finding).strip(), extra={"fields": {"job": job}}
            )
        for finding in news:
            level = logging.ERROR if finding.severity == "critical" else logging.WARNING
            fields = {"job": job, "finding": msgspec.to_builtins(finding, str_keys=True)}
            text = terminal.verdict(state.report, [finding], settings).strip()
            log.log(level, "%s", text, extra={"fields": fields})

    return announce


class Service:
    """A context manager. Consumers start before producers and stop after them, so data drains."""

    interval_seconds = 0.25
    needs_state_dir = True

    def __init__(
        self, settings: Settings, health: Health, traces: Traces | None, announce: Announce
    ) -> None:
        self.settings, self.health = settings, health
        self.metrics = Metrics(health)
        self.exporters: list[Exporter] = [self.metrics, *([traces] if traces else [])]
        self.states: Sequence[JobState] = ()
        self._incidents = incidents.Incidents(
            settings.state_path, settings.max_incidents, settings.max_incident_mb << 20
        )
        self._archive = Archive(self._incidents, health)
        self.desk = Desk(settings.stall_after, self._archive, traces, announce)
        self._stack = ExitStack()
        self._stopping = threading.Event()
        self._loop = threading.Thread(target=self._run, name="diagnose", daemon=True)
        self._beat_at = self._collected_at = time.monotonic()
        self._logged_at = float("-inf")

    def start_sources(self, stack: ExitStack) -> None:
        raise NotImplementedError

    def diagnose(self, last: bool) -> Sequence[JobState]:
        """One round. The `last` one does not wait for more evidence."""
        raise NotImplementedError

    def __enter__(self: S) -> S:
        with ExitStack() as stack:
            stack.callback(self._archive.close)
            for exporter in self.exporters:
                stack.callback(exporter.close)
            settings = self.settings
            self.start_sources(stack)
            if self.needs_state_dir:
                self._incidents.prepare()
            if settings.metrics_address:
                stack.callback(
                    Listener(settings.metrics_address, "--metrics-address", self._probe).close
                )
            if settings.page_address:
                stack.callback(
                    Listener(settings.page_address, "--page-address", self._page, True).close
                )
            self._loop.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.conclude()
        self._stack.close()

    def conclude(self) -> None:
        """Make one last diagnosis and save its incidents. `states` does not change afterwards."""
        self._stopping.set()
        self._loop.join(_STUCK_SECONDS)
        self._archive.close()

    def _run(self) -> None:
        watchdog, fed_at, pause = systemd.watchdog_seconds(), 0.0, 0.0
        while True:
            last = self._stopping.wait(pause)
            began = time.thread_time()
            try:
                self.states = self.diagnose(last)
                for exporter in self.exporters:
                    exporter.publish(self.states)
            except Exception:
                self.count_failure("a round of diagnosis failed")
            if last:
                return
            pause = max(self.interval_seconds, time.thread_time() - began)
            self._beat_at = time.monotonic()
            if self._beat_at - self._collected_at >= _COLLECT_SECONDS:
                # An expired job's rings and traces hang in cycles, some of them gRPC's.
                self._collected_at = self._beat_at
                gc.collect()
            if watchdog and self._beat_at - fed_at >= watchdog:
                fed_at = self._beat_at
                systemd.notify("WATCHDOG=1")

    def count_failure(self, what: str) -> None:
        """From an `except` block. A failure that repeats is logged once a minute."""
        self.health.add("internal_errors")
        if time.monotonic() - self._logged_at > 60:
            self._logged_at = time.monotonic()
            log.exception(what)

    def _probe(self, path: str) -> Reply:
        if path == "/metrics":
            return Reply(200, self.metrics.render(), CONTENT_TYPE)
        if path in ("/healthz", "/readyz"):
            stuck = time.monotonic() - self._beat_at > _STUCK_SECONDS
            return Reply(503, b"diagnosis has stopped\n") if stuck else Reply(200, b"ok\n")
        return NOT_FOUND

    def _page(self, path: str) -> Reply:
        if path == "/":
            saved = self._incidents.summaries()[0]
            links = [(f"/incidents/{s.id}", f"{s.id}  {s.job}: {s.summary}") for s in saved]
            return Reply(200, html.render_index(links).encode(), _HTML)
        try:
            incident = incidents.load(self._incidents.path(path.removeprefix("/incidents/")))
        except AgentError:
            return NOT_FOUND
        return Reply(200, html.render_incident(incident).encode(), _HTML)

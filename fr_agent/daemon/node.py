"""The node daemon: takes the ranks' reports, watches them and their GPUs, and diagnoses."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from fr_agent.config import Settings
from fr_agent.daemon.desk import Announce, Round
from fr_agent.daemon.service import Service
from fr_agent.diagnose import Thresholds, diagnose
from fr_agent.diagnose.gpus import stream_state
from fr_agent.export.traces import Traces
from fr_agent.gpu.monitor import GpuMonitor
from fr_agent.health import Health
from fr_agent.model import JobState, Record, Source
from fr_agent.server import listeners
from fr_agent.server.ingest import Ingest
from fr_agent.server.intake import Intake
from fr_agent.server.query import Query
from fr_agent.server.spool import Spool
from fr_agent.store.registry import Attempt, Registry

_AFTERMATH_SECONDS = 6.0  # for which an ended job is still diagnosed, as late evidence comes in


class Daemon(Service):
    def __init__(
        self, settings: Settings, health: Health, traces: Traces | None, announce: Announce
    ) -> None:
        super().__init__(settings, health, traces, announce)
        self.jobs = Registry(time.time())
        self._intake = Intake(self.jobs, health, settings.max_records_per_second, self._export)
        self.spool = Spool(f"{settings.socket}.spool", self.jobs, self._intake, health)
        self._gpus = GpuMonitor(settings.gpu_interval) if settings.gpu else None
        self._seen_ended: dict[Attempt, float] = {}

    def start_sources(self, stack: ExitStack) -> None:
        settings = self.settings
        queries = Query(self.jobs, lambda: self.states, lambda: self._gpu_status()[1], self.health)
        if settings.query_address:
            listeners.listen_for_nodes(settings, queries, stack)
        ranks = Ingest(self.jobs, self._intake, self.health, settings.stall_after)
        listeners.listen_locally(settings.socket, ranks, queries, stack)
        stack.callback(self.spool.close)
        if self._gpus:
            self._gpus.start()
            stack.callback(self._gpus.stop)

    def _gpu_status(self) -> tuple[str, str]:
        return self._gpus.status() if self._gpus else ("off", "GPU sampling is off.")

    def _export(self, source: Source, records: Sequence[Record]) -> None:
        for exporter in self.exporters:
            try:
                exporter.records(source, records)
            except Exception:
                self.count_failure("an exporter failed")

    def _read_gpus(self, now: float) -> None:
        if self._gpus is None:
            return
        gpus = self._gpus.gpus()
        self.metrics.publish_gpus(self._gpu_status()[0], gpus, self._gpus.xid_counts())
        for process in self.jobs.processes.values() if gpus else ():
            # An Xid may be reported just after the death that it caused.
            if process.gpu_hint and now - (process.ending.at or now) < 2:
                process.gpu = gpus.get(self._gpus.resolve(process.gpu_hint) or "")

    def _records(self, run: Attempt) -> dict[int, list[Record]]:
        with self.jobs.lock:
            return run.records()

    def diagnose(self, last: bool) -> Sequence[JobState]:
        self.spool.scan(time.time())
        stall_after, now = self.settings.stall_after, time.time()
        with self.jobs.lock:
            self.jobs.place_unassigned(now)
            self.jobs.expire(now, self.settings.job_expiry)
            self._read_gpus(now)
            runs = list(self.jobs.attempts)
            self._seen_ended = {
                r: self._seen_ended.get(r, now) for r in runs if r.ended_at is not None
            }
            active = [
                run for run in runs if now - self._seen_ended.get(run, now) < _AFTERMATH_SECONDS
            ]
            snapshots = [run.snapshot(now, stall_after) for run in active]
        thresholds = Thresholds(stall_after, settle_seconds=0) if last else Thresholds(stall_after)
        for run, snapshot in zip(active, snapshots, strict=True):
            try:
                for rank in snapshot.ranks.values():
                    rank.stream = stream_state(rank)
                diagnosis = diagnose(snapshot, now, thresholds)
                self.desk.take(Round(run, snapshot, diagnosis, partial(self._records, run)), now)
            except Exception:
                self.count_failure("the diagnosis of a job failed")
        return self.desk.states(runs, now)

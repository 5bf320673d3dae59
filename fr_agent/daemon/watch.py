"""`watch`: the same diagnosis and outputs, over every node's snapshots."""

import logging
import threading
import time
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial

from fr_agent.cluster.agents import Agents
from fr_agent.cluster.fleet import Fleet
from fr_agent.cluster.link import Link, Summary
from fr_agent.cluster.lookout import Jobs, Lookout
from fr_agent.cluster.merge import JobKey
from fr_agent.config import Settings
from fr_agent.daemon.dispatch import Observed
from fr_agent.daemon.service import Service
from fr_agent.diagnose import Thresholds
from fr_agent.errors import ConfigError
from fr_agent.model import Record, Snapshot

_UNSEEN_SECONDS = 30.0  # for which a job is kept while none of its daemons answers

log = logging.getLogger(__name__)


def _records(snapshot: Snapshot) -> dict[int, list[Record]]:
    """Snapshots bring only the unfinished records. The rest are in their histories."""
    return {number: rank.pending for number, rank in snapshot.ranks.items() if rank.pending}


class Watch(Service):
    command = "watch"

    def __init__(self, settings: Settings) -> None:
        if not settings.agents:
            raise ConfigError("there is nothing to watch", "Name the nodes' daemons with --agents.")
        self._agents = Agents(settings)
        super().__init__(settings)
        self._fleet, self._version = Fleet(settings.agent_deadline, threading.Event()), -1
        self._targets: object = None
        self._lookouts: dict[str, Lookout] = {}  # by the job's name
        self._silent: set[str] = set()
        # For each job: when its run began, and when it was last seen.
        self._runs: dict[JobKey, tuple[float, float]] = {}
        self._ended_at: dict[JobKey, float] = {}  # when it was first seen to have ended

    def start_sources(self, stack: ExitStack) -> None:
        stack.callback(self._agents.close)
        stack.callback(self._fleet.close)

    def observe(self, last: bool) -> dict[Hashable, Observed | None]:
        observed = {} if last else self._ask_nodes()
        now = time.time()
        self._runs = {key: run for key, run in self._runs.items() if now - run[1] < _UNSEEN_SECONDS}
        return {(key, began): observed.get(key) for key, (began, _) in self._runs.items()}

    def _sort_summaries(self) -> None:
        fleet, parts = self._fleet, dict[str, list[tuple[Link, Summary]]]()
        self._version, silent = fleet.version, fleet.silent()
        for link in fleet.links.values():
            for summary in link.summaries:
                parts.setdefault(summary.outline.name, []).append((link, summary))
        thresholds, known = Thresholds(self.settings.stall_after), self._lookouts
        self._lookouts = {n: known.get(n) or Lookout(fleet, n, thresholds) for n in parts}
        for name, lookout in self._lookouts.items():
            lookout.update(parts[name], time.monotonic())
        for node in silent:
            if node.address not in self._silent:
                log.warning("%s is unreachable: %s", node.address, node.reason)
        self._silent = {node.address for node in silent}

    def _look(self) -> Jobs:
        fleet, jobs = self._fleet, Jobs()
        if (targets := self._agents.current()) is not self._targets:
            self._targets, fleet.unasked = targets, targets[1]
            fleet.follow(targets[0])
        if self._version != fleet.version:
            self._sort_summaries()
        while fleet.blocks:
            blocks = fleet.blocks.popleft()
            if lookout := self._lookouts.get(blocks.outline.name):
                lookout.trends.add(blocks, time.monotonic())
        for lookout in self._lookouts.values():
            with self.health.contain("diagnosis", "the diagnosis of a job"):
                jobs |= lookout.step(routine_among=len(self._lookouts))
        return jobs

    def _ask_nodes(self) -> dict[JobKey, Observed]:
        jobs, now = self._look(), time.time()
        for key, (snapshot, _) in jobs.items():
            began, seen = self._runs.get(key, (snapshot.started_at, now))
            # If every rank started after it last ran, the job has been run again.
            ran_until = self._ended_at.get(key, seen)
            began = snapshot.started_at if snapshot.started_at > ran_until - 1 > began else began
            self._runs[key] = began, now
            if snapshot.ended:
                self._ended_at.setdefault(key, now)
            else:
                self._ended_at.pop(key, None)
        for key in (key for lookout in self._lookouts.values() for key in lookout.keys):
            if key in self._runs:
                self._runs[key] = self._runs[key][0], now
        self._ended_at = {key: at for key, at in self._ended_at.items() if key in self._runs}
        return {key: Observed(s, d, partial(_records, s)) for key, (s, d) in jobs.items()}

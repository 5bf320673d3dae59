"""`watch`: the same diagnosis and exporters, over every node's snapshots."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from fr_agent.cluster.client import Client
from fr_agent.cluster.merge import JobKey
from fr_agent.cluster.poll import Poll
from fr_agent.config import Settings
from fr_agent.daemon.desk import Announce, Round
from fr_agent.daemon.service import Service
from fr_agent.diagnose import Thresholds
from fr_agent.errors import ConfigError
from fr_agent.export.traces import Traces
from fr_agent.health import Health
from fr_agent.model import JobState, Record, Snapshot

log = logging.getLogger(__name__)


def _records(snapshot: Snapshot) -> dict[int, list[Record]]:
    """Snapshots bring only the unfinished records. The rest are in their histories."""
    return {number: rank.pending for number, rank in snapshot.ranks.items() if rank.pending}


class Watch(Service):
    interval_seconds = 0.5

    def __init__(
        self, settings: Settings, health: Health, traces: Traces | None, announce: Announce
    ) -> None:
        if not settings.agents:
            raise ConfigError("there is nothing to watch", "Name the nodes' daemons with --agents.")
        self._client = Client(settings)
        super().__init__(settings, health, traces, announce)
        self._poll = Poll(self._client, Thresholds(settings.stall_after))
        self._silent: set[str] = set()
        # For each job: when its run began, and when it was last seen.
        self._runs: dict[JobKey, tuple[float, float]] = {}

    def start_sources(self, stack: ExitStack) -> None:
        stack.callback(self._client.close)

    def diagnose(self, last: bool) -> Sequence[JobState]:
        if last:
            return self.states
        view, now = self._poll.take(), time.time()
        for node in view.silent:
            if node.address not in self._silent:
                log.warning("%s is unreachable: %s", node.address, node.reason)
        self._silent = {node.address for node in view.silent}
        for key, (snapshot, diagnosis) in view.jobs.items():
            began, seen = self._runs.get(key, (snapshot.started_at, now))
            # Every rank is younger than our last look, so this is the same job run again.
            began = snapshot.started_at if snapshot.started_at > seen - 1 > began else began
            self._runs[key] = began, now
            self.desk.take(
                Round((key, began), snapshot, diagnosis, partial(_records, snapshot)), now
            )
        # A job outlasts a moment in which none of its daemons answers.
        self._runs = {key: run for key, run in self._runs.items() if now - run[1] < 30}
        return self.desk.states([(key, began) for key, (began, _) in self._runs.items()], now)

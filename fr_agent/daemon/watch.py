"""`watch`: the same diagnosis and outputs, over every node's snapshots."""

import logging
import time
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial

from fr_agent.cluster.client import Client
from fr_agent.cluster.merge import JobKey
from fr_agent.cluster.poll import Poll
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
    interval_seconds = 0.5

    def __init__(self, settings: Settings) -> None:
        if not settings.agents:
            raise ConfigError("there is nothing to watch", "Name the nodes' daemons with --agents.")
        self._client = Client(settings)
        super().__init__(settings)
        self._poll = Poll(self._client, Thresholds(settings.stall_after))
        self._silent: set[str] = set()
        # For each job: when its run began, and when it was last seen.
        self._runs: dict[JobKey, tuple[float, float]] = {}

    def start_sources(self, stack: ExitStack) -> None:
        stack.callback(self._client.close)

    def observe(self, last: bool) -> dict[Hashable, Observed | None]:
        observed = {} if last else self._ask_nodes()
        now = time.time()
        self._runs = {key: run for key, run in self._runs.items() if now - run[1] < _UNSEEN_SECONDS}
        return {(key, began): observed.get(key) for key, (began, _) in self._runs.items()}

    def _ask_nodes(self) -> dict[JobKey, Observed]:
        view, now = self._poll.take(), time.time()
        for node in view.silent:
            if node.address not in self._silent:
                log.warning("%s is unreachable: %s", node.address, node.reason)
        self._silent = {node.address for node in view.silent}
        for key, (snapshot, _) in view.jobs.items():
            began, seen = self._runs.get(key, (snapshot.started_at, now))
            # If every rank started after it was last seen, the job has been run again.
            began = snapshot.started_at if snapshot.started_at > seen - 1 > began else began
            self._runs[key] = began, now
        return {key: Observed(s, d, partial(_records, s)) for key, (s, d) in view.jobs.items()}

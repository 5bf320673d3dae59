"""Diagnoses whole jobs from their nodes' snapshots."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from fr_agent.cluster.client import Client
from fr_agent.cluster.merge import JobKey, add_unreachable, merge
from fr_agent.diagnose import Diagnosis, Thresholds, diagnose
from fr_agent.model import Finding, Node, Snapshot
from fr_agent.store.recorder_log import HISTORY

MAX_STACKS = 64
MAX_TRACED_BACK = 1024  # ranks, up to which whole histories are fetched
_HISTORY_BEFORE = 16


@dataclass
class View:
    # A diagnosis is a call, so that its exception reaches the caller for that job alone.
    jobs: dict[JobKey, tuple[Snapshot, Callable[[], Diagnosis]]]
    silent: list[Node]
    answered: int


def _history_needed(snapshot: Snapshot, finding: Finding) -> int:
    """How many collectives to ask for, if some rank's history begins after the finding's one."""
    at = finding.evidence.position
    if at is None or not at.seq or finding.severity != "critical":
        return 0
    # The ranks' paths may have parted long before they met this fault.
    most_left = finding.reason == "left_early" and len(finding.culprit_ranks) > 1
    traced_back = most_left or finding.reason == "calls_differ"
    if traced_back and snapshot.sites and snapshot.world_size <= MAX_TRACED_BACK:
        return HISTORY
    members = (rank.progress.get(at.group) for rank in snapshot.ranks.values())
    sent = (progress.history.seqs for progress in members if progress and progress.history.seqs)
    return max(
        (seqs[-1] - at.seq + _HISTORY_BEFORE for seqs in sent if seqs[0] > at.seq), default=0
    )


class Poll:
    def __init__(self, client: Client, thresholds: Thresholds) -> None:
        self._client, self._thresholds = client, thresholds
        self._nodes: dict[JobKey, dict[str, Node]] = {}
        self._stack_ranks: set[int] = set()
        self._history = 0

    def _ask(self) -> View:
        answers, silent = self._client.jobs(self._stack_ranks, history=self._history)
        now = time.time()
        merged = merge(answers, now)
        self._nodes = {key: self._nodes.get(key, {}) | job.nodes for key, job in merged.items()}
        view = View({}, silent, len(answers))
        for key, job in sorted(merged.items(), key=lambda item: item[1].snapshot.started_at):
            add_unreachable(job, silent, self._nodes[key])
            diagnosis = cache(partial(diagnose, job.snapshot, now, self._thresholds))
            view.jobs[key] = job.snapshot, diagnosis
        return view

    def take(self) -> View:
        """Asks a second time if a finding needs stacks or history that the nodes left out."""
        view, found = self._ask(), []
        for snapshot, diagnosis in view.jobs.values():
            with suppress(Exception):  # it is raised again when the caller asks for it
                found += [(snapshot, finding) for finding in diagnosis().report.findings]
        named = dict.fromkeys(n for _, f in found for n in f.culprit_ranks or f.suspect_ranks)
        wanted = set(list(named)[:MAX_STACKS])
        history = max((_history_needed(*each) for each in found), default=0)
        if not found:
            self._stack_ranks, self._history = set(), 0
        if wanted <= self._stack_ranks and history <= self._history:
            return view
        self._stack_ranks = wanted | set(list(self._stack_ranks)[:MAX_STACKS])
        self._history = max(history, self._history)
        return self._ask()

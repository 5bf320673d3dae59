"""Diagnoses whole jobs from their nodes' snapshots."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

from fr_agent.cluster.client import Client
from fr_agent.cluster.merge import JobKey, merge, name_the_silent
from fr_agent.diagnose import Diagnosis, Thresholds, diagnose
from fr_agent.model import Finding, Node, Snapshot

MAX_STACKS = 64
_HISTORY_STEP = 64


@dataclass
class View:
    # A diagnosis is a call, so that its exception reaches the caller for that job alone.
    jobs: dict[JobKey, tuple[Snapshot, Callable[[], Diagnosis]]]
    silent: list[Node]
    answered: int


def _history_needed(snapshot: Snapshot, finding: Finding) -> int:
    """How many collectives reach from the rank that is furthest ahead back to the finding."""
    at = finding.evidence.position
    if at is None or not at.seq or finding.severity != "critical":
        return 0
    members = (rank.progress.get(at.group) for rank in snapshot.ranks.values())
    ahead = max((progress.issued for progress in members if progress), default=0) - at.seq
    return (ahead // _HISTORY_STEP + 1) * _HISTORY_STEP if ahead > 0 else 0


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
            name_the_silent(job, silent, self._nodes[key])
            diagnosis = cache(partial(diagnose, job.snapshot, now, self._thresholds))
            view.jobs[key] = job.snapshot, diagnosis
        return view

    def take(self) -> View:
        """A node may not know what matters about its ranks, so ask again once a finding says."""
        view, named, history = self._ask(), [], 0
        for snapshot, diagnosis in view.jobs.values():
            with suppress(Exception):  # it is raised again when the caller asks for it
                for finding in diagnosis().report.findings:
                    named += finding.culprit_ranks or finding.suspect_ranks
                    history = max(history, _history_needed(snapshot, finding))
        wanted = set(list(dict.fromkeys(named))[:MAX_STACKS])
        if wanted <= self._stack_ranks and history <= self._history:
            self._stack_ranks = self._stack_ranks if wanted else set()
            self._history = self._history if history else 0
            return view
        self._stack_ranks = wanted | set(list(self._stack_ranks)[:MAX_STACKS])
        self._history = max(history, self._history)
        return self._ask()

"""Diagnoses whole jobs from their nodes' snapshots."""

import time
from dataclasses import dataclass

from fr_agent.cluster.client import Client
from fr_agent.cluster.merge import JobKey, merge, name_the_silent
from fr_agent.diagnose import Diagnosis, Thresholds, diagnose
from fr_agent.model import Node, Snapshot

MAX_STACKS = 64


@dataclass
class View:
    jobs: dict[JobKey, tuple[Snapshot, Diagnosis]]
    silent: list[Node]
    answered: int


class Poll:
    def __init__(self, client: Client, thresholds: Thresholds) -> None:
        self._client, self._thresholds = client, thresholds
        self._nodes: dict[JobKey, dict[str, Node]] = {}
        self._stack_ranks: set[int] = set()

    def _look(self) -> View:
        answers, silent = self._client.jobs(self._stack_ranks)
        now = time.time()
        merged = merge(answers, now)
        self._nodes = {key: self._nodes.get(key, {}) | job.nodes for key, job in merged.items()}
        jobs = {}
        for key, job in sorted(merged.items(), key=lambda item: item[1].snapshot.started_at):
            name_the_silent(job, silent, self._nodes[key])
            jobs[key] = job.snapshot, diagnose(job.snapshot, now, self._thresholds)
        return View(jobs, silent, len(answers))

    def take(self) -> View:
        """A culprit's own daemon may see no wait, so its stacks are asked for once it is named."""
        view = self._look()
        findings = [f for _, diagnosis in view.jobs.values() for f in diagnosis.report.findings]
        named = dict.fromkeys(n for f in findings for n in f.culprit_ranks or f.suspect_ranks)
        wanted = set(list(named)[:MAX_STACKS])
        if wanted <= self._stack_ranks:
            self._stack_ranks = self._stack_ranks if wanted else set()
            return view
        self._stack_ranks = wanted | set(list(self._stack_ranks)[:MAX_STACKS])
        return self._look()

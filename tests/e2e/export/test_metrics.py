"""Scrapes that promtool must accept."""

import subprocess

import pytest

from fr_agent.context import Context
from fr_agent.export.metrics import Metrics
from fr_agent.export.metrics.ranks import MAX_GROUPS_PER_RANK
from fr_agent.export.metrics.series import MAX_LABEL_LENGTH
from fr_agent.export.metrics.traffic import MAX_FLOWS, MAX_OPS
from fr_agent.model import Call, Group, Progress
from tests.scrapes import (
    finding,
    hung_node,
    job,
    rank,
    record,
    samples,
    source,
    values,
)
from tests.support import program


@pytest.fixture
def metrics():
    return Metrics(Context())


def assert_valid(metrics):
    keys = [(sample.name, *sorted(sample.labels.items())) for sample in samples(metrics)]
    assert len(keys) == len(set(keys)), "a series appears twice"
    command = [program("promtool"), "check", "metrics"]
    checked = subprocess.run(command, input=metrics.render(), capture_output=True)
    assert checked.returncode == 0, checked.stderr.decode()


def test_promtool_accepts_an_idle_and_a_busy_daemon(metrics):
    assert_valid(metrics)
    assert_valid(hung_node())


@pytest.mark.parametrize("order", [1, -1])
def test_crashed_attempt_keeps_its_finding_beside_the_next_attempt(metrics, order):
    crashes = [
        job([rank(1, status="ended")], findings=[finding("rank_died")], attempt=n, started_at=1)
        for n in "01"
    ]
    running = job([rank(1, issued=2)], attempt="2", started_at=3)
    metrics.publish([*crashes, running][::order])
    assert values(metrics, "findings_open", kind="rank_died", severity="critical") == [2]
    assert values(metrics, "finding_culprit", rank="1", host="node0") == [1]
    assert values(metrics, "rank_issued_position") == [2]
    assert values(metrics, "job_running") == [1]
    assert_valid(metrics)


def test_endless_group_and_operation_names_make_bounded_series_and_lose_no_count(metrics):
    groups = [Group("custom", 0, str(n), "", "0-3") for n in range(300)]
    batch = [record(Call(f"op{g.name}", ""), g, duration_ns=5) for g in groups]
    metrics.records(source(groups=groups), batch)
    progress = {group.key: Progress(int(group.name), 0) for group in groups}
    metrics.publish([job([rank(0, progress=progress)], groups=groups)])
    counts = values(metrics, "collectives_total")
    assert (len(counts), sum(counts)) == (MAX_FLOWS + 1, 300)
    timed = values(metrics, "collective_duration_seconds_count")
    assert (len(timed), sum(timed)) == (MAX_OPS + 1, 300)
    assert sorted(values(metrics, "rank_issued_position")) == list(
        range(300 - MAX_GROUPS_PER_RANK, 300)
    )
    assert_valid(metrics)


def test_awkward_names_stay_short_distinct_text(metrics):
    names = ['a"} 1\nup{x="\\', "\x1b[2J", "\\x1b[2J", "\udcff", "训练", "x" * 9999, "x" * 9998]
    for name in names:
        group = Group("custom", 0, name, name, "0")
        metrics.records(source(name, groups=[group]), [record(Call(name, ""), group)])
    metrics.publish([job([rank(0)], name=name, attempt=name) for name in names])
    assert_valid(metrics)
    found = samples(metrics)
    shown = {sample.labels.get("training_job") for sample in found} - {None}
    assert len(shown) == len(names)
    assert {names[0], "训练"} <= shown
    assert max(len(text) for s in found for text in s.labels.values()) == MAX_LABEL_LENGTH
    assert b"\x1b" not in metrics.render()

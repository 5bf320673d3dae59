"""A finding is told of earlier incidents only when they point at its machine."""

import gzip
import json

import pytest

from fr_agent.config import Settings
from fr_agent.context import Context
from fr_agent.export.incident_files import IncidentFiles
from fr_agent.model import (
    Coverage,
    Evidence,
    Finding,
    Incident,
    JobState,
    Rank,
    Remedy,
    Report,
    Snapshot,
)
from fr_agent.store.incidents import Incidents, load

DAY = 86_400


def failure(day, blame="machine", host="vm", seconds=600, kind="exception"):
    """Of a job that is started every day under one name, so that its key is always the same."""
    at = day * DAY + seconds
    evidence = Evidence(hosts=[host], gpus=["GPU-1"])
    finding = Finding(kind, "critical", [0], [], "It failed.", "Look.", evidence, at, blame=blame)
    finding.key, finding.incident = "key", f"{day}-{seconds}"
    finding.remedy = {"machine": Remedy("drain", [host]), "code": Remedy("fix_code")}.get(blame)
    return Incident(
        format=1,
        id=finding.incident,
        saved_at=at,
        stall_after=10,
        report=Report(job="nightly", coverage=Coverage(1, 1, 0), findings=[finding]),
        snapshot=Snapshot("nightly", 1, at, started_at=day * DAY, ranks={0: Rank(0, host)}),
    )


def as_the_first_release_saved_it(path):
    summary, incident = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    del summary["faults"]
    for name in ("reason", "key", "remedy"):
        del incident["report"]["findings"][0][name]
    lines = (json.dumps(each, separators=(",", ":")) + "\n" for each in (summary, incident))
    path.write_bytes(gzip.compress("".join(lines).encode()))
    assert load(path).report.findings[0].key == ""


def told(folder, earlier, now, old=False):
    for incident in earlier:
        path = Incidents(folder).save(incident)
        if old:
            as_the_first_release_saved_it(path)
    files = IncidentFiles(Context(Settings(state_dir=str(folder))))
    files.publish([JobState(now.snapshot, now.report)])
    files.annotate(finding := now.report.findings[0])
    return finding


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("earlier", "counted"),
    [
        ([failure(1), failure(2)], 2),
        ([failure(1, "code"), failure(2, "unknown"), failure(3, host="other")], 0),
        ([failure(1), failure(1, seconds=605), failure(1, seconds=9000)], 1),
        ([failure(9, seconds=100)], 0),  # the present failure, saved before a daemon's restart
    ],
)
def test_each_failure_of_the_machine_counts_once(tmp_path, earlier, counted, old):
    finding = told(tmp_path, earlier, failure(9, "unknown"), old)
    assert finding.evidence.figures.get("earlier_incidents", 0) == counted
    assert (f"Host vm was also the culprit in {counted} " in finding.advice) == bool(counted)


def test_a_bug_in_the_code_is_not_told_of_the_machines_past(tmp_path):
    assert told(tmp_path, [failure(1)], failure(9, "code")).advice == "Look."


@pytest.mark.parametrize(("kind", "named"), [("gpu_fault", "GPU GPU-1"), ("exception", "Host vm")])
def test_a_gpu_is_named_only_for_its_own_faults(tmp_path, kind, named):
    assert f" {named} was also" in told(tmp_path, [failure(1, kind=kind)], failure(9)).advice

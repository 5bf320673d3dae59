"""Saved incidents outlive the daemon, a kill and a full disk."""

import gzip
import json

import msgspec
import pytest

from fr_agent.errors import AgentError
from fr_agent.model import Incident
from fr_agent.sources import incident_file
from fr_agent.store.incidents import FORMAT, Incidents, load
from tests.builders import World
from tests.support import ROOT

STORED = ROOT / "tests" / "data" / "format-1.incident"


def incident(id):
    world = World(2).wait([0])
    return Incident(
        format=FORMAT,
        id=id,
        saved_at=1,
        stall_after=10,
        report=world.report(),
        snapshot=world.snapshot(),
    )


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_format_1_opens_whole_and_replays():
    """This file is never regenerated: it stands for what users have on disk."""
    stored = json.loads(STORED.read_bytes().splitlines()[1])
    assert holds(json.loads(msgspec.json.encode(load(STORED))), stored)
    assert [(f.kind, f.culprit_ranks) for f in incident_file.read([STORED]).report.findings] == [
        ("exception", [3])
    ]


def test_retention_drops_the_oldest(tmp_path):
    saved = Incidents(tmp_path, max_count=3)
    for name in "abcde":
        saved.save(incident(name))
    assert [summary.id for summary in saved.summaries()[0]] == ["e", "d", "c"]
    Incidents(tmp_path, max_bytes=1).save(incident("f"))
    assert [summary.id for summary in saved.summaries()[0]] == ["f"]


def test_damaged_and_later_files_are_named_and_hide_no_others(tmp_path):
    saved = Incidents(tmp_path)
    whole = saved.save(incident("a")).read_bytes()
    saved.path("cut").write_bytes(whole[:20])
    saved.path("later").write_bytes(gzip.compress(b'{"format":2,"id":[]}\n{}\n'))
    summaries, notes = saved.summaries()
    assert ([summary.id for summary in summaries], len(notes)) == (["a"], 2)
    with pytest.raises(AgentError, match="saved by a later fr-agent"):
        load(saved.path("later"))
    with pytest.raises(AgentError, match="not an incident's id"):
        saved.path("../secret")

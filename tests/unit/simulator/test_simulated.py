"""A sample of what `python -m benchmarks.accuracy` measures, on its first seeds.

To see why a seed fails: `python -m benchmarks.accuracy 1 --first SEED --only TABLE --explain`.
"""

from collections import Counter
from functools import cache

import pytest

from fr_agent.model import Evidence, Finding
from simulator import faulty, healthy, scoring
from simulator.replay import VIEWS, analyze, replay

FAULTS, DUMPS, HEALTHY, STRAGGLERS = range(24), range(100), range(24), range(8)
VERSIONS = ("full", "basic")


def outcomes(runs, version, score):
    """By view and seed."""
    replays = ((run, replay(run, version)) for run in runs)
    scores = {run.seed: [score(run, looks, view) for view in VIEWS] for run, looks in replays}
    return {view: {seed: row[n] for seed, row in scores.items()} for n, view in enumerate(VIEWS)}


@cache
def faults(version):
    return outcomes(map(faulty, FAULTS), version, scoring.score_fault)


def seeds_with(outcome, views):
    return {seed for by_seed in views.values() for seed, its in by_seed.items() if its == outcome}


def count(outcome, by_seed):
    return Counter(by_seed.values())[outcome]


@pytest.mark.parametrize("version", VERSIONS)
def test_no_innocent_rank_is_blamed_from_a_fault_to_the_end_of_its_job(version):
    assert seeds_with("innocent", faults(version)) == set()


@pytest.mark.parametrize(("version", "floor"), [("full", 19), ("basic", 17)])
def test_most_faults_are_named_exactly(version, floor):
    assert count("exact", faults(version)["daemon"]) >= floor


@pytest.mark.parametrize("version", VERSIONS)
def test_watch_does_as_well_as_one_daemon(version):
    assert faults(version)["watch"] == faults(version)["daemon"]


def test_dump_files_name_most_faults_and_no_innocent_rank():
    views = {"whole": {}, "damaged": {}}
    for case in map(faulty, DUMPS):
        views["whole"][case.seed] = scoring.score(analyze(case.dumps), case.culprits)
        views["damaged"][case.seed] = scoring.score(analyze(case.damaged_dumps()), case.culprits)
    assert seeds_with("innocent", views) == set()
    assert count("exact", views["whole"]) >= 65


@pytest.mark.parametrize(("version", "ceiling"), [("full", 5), ("basic", 5)])
def test_healthy_runs_have_no_critical_finding_and_few_false_warnings(version, ceiling):
    views = outcomes(map(healthy, HEALTHY), version, scoring.score_healthy)
    assert seeds_with("critical", views) == set()
    assert len(seeds_with("false warning", views)) <= ceiling


@pytest.mark.parametrize(("version", "floor"), [("full", 4), ("basic", 3)])
def test_stragglers_are_found_and_nobody_else(version, floor):
    runs = (healthy(seed, straggler=True) for seed in STRAGGLERS)
    views = outcomes(runs, version, scoring.score_straggler)
    assert seeds_with("innocent", views) == set()
    assert min(count("exact", views[view]) for view in ("daemon", "watch")) >= floor


def finding(culprits=(), suspects=(), tie=False, severity="critical"):
    evidence = Evidence(tie=tie)
    return Finding(
        "deadlock", severity, [*culprits], [], "", "", evidence, suspect_ranks=[*suspects]
    )


@pytest.mark.parametrize(
    ("findings", "outcome"),
    [
        ([finding([1]), finding([2])], "exact"),
        ([finding([1])], "partial"),
        ([finding(suspects=[0, 1], tie=True)], "tie"),
        ([finding()], "unknown"),
        ([finding([1, 2], severity="warning")], "unknown"),
        ([finding([1, 2, 3])], "innocent"),
        ([finding([1, 2]), finding([3], severity="warning")], "innocent"),
        ([finding(suspects=[0, 3], tie=True)], "innocent"),
    ],
)
def test_the_scoring_of_findings_when_ranks_1_and_2_are_guilty(findings, outcome):
    assert scoring.score(findings, frozenset({1, 2})) == outcome

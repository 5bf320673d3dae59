"""A sample of what `python -m benchmarks.accuracy` measures."""

from collections import Counter

from benchmarks.accuracy import judge, judge_straggler, live_findings
from simulator import ambiguous, faulty, healthy


def test_decidable_faults_are_named_exactly():
    assert Counter(judge(faulty(seed)) for seed in range(200)) == {"exact": 200}


def test_other_faults_never_blame_an_innocent_rank():
    assert [seed for seed in range(200) if judge(ambiguous(seed)) == "innocent"] == []


def test_healthy_runs_have_no_critical_finding():
    findings = [finding for seed in range(60) for finding in live_findings(healthy(seed))]
    assert {finding.severity for finding in findings} == {"warning"}


def test_stragglers_are_found_and_nobody_else():
    verdicts = Counter(judge_straggler(healthy(seed, straggler=True)) for seed in (0, 1, 8, 9, 30))
    assert verdicts["exact"] > 0 == verdicts["innocent"]

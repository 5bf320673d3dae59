"""The judge must fail what is wrong, or the cases would prove nothing."""

import pytest

from tests.nccl import judge
from tests.nccl.cases import CASES
from tests.nccl.machines import Machine
from tests.nccl.trial import Result
from tests.support import ROOT

MACHINE = Machine("python", "2.16.0", ("GPU-0", "GPU-1", "GPU-2"), {})
FAULT_AT = 100.0


def finding(**changes):
    return {
        "kind": "missing_rank",
        "severity": "critical",
        "culprit_ranks": [1],
        "waiting_ranks": [0, 2],
        "summary": "Rank 1 is in next_batch.",
        "evidence": {"gpus": ["GPU-1"]},
        "detected_at": FAULT_AT + 5,
        "resolved_at": None,
    } | changes


def complaints(name, findings, code=0, job="", agent="", reporting=3):
    report = {"findings": findings, "errors": [], "coverage": {"reporting": reporting}}
    return judge.complaints(CASES[name], MACHINE, Result(code, report, FAULT_AT, job, agent))


def test_right_outcomes_pass():
    assert complaints("healthy", [], job=f'File "{ROOT}/tests/nccl/job.py"') == []
    assert complaints("checkpoint", [finding(severity="warning")]) == []
    assert complaints("gpu_named", [finding()], code=None) == []
    assert complaints("watchdog", [finding()], code=1) == []


@pytest.mark.parametrize(
    ("name", "findings", "others", "complaint"),
    [
        ("healthy", [finding(severity="warning")], {}, "false alarm"),
        ("healthy", [], {"code": 1}, "ended with 1"),
        ("healthy", [], {"reporting": 2}, "saw 2 of 3"),
        ("healthy", [], {"job": "STANDIN: a trap"}, "a trap"),
        ("healthy", [], {"job": "Warning: X is deprecated"}, "added to the job's output"),
        ("healthy", [], {"job": "fr-agent hook failed:"}, "added to the job's output"),
        ("checkpoint", [finding()], {}, "false alarm"),
        ("checkpoint", [], {"agent": "fr-agent: CRITICAL deadlock\n  Why.\n"}, "withdrawn"),
        ("gpu_computing", [finding()], {}, "wanted warning"),
        ("missing_item", [], {}, "no finding"),
        ("missing_item", [finding(severity="warning")], {}, "wanted critical"),
        ("missing_item", [finding(kind="deadlock")], {}, "wanted critical missing_rank"),
        ("missing_item", [finding(culprit_ranks=[])], {}, "wanted critical missing_rank [1]"),
        ("missing_item", [finding(), finding(culprit_ranks=[0])], {}, "blamed the innocent"),
        ("missing_item", [finding(), finding(culprit_ranks=[])], {}, "but also said"),
        ("missing_item", [finding(summary="Rank 1 is missing.")], {}, "no mention"),
        ("missing_item", [finding(waiting_ranks=[0])], {}, "waiting"),
        ("gpu_named", [finding(evidence={})], {}, "wanted the GPUs"),
        ("watchdog", [finding(resolved_at=FAULT_AT + 13)], {}, "marked resolved"),
        ("watchdog", [finding(detected_at=FAULT_AT + 13)], {}, "after the group's timeout"),
        ("watchdog", [finding()], {"code": None}, "did not end"),
    ],
)
def test_wrong_outcomes_fail(name, findings, others, complaint):
    assert complaint in complaints(name, findings, **others)[0]

"""Which node leads, and whose verdicts a node takes."""

from types import SimpleNamespace

import pytest

from fr_agent.cluster.election import is_outranked, should_lead
from fr_agent.cluster.member import JobMember
from fr_agent.cluster.verdicts import ReceivedVerdict

MEMBERS = [JobMember(n, f"node{n}", str(n), f"10.0.0.{n + 1}:9479") for n in range(17)]
ANSWERS = SimpleNamespace(silence="", last_answer=None)
SILENT = SimpleNamespace(silence="no connection", last_answer=None)
LEFT = SimpleNamespace(silence="", last_answer=object())


@pytest.mark.parametrize(
    ("number", "lower", "seconds", "leads"),
    [
        (0, [], 0, True),
        (2, [SILENT, LEFT], 5, True),
        (2, [SILENT, ANSWERS], 5, False),
        (2, [SILENT], 5, False),  # node 1 is not followed yet
        (2, [SILENT, SILENT], 0.5, False),
        (16, [SILENT] * 9 + [ANSWERS] * 7, 5, True),  # nodes 9 to 15 are no candidates
    ],
)
def test_the_lowest_candidate_that_answers_leads(number, lower, seconds, leads):
    peers = {member.address: peer for member, peer in zip(MEMBERS, lower, strict=False)}
    assert should_lead(MEMBERS[number], MEMBERS, peers, seconds) == leads


def test_a_higher_leader_is_refused_only_while_a_lower_one_is_active():
    def verdict(leader, at):
        return ReceivedVerdict(None, 0, leader, at)

    assert is_outranked(verdict(1, 101), verdict(0, 100), departed=[])
    assert not is_outranked(verdict(1, 101), verdict(0, 100), departed=[0])
    assert not is_outranked(verdict(1, 110), verdict(0, 100), departed=[])
    assert not is_outranked(verdict(0, 101), verdict(1, 100), departed=[])

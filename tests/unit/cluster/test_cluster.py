"""Lists of daemons, and merging their snapshots."""

import pytest

from fr_agent.cluster.addresses import parse
from fr_agent.cluster.answer import Answer
from fr_agent.cluster.merge import merge
from fr_agent.errors import ConfigError
from fr_agent.model import Exit, Rank, Snapshot


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b:1 c", ["a:9479", "b:1", "c:9479"]),
        ("gpu[08-10,15]:2", ["gpu08:2", "gpu09:2", "gpu10:2", "gpu15:2"]),
        ("r[1-2]n[1-2],r1n1", ["r1n1:9479", "r1n2:9479", "r2n1:9479", "r2n2:9479"]),
        ("[::1]:3,unix:/run/a.sock", ["[::1]:3", "unix:/run/a.sock"]),
    ],
)
def test_agent_lists(text, expected):
    assert list(map(str, parse(text))) == expected


@pytest.mark.parametrize(
    "text", [",", "a[3-1]", "a[1-999999]", "a[1-200][1-200]", "a[1", "a:99999", "http://a"]
)
def test_bad_agent_lists_are_refused(text):
    with pytest.raises(ConfigError, match="--agents"):
        parse(text)


def part(host, ranks, job="a", ended_at=None, **fields):
    end = {"status": "ended", "exit": Exit(ended_at)} if ended_at else {}
    fields = {"rendezvous": "head:1", "started_at": 100.0} | fields
    snapshot = Snapshot(job, 4, 0, ranks={n: Rank(n, host, **end) for n in ranks}, **fields)
    return Answer(host, host, [snapshot])


def merged(*answers):
    return sorted(sorted(job.snapshot.ranks) for job in merge(answers, 0).values())


def test_parts_of_one_attempt_merge_and_nothing_else_does():
    assert merged(part("x", [0, 1]), part("y", [2, 3], job="a~2")) == [[0, 1, 2, 3]]
    assert merged(part("x", [0, 1], rendezvous="x:1"), part("y", [2, 3])) == [[0, 1, 2, 3]]
    for other in ({"job": "b"}, {"attempt": "1"}, {"rendezvous": "other:1"}):
        assert merged(part("x", [0, 1]), part("y", [2, 3], **other)) == [[0, 1], [2, 3]]
    assert merged(part("x", [0, 1], ended_at=200), part("y", [2, 3], started_at=900.0)) == [[2, 3]]


def test_a_quick_rerun_gets_no_rank_of_the_run_before():
    def before():
        return part("x", [0, 1], ended_at=110), part("y", [2, 3], ended_at=110)

    assert merged(*before(), part("x", [0, 1], started_at=112.0)) == [[0, 1]]
    late_start = part("x", [0, 1], ended_at=110), part("y", [2, 3], started_at=112.0)
    assert merged(*late_start) == [[0, 1, 2, 3]]

"""A finding's life, as the events that outputs get."""

import random
import signal
from collections import Counter

from fr_agent.diagnose.tracker import Tracker
from fr_agent.model import Exit, Gpu, GpuEvent
from tests.builders import NOW, World, error


class Clock:
    def __init__(self):
        self.tracker, self.now, self.events = Tracker(), NOW, []

    def step(self, world, seconds=1):
        self.now += seconds
        events = self.tracker.update(world.snapshot(), world.diagnosis(), self.now)
        self.events += events
        return [event.type for event in events]


def hang(absent=2, **options):
    world = World(4, streamed=True).issue(range(4))
    return world.wait(set(range(4)) - {absent}, **options)


def going():
    return World(4, streamed=True).issue(range(4)).issue(range(4)).set(range(4), still_seconds=0)


def test_a_finding_opens_changes_is_confirmed_and_closes_under_one_key():
    clock = Clock()
    assert clock.step(hang().set([2], working="it works"), 60) == ["opened"]
    assert clock.step(hang(), 60) == ["changed"]
    assert [clock.step(hang(), 6) for _ in range(3)] == [[], ["confirmed"], []]
    assert clock.step(going()) == ["closed"]
    assert len({event.finding.key for event in clock.events}) == 1
    assert clock.events[-1].finding.resolved_at == clock.now


def test_the_key_is_the_same_for_another_daemon_and_differs_for_another_hang():
    whole, part, later = hang(), hang(), going().wait([0, 1, 3]).set(range(4), still_seconds=60)
    del part.ranks[0]
    keys = [world.report().findings[0].key for world in (whole, part, later)]
    assert keys[0] == keys[1] != keys[2]


def test_a_hang_stays_open_through_its_timeout():
    clock, world = Clock(), hang(at=NOW - 700, timeout_ms=600_000)
    clock.step(world)
    clock.step(world.wait([0, 1, 3], at=NOW - 1).set([0, 1, 3], still_seconds=0))
    clock.step(world.set([0, 1, 3], status="ended", exit=Exit(NOW - 5, signal=signal.SIGABRT)))
    (finding,) = clock.tracker.findings
    assert (finding.kind, finding.culprit_ranks, finding.resolved_at) == ("missing_rank", [2], None)


def test_an_open_warning_is_announced_once_however_many_findings_came_before():
    clock = Clock()
    for _ in range(105):
        clock.step(hang()), clock.step(going(), 30)
    slow = hang().set([2], working="it works")
    assert [clock.step(slow) for _ in range(3)] == [["opened"], [], []]
    assert clock.tracker.report().notes == ["6 earlier findings left out."]


def test_waiters_may_drop_out_of_view():
    clock, killed = Clock(), {"status": "ended", "exit": Exit(NOW - 5, signal=signal.SIGKILL)}
    world = hang().set([2], **killed)
    assert clock.step(world) == ["opened"]
    world.ranks = {2: world.set([2], exit=Exit(NOW - 5, signal=signal.SIGSEGV)).ranks[2]}
    assert clock.step(world) == []
    assert clock.tracker.findings[0].waiting_ranks == [0, 1, 3]


def test_every_opened_finding_is_closed_once():
    fault = Gpu("GPU-1", events=(GpuEvent("hardware", "Xid 48", NOW - 50, 48),))
    worlds = [
        going(),
        hang(),
        hang(1),
        hang().set([2], working="it works"),
        hang().set([2], errors=(error("no shard", source="thread"),), working="it works"),
        hang().set([2], errors=(error("bad row"),)),
        hang().set([2], gpu=fault),
        hang().wait([2]),
    ]
    for seed in range(30):
        clock, rng, open_keys = Clock(), random.Random(seed), Counter()
        for _ in range(25):
            clock.step(rng.choice(worlds), rng.choice([0.25, 3, 20]))
        for event in clock.events + clock.tracker.close_all(None):
            open_keys[event.finding.key] += {"opened": 1, "closed": -1}.get(event.type, 0)
            assert open_keys[event.finding.key] == (event.type != "closed"), seed
        assert clock.events and not +open_keys

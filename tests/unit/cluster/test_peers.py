"""A reader that follows many daemons, some of which misbehave; and the job's secret."""

import threading
import time
from contextlib import ExitStack, closing

import grpc
import pytest
from msgspec.structs import replace

from fr_agent.cluster.answer import TOO_OLD, Clock
from fr_agent.cluster.client import Client
from fr_agent.cluster.factored import factor
from fr_agent.cluster.local_jobs import LocalJob
from fr_agent.cluster.member import JobMember, parse_member
from fr_agent.cluster.peer_set import Blocks
from fr_agent.cluster.placement import placement_of
from fr_agent.cluster.summaries import Summarizer
from fr_agent.cluster.trends import Trends
from fr_agent.config import Settings
from fr_agent.daemon.watch import Watch
from fr_agent.errors import ProtocolError
from fr_agent.model import History, JobState, Progress, Snapshot
from fr_agent.wire.packing import pack, unpack
from fr_agent.wire.v1 import query_pb2 as pb
from fr_agent.wire.v1.query_pb2_grpc import QueryServiceStub
from tests.builders import World, stack
from tests.fake_node import FakeNode
from tests.support import wait_for


def part(world, ranks, size=None):
    whole = world.snapshot()
    here = {n: whole.ranks[n] for n in ranks}
    return replace(whole, ranks=here, world_size=size or whole.world_size, started_at=1.0)


def hang():
    return World(4).issue(range(4)).wait([0, 2, 3]).set([1], at=stack("load"))


def healthy():
    return World(4).issue(range(4)).set(range(4), still_seconds=0.1)


@pytest.fixture
def watch(tmp_path):
    def start(*nodes):
        agents = ",".join(stack.enter_context(node).address for node in nodes)
        quiet = {"metrics_address": "", "page_address": "", "state_dir": str(tmp_path)}
        return stack.enter_context(Watch(Settings(agents=agents, agent_deadline=3, **quiet)))

    with ExitStack() as stack:
        yield start


def blamed(watching):
    return [f.culprit_ranks for state in watching.states for f in state.report.findings]


def test_a_large_healthy_job_is_not_fetched_until_a_fault(watch):
    nodes = [FakeNode(part(healthy(), ranks, 4096)) for ranks in ([0, 1], [2, 3])]
    watching = watch(*nodes)
    wait_for(lambda: [state.report.coverage.reporting for state in watching.states] == [4])
    assert [node.asked for node in nodes] == [0, 0]
    nodes[0].show(part(hang(), [0, 1], 4096))
    nodes[1].show(part(hang(), [2, 3], 4096))
    wait_for(lambda: blamed(watching) == [[1]])


class Garbles(FakeNode):
    def GetJobs(self, request, call):
        return pb.GetJobsResponse(factored=b"nonsense", unix_ns=time.time_ns())


class Contradicts(FakeNode):
    def GetJobs(self, request, call):
        snapshot = part(hang(), [3])
        snapshot.ranks[3].progress["x"] = Progress(history=History([1, 2], ["a"]))
        return pb.GetJobsResponse(factored=pack([factor(snapshot, timed=True)]), reports=pack([]))


class Dawdles(FakeNode):
    def GetJobs(self, request, call):
        ended = threading.Event()
        if request.history and call.add_callback(ended.set):
            ended.wait()
        return super().GetJobs(request, call)


@pytest.mark.parametrize("kind", [Garbles, Contradicts, Dawdles])
def test_a_node_that_answers_nonsense_or_not_at_all_harms_no_other(watch, kind):
    watching = watch(FakeNode(part(hang(), [0, 1, 2])), bad := kind(part(hang(), [3])))

    def unreachable():
        return [n.address for s in watching.states for n in s.report.coverage.unreachable]

    wait_for(lambda: blamed(watching) == [[1]] and unreachable() == [bad.address])
    assert watching.health.counts()["internal_errors"] == 0


class TooOld(FakeNode):
    """It sends no summaries, and no factored snapshots."""

    def Follow(self, request, call):
        call.abort(grpc.StatusCode.UNIMPLEMENTED, "")

    def GetJobs(self, request, call):
        return super().GetJobs(pb.GetJobsRequest(), call)


def test_watch_names_a_daemon_that_is_too_old_and_diagnoses_the_others(watch):
    watching = watch(FakeNode(part(hang(), [0, 1, 2])), old := TooOld(part(hang(), [3])))
    wait_for(lambda: blamed(watching) == [[1]] and watching.states[0].report.coverage.unreachable)
    (node,) = watching.states[0].report.coverage.unreachable
    assert (node.address, "too old" in node.reason) == (old.address, True)


def test_a_command_names_a_daemon_that_is_too_old():
    with FakeNode() as idle, TooOld() as old:
        settings = Settings(agents=f"{idle.address},{old.address}", agent_deadline=30)
        with closing(Client(settings)) as client:
            answers, silent = client.jobs()
    assert [answer.address for answer in answers] == [idle.address]
    assert [(node.address, node.reason) for node in silent] == [(old.address, TOO_OLD)]


def test_a_program_that_asks_for_plain_snapshots_gets_what_the_commands_do():
    with FakeNode(hang().snapshot()) as node:
        with closing(Client(Settings(agents=node.address, agent_deadline=30))) as client:
            (answer,), _ = client.jobs(own_view=True)
        with grpc.insecure_channel(node.address, [("grpc.enable_http_proxy", 0)]) as channel:
            request = pb.GetJobsRequest(all_stacks=True, history=128)
            plain = QueryServiceStub(channel).GetJobs(request).snapshots
    assert unpack(plain, list[Snapshot]) == answer.snapshots != []


def test_a_clock_is_bounded_by_its_best_messages_and_follows_a_step():
    clock = Clock()
    clock.note(5_000_010, received_ns=20, asked_ns=0)
    clock.note(5_001_000, received_ns=9_000)
    assert (clock.offset_ns, clock.error_ns) == (5_000_000, 10)
    clock.note(10_010, received_ns=10_020, asked_ns=10_000)
    assert (clock.offset_ns, clock.error_ns) == (0, 10)


def trends_of(late_seconds=lambda rank, step: 0.0, size=lambda rank, step: 8):
    world, trends = World(3), Trends()
    for step in range(64):
        for rank in range(3):
            world.issue(
                [rank], at=100 + step / 10 + late_seconds(rank, step), size=size(rank, step)
            )
    for rank in range(3):
        own = LocalJob(JobState(part(world, [rank]), None), 0, False)
        message = Summarizer(8).next({0: own}, 200 * 10**9)
        assert message.ByteSize() < 300
        placement = placement_of(own.state.snapshot)
        trends.add(Blocks(str(rank), placement, message.jobs[0].groups, message.unix_ns, 0), 0.0)
    return trends.hinted, trends.differs


def test_summaries_hint_at_a_straggler_or_a_mismatch_and_at_nothing_else():
    assert trends_of() == (False, False)
    assert trends_of(lambda rank, step: 0.03 * (rank == step % 3)) == (False, False)
    assert trends_of(lambda rank, step: 0.03 * (rank == 1)) == (True, False)
    assert trends_of(size=lambda rank, step: 8 + ((rank, step) == (2, 40))) == (True, True)


def test_few_nodes_are_candidates_however_ranks_are_laid_out():
    in_blocks = [JobMember(8 * n, "", f"{8 * n}-{8 * n + 7}") for n in range(2048)]
    in_turns = [JobMember(n, "", f"{n}-{n + 7 * 2048}:2048") for n in range(2048)]
    for members in (in_blocks, in_turns):
        chosen = [index for index, member in enumerate(members) if member.is_candidate]
        assert chosen == [*range(8), *(2**power for power in range(3, 11))]


@pytest.mark.parametrize(
    "fields", ['"address":"name:1"', '"address":"0.0.0.0:1"', '"address":"10.0.0.1:1","ranks":"x"']
)
def test_a_member_needs_an_ip_address_and_sound_ranks(fields):
    assert parse_member(b'{"number":0,"host":"a","address":"10.0.0.1:1"}').host == "a"
    with pytest.raises(ProtocolError):
        parse_member(b'{"number":0,"host":"a",%s}' % fields.encode())

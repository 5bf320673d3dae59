"""One node's place among the nodes of one attempt of a job.

Each candidate follows the candidates below it, and leads while none of them answers.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple

import grpc
import msgspec

from fr_agent.cluster import background
from fr_agent.cluster.addresses import Name
from fr_agent.cluster.answer import Clock, read
from fr_agent.cluster.fleet import MAX_BLOCKS, Fleet
from fr_agent.cluster.leader import Leader, Look
from fr_agent.cluster.link import Summary
from fr_agent.cluster.query_client import QueryClient
from fr_agent.cluster.roster import Enrolment, Member, parse_member
from fr_agent.cluster.target import Target, room_for
from fr_agent.config import split_address
from fr_agent.context import Context
from fr_agent.diagnose import Thresholds
from fr_agent.errors import ProtocolError
from fr_agent.host_lists import MAX_HOSTS
from fr_agent.model import Node, Report
from fr_agent.store.board import Board
from fr_agent.text import unpack_ranks
from fr_agent.wire.factored import Expander
from fr_agent.wire.reports import unpack_report
from fr_agent.wire.security import JOB_SECRET
from fr_agent.wire.v1 import query_pb2 as pb

_STEP_SECONDS = 0.05
_IDLE_SECONDS = 0.25
_FIRST_NODE_SECONDS = 1.0  # for which the others wait for it before one of them leads
_LOWER_LEADER_SECONDS = 3.0  # after its last verdict, for which a higher one's are refused
_INTRODUCTIONS = 4  # tries
_LEAVING_SECONDS = 2.0


@dataclass(frozen=True)
class Host:
    """What a daemon lends to each of its meetings."""

    context: Context
    board: Board
    credentials: grpc.ChannelCredentials | None
    wake: Callable[[], None]  # has it take the meeting's news at once


class Told(NamedTuple):
    report: Report
    alarm: int
    leader: int
    at: float


class _Left(NamedTuple):
    answer: pb.GetJobsResponse
    summary: Summary
    heard_ns: int


async def _introduce(
    target: Target, request: pb.IntroduceRequest, timeout: float, tries: int
) -> None:
    for attempt in range(tries):
        await asyncio.sleep(attempt)
        async with aclosing(QueryClient(target)) as client:
            with suppress(ProtocolError):
                await client.introduce(request, timeout)
                return


class Meeting:
    def __init__(
        self,
        key: Hashable,
        host: Host,
        store: str,
        prefix: str,
        me: Member,
        listen: Callable[[str], str],
    ) -> None:
        self.key, self.me, self._host = key, me, host
        self._settings = host.context.settings
        self._changed, self._lock = threading.Event(), threading.Lock()
        self._fleet = Fleet(self._settings.agent_deadline, self._changed)
        self._secret, self._uses_loopback, self._closed = "", False, False
        self._members: dict[int, Member] = {}  # the others, by number
        self._numbers: dict[str, int] = {}  # by address
        self._left: dict[int, _Left] = {}
        self._roster_version = 0
        self._linked: object = None
        self._enrolled_at: float | None = None
        self._leader: Leader | None = None
        self._look: Look | None = None
        self._calls: list[Future[None]] = []
        self.told: Told | None = None
        self.enrolment = Enrolment(store, prefix, me, listen, self)
        self._thread = threading.Thread(target=self._run, name="meeting", daemon=True)
        self._thread.start()

    @property
    def is_alone(self) -> bool:
        return not self._members

    @property
    def leads(self) -> bool:
        return self._leader is not None

    @property
    def others_have_left(self) -> bool:
        links = self._fleet.links
        return all(link.last_answer or link.silence for k, link in links.items() if k != self._own)

    @property
    def _own(self) -> str:
        return f"unix:{self._settings.socket}"

    # From the store and the other nodes

    def take_secret(self, secret: str, on_the_stores_host: bool) -> None:
        with self._lock:
            self._host.board.dismiss(self._secret, self)
            self._secret, self._uses_loopback = secret, on_the_stores_host
            if not self._closed:
                self._host.board.admit(secret, self)

    def take_roster(self, me: Member, others: list[Member]) -> None:
        self.me, self._enrolled_at = me, self._enrolled_at or time.monotonic()
        self._add(others)
        self._introduce(pb.IntroduceRequest(), _INTRODUCTIONS)

    def _add(self, members: list[Member]) -> None:
        with self._lock:
            for member in members:
                # The address of another host's loopback would lead to our own.
                usable = self._uses_loopback or not member.is_on_loopback
                is_me = self.me.number == member.number or self.me.address == member.address
                fits = len(self._members) < MAX_HOSTS
                if usable and fits and not is_me and member != self._members.get(member.number):
                    # A node enrols again if it gains ranks, and its number may then be lower.
                    earlier = self._members.get(self._numbers.get(member.address, -1))
                    if earlier and earlier.address == member.address:
                        del self._members[earlier.number]
                    self._members[member.number] = member
                    self._numbers[member.address] = member.number
                    self._roster_version += 1
        self._changed.set()

    def take_introduction(self, request: pb.IntroduceRequest) -> None:
        member = parse_member(request.member)
        if request.HasField("last_answer"):
            last = request.last_answer
            for snapshot in read("", last, Clock(), Expander()).snapshots[-1:]:
                lost = sum(rank.records_lost for rank in snapshot.ranks.values())
                summary = Summary(snapshot.outline, last.alarm, records_lost=lost)
                with self._lock:
                    self._left[member.number] = _Left(last, summary, time.time_ns())
                    self._roster_version += 1
        self._add([member])

    def take_verdict(self, request: pb.TellRequest) -> None:
        leader, now, before = parse_member(request.leader), time.monotonic(), self.told
        report = unpack_report(request.report)
        if leader.number >= self.me.number:
            raise ProtocolError("a node is led only by a lower one")
        self._add([leader])
        outranked = before and before.leader < leader.number and before.leader not in self._left
        if before and outranked and now - before.at < _LOWER_LEADER_SECONDS:
            raise ProtocolError("a lower node has just led")  # so that it is told again
        self.told = Told(report, request.alarm, leader.number, now)
        self._host.wake()

    # To the other nodes

    def _target(self, member: Member) -> Target:
        return Target(
            Name(*split_address(member.address)),
            ((JOB_SECRET, self._secret),),
            self._host.credentials if member.tls else None,
            self._settings.tls_name or member.host,
        )

    def _introduce(self, request: pb.IntroduceRequest, tries: int) -> None:
        request.member = msgspec.json.encode(self.me)
        with self._lock:
            members = [m for m in self._members.values() if m.number not in self._left]
        timeout = self._settings.agent_deadline + _LEAVING_SECONDS
        self._calls += [
            background.start(_introduce(self._target(member), request, timeout, tries))
            for member in members
            if member.is_candidate
        ]

    def _link(self, leading: bool) -> None:
        """To every node while it leads, and else to the candidates below it."""
        if self._linked == (self._roster_version, leading):
            return
        with self._lock:
            self._linked, left = (self._roster_version, leading), dict(self._left)
            members = [self._members[number] for number in sorted(self._members)]
        members = [m for m in members if leading or (m.is_candidate and m.number < self.me.number)]
        fitting, fleet = room_for(len(members)), self._fleet
        nodes = [Node(m.address, "", m.host, tuple(unpack_ranks(m.ranks))) for m in members]
        targets = {member.address: self._target(member) for member in members[:fitting]}
        if leading:
            targets[self._own] = Target(Name(self._own, 0), ((JOB_SECRET, self._secret),))
        reason = "not asked: `ulimit -Hn` is too low here"
        fleet.unasked = [msgspec.structs.replace(node, reason=reason) for node in nodes[fitting:]]
        fleet.expected = {node.address: node for node in nodes}
        fleet.max_blocks = MAX_BLOCKS * leading
        fleet.follow(targets)

        def stand_in() -> None:
            for member in members[:fitting]:
                link = fleet.links[member.address]
                if member.number in left and not link.last_answer:
                    link.stand_in(*left[member.number])

        fleet.on_loop(stand_in)

    def _should_lead(self) -> bool:
        with self._lock:
            lower = [m for m in self._members.values() if m.number < self.me.number]
        links = [self._fleet.links.get(m.address) for m in lower if m.is_candidate]
        waited = time.monotonic() - (self._enrolled_at or 0.0) >= _FIRST_NODE_SECONDS
        gone = all(link and (link.silence or link.last_answer) for link in links)
        return gone and (waited or not self.me.number)

    def _step(self) -> None:
        if self.is_alone or self._enrolled_at is None or not self.me.is_candidate:
            return
        self._link(self.leads)
        if self._should_lead() != self.leads:
            if self._leader:
                self._leader.resign()
            thresholds = Thresholds(self._settings.stall_after)
            self._leader = None if self.leads else Leader(self._fleet, self._own, thresholds)
            self._look = None
            self._link(self.leads)
        if self._leader and (look := self._leader.step()):
            self._look = look
            self._host.wake()

    def _run(self) -> None:
        while not self._closed:
            self._changed.wait(_IDLE_SECONDS)
            self._changed.clear()
            with self._host.context.health.contain("meeting", "leading a job's nodes"):
                self._step()
            time.sleep(_STEP_SECONDS)
        self._fleet.close()

    # For the daemon's loop

    def take_look(self) -> Look | None:
        """The latest diagnosis of the whole job, once."""
        look, self._look = self._look, None
        return look

    def tell(self, report: Report, covered: dict[str, int]) -> None:
        if leader := self._leader:
            leader.tell(self.me, report, covered)

    def covered_here(self, look: Look) -> int:
        return look.covered.get(self._own, 0)

    def leave(self, last_answer: pb.GetJobsResponse | None) -> None:
        """Deliver the last verdict, and leave an answer that stands for this node from now on."""
        self.enrolment.close()
        deadline = time.monotonic() + _LEAVING_SECONDS
        while self._leader and self._leader.is_telling and time.monotonic() < deadline:
            time.sleep(0.01)
        if last_answer and self._enrolled_at is not None:
            silent = {label for label, link in self._fleet.links.items() if link.silence}
            with self._lock:
                self._members = {n: m for n, m in self._members.items() if m.address not in silent}
            self._calls = []
            self._introduce(pb.IntroduceRequest(last_answer=last_answer), 1)
            wait(self._calls, _LEAVING_SECONDS)
        with self._lock:
            self._closed = True
            self._host.board.dismiss(self._secret, self)
        self._changed.set()
        self._thread.join(_LEAVING_SECONDS)

"""Plays a plan, and works out when each operation is issued, starts and ends.

An event depends only on earlier ones, so one pass suffices. What never happens has the time NEVER,
which then spreads to everything that waits for it. Times are seconds since the job began.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

from simulator.layout import Group, Layout, random_layout
from simulator.plan import (
    ACTIVATIONS,
    Collective,
    Compute,
    Event,
    Exchange,
    Join,
    PostReceive,
    Shape,
    Style,
    Sync,
    random_style,
    training_step,
)

NEVER = math.inf
DEFAULT_RING = 2000
LAUNCH_QUEUE = 1024
LAUNCH_SECONDS = 60e-6

Dialect = Literal["legacy", "nccl2", "gloo"]
# What a main thread does. It spins in the first three, which wait for the GPU. Gloo sleeps in a
# collective's `call`, or in the `wait` for one that it has posted.
Doing = Literal[
    "item", "synchronize", "launch", "call", "wait", "compute", "save", "sleep", "loader", "exit"
]


@dataclass(frozen=True)
class Setup:
    layout: Layout
    style: Style
    dialect: Dialect = "legacy"
    timing: bool = False
    ring: int = DEFAULT_RING
    run_ahead: int = 32  # entries that the CPU may issue beyond the last one started
    unit: float = 0.02  # seconds of compute in one pass of one microbatch
    ranks_per_host: int = 8
    skew: float = 0.0  # the most that a host's clock is off, in seconds
    one_stream: bool = False  # a group's transfers share its stream, as when a device is bound
    syncs_with: Doing = "item"


class Span(NamedTuple):
    start: float
    end: float
    doing: Doing


class Queued(NamedTuple):
    """Work on the compute stream."""

    at: float
    done: float


@dataclass(slots=True, eq=False)
class Op:
    """One entry of a Flight Recorder."""

    group: Group
    name: str  # without the dialect's prefix
    inputs: Shape | None
    outputs: Shape | None
    dtype: str
    issued: float
    started: float
    ended: float = NEVER
    reached: float = NEVER  # when the compute stream gets to the place where it was issued
    call: int = 0  # the same for the entries of one batch
    seq: int = 0
    p2p_seq: int = 0
    op_id: int = 0
    role: Literal["collective", "p2p", "member", "closer"] = "collective"
    # The same operation on each rank that should take part. It is shared between them.
    meeting: dict[int, "Op"] = field(default_factory=dict)


@dataclass(slots=True)
class Counters:
    pg_id: int
    seq: int = 0
    p2p_seq: int = 0
    op_id: int = 0


@dataclass(slots=True)
class Rank:
    blocking: bool = False  # it has no GPU, so its CPU does all the work and all the waiting
    counters: dict[Group, Counters] = field(default_factory=dict)
    ops: list[Op] = field(default_factory=list)  # those issued, in order
    next_call: list[Op] = field(default_factory=list)  # the first that it never gets to issue
    calls: int = 0
    forgotten: int = 0  # entries from before the simulation
    cpu: float = 0.0  # when each is next free
    compute: float = 0.0
    streams: dict[Hashable, float] = field(default_factory=dict)
    # After a GPU error no event query succeeds, though the GPU may run a few more kernels.
    error_at: float = NEVER
    kernels_left: float = NEVER
    spans: list[Span] = field(default_factory=list)  # between them, its main thread issues work
    queue: list[Queued] = field(default_factory=list)

    def pending(self) -> list[Op]:
        """What is never seen to end."""
        return [op for op in self.ops if op.ended == NEVER or op.ended > self.error_at]

    def spend(self, doing: Doing, until: float) -> None:
        if until > self.cpu:
            self.spans.append(Span(self.cpu, until, doing))
            self.cpu = until

    def enqueue(self, doing: Doing, until: float) -> None:
        """Keep the compute stream busy until then."""
        if self.blocking:
            self.spend(doing, until)
        elif self.cpu < NEVER and (until > self.compute or until == NEVER):
            self.queue.append(Queued(self.cpu, until))
        self.compute = max(self.compute, until)

    def work(self, seconds: float) -> None:
        self.enqueue("compute", max(self.compute, self.cpu) + seconds)

    def sync(self, doing: Doing) -> None:
        self.spend(doing, self.compute if self.error_at == NEVER else NEVER)

    def pause(self, doing: Doing, seconds: float) -> None:
        self.spend(doing, self.cpu + seconds)


class Job:
    def __init__(self, setup: Setup, rng: Random) -> None:
        self.setup = setup
        self.rng = rng
        self.plan = training_step(setup.layout, setup.style)
        self.ranks = [Rank(setup.dialect == "gloo") for _ in range(setup.layout.world_size)]
        self._posted: dict[tuple[Group, int, int], Op] = {}
        for group in setup.layout.groups:
            for rank in group.ranks:
                counters = self.ranks[rank].counters
                counters[group] = Counters(pg_id=len(counters))

    def now(self) -> float:
        """When the last CPU gets to the current place in the plan."""
        return max(rank.cpu for rank in self.ranks)

    def warm_up(self) -> None:
        """Play one step. With a short ring, fill it, as in a job that has run for hours."""
        self.play(self.plan)
        if self.setup.ring < DEFAULT_RING:
            self._pretend_earlier_steps(self.rng.randint(0, 3000))
            while any(len(rank.ops) < self.setup.ring for rank in self.ranks):
                self.play(self.plan)

    def play_until_stalled(self, rest_of_step: Sequence[Event]) -> None:
        self.play(rest_of_step)
        for _ in range(2):  # each step ends in a collective of all ranks and a sync
            if any(rank.cpu < NEVER for rank in self.ranks):
                self.play(self.plan)
        assert all(rank.cpu == NEVER for rank in self.ranks), "the fault did not stop the job"
        self.play(self.plan[:1])  # so that every rank has a next call

    def play(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Collective():
                    self.collective(event)
                case Compute(stage, units):
                    for number in self.setup.layout.ranks_of(stage):
                        jitter = 0.98 + 0.04 * self.rng.random()
                        self.ranks[number].work(units * self.setup.unit * jitter)
                case Exchange():
                    for group in event.groups:
                        self._exchange(event, group)
                case PostReceive(groups, source, stage):
                    for group in groups:
                        [receive] = self._transfers(group, stage, [(source, stage)], False)
                        self._posted[group, source, stage] = receive
                case Sync(stage):
                    for number in self.setup.layout.ranks_of(stage):
                        self.ranks[number].sync(self.setup.syncs_with)
                case Join():
                    for rank in self.ranks:
                        rank.enqueue("wait", max(rank.streams.values(), default=0.0))

    def collective(self, event: Collective, broken: dict[int, Op] | None = None) -> None:
        """`broken` holds calls that ranks issued in place of this one: their groups hang."""
        for group in event.groups:
            meeting = {number: op for number, op in (broken or {}).items() if number in group.ranks}
            hangs = bool(meeting)
            for number, rows in zip(group.ranks, self._rows(event, group), strict=True):
                if number not in meeting:
                    meeting[number] = self.issue(number, event, group, rows)
            ended = NEVER if hangs else max(op.started for op in meeting.values()) + self._wire()
            for number, op in meeting.items():
                op.ended, op.meeting = ended, meeting
                if event.background:
                    self.ranks[number].streams[group] = ended
                else:
                    self.ranks[number].enqueue("call", ended)

    def issue(self, number: int, event: Collective, group: Group, rows: int = 0) -> Op:
        """One rank's side of a collective."""
        rank, shape = self.ranks[number], event.shape
        inputs = outputs = shape
        if event.op == "_all_gather_base":
            outputs = (shape[0] * len(group.ranks), *shape[1:])
        elif event.op == "_reduce_scatter_base":
            inputs = (shape[0] * len(group.ranks), *shape[1:])
        elif rows:
            outputs = (rows, *shape[1:])
        started = self._launch(rank, group if event.background else None)
        op = Op(group, event.op, inputs, outputs, event.dtype, rank.cpu, started)
        counters = rank.counters[group]
        counters.seq += 1
        counters.op_id += 1
        return self._record(rank, op)

    def _rows(self, event: Collective, group: Group) -> list[int]:
        """How many tokens each rank receives: uneven, but none is lost."""
        if event.op != "all_to_all":
            return [0] * len(group.ranks)
        moved = [self.rng.randrange(200) for _ in group.ranks]
        return [event.shape[0] + moved[i] - moved[i - 1] for i in range(len(moved))]

    def _wire(self) -> float:
        return 0.001 + 0.0002 * self.rng.random()

    def _launch(self, rank: Rank, stream: Hashable) -> float:
        """Move the CPU on by one launch, and return when the kernel starts."""
        rank.cpu += LAUNCH_SECONDS
        if len(rank.ops) >= self.setup.run_ahead:
            rank.spend("launch", rank.ops[-self.setup.run_ahead].started)
        rank.calls += 1
        rank.kernels_left -= 1
        if rank.kernels_left < 0:
            rank.enqueue("compute", NEVER)
        return max(rank.cpu, rank.compute, rank.streams.get(stream, 0.0))

    def _record(self, rank: Rank, op: Op) -> Op:
        counters = rank.counters[op.group]
        op.seq, op.p2p_seq, op.op_id = counters.seq, counters.p2p_seq, counters.op_id
        op.reached, op.call = max(rank.cpu, rank.compute), rank.calls
        if op.issued < NEVER:
            rank.ops.append(op)
        elif not rank.next_call or rank.next_call[0].call == op.call:
            rank.next_call.append(op)
        return op

    def _transfers(
        self, group: Group, own: int, routes: list[tuple[int, int]], batched: bool
    ) -> list[Op]:
        """Issue one kernel: a send, a receive, or a batch with the entry that closes it."""
        rank = self.ranks[group.ranks[own]]
        counters = rank.counters[group]
        coalesced = batched and self.setup.dialect == "legacy"
        started = self._launch(rank, self._stream(group, routes[0], batched))
        ops: list[Op] = []
        for source, target in routes:
            name = f"send {own}->{target}" if own == source else f"recv {own}<-{source}"
            op = Op(group, name, ACTIVATIONS, ACTIVATIONS, "BFloat16", rank.cpu, started)
            op.role = "member" if coalesced else "p2p"
            counters.p2p_seq += not (coalesced and ops)
            counters.op_id += 1
            ops.append(self._record(rank, op))
        if coalesced:
            closer = Op(group, "coalesced", None, None, "", rank.cpu, started, role="closer")
            ops.append(self._record(rank, closer))
        return ops

    def _exchange(self, event: Exchange, group: Group) -> None:
        if event.batched:
            self._run_kernels(event, group, event.routes)
        else:
            for route in event.routes:
                self._run_kernels(event, group, [route])
        # A rank waits only after it has issued all its sends and receives.
        for route in event.routes:
            for own in route if event.wait_for_sends else route[1:]:
                rank = self.ranks[group.ranks[own]]
                rank.enqueue("wait", rank.streams[self._stream(group, route, event.batched)])

    def _run_kernels(
        self, event: Exchange, group: Group, routes: Sequence[tuple[int, int]]
    ) -> None:
        """One kernel on each rank of these routes. It ends once all its peers have turned up."""
        meetings: dict[tuple[int, int], dict[int, Op]] = {route: {} for route in routes}
        kernels = {}
        for own in sorted({own for route in routes for own in route}):
            mine = [route for route in routes if own in route]
            posted = self._posted.pop((group, mine[0][0], own), None)
            kernels[own] = [posted] if posted else self._transfers(group, own, mine, event.batched)
            for route, op in zip(mine, kernels[own], strict=False):
                op.meeting = meetings[route]
                op.meeting[group.ranks[own]] = op
        wire = self._wire()
        for own, ops in kernels.items():
            ended = max(peer.started for op in ops for peer in op.meeting.values()) + wire
            for op in ops:
                op.ended = ended
            stream = self._stream(group, routes[0], event.batched)
            self.ranks[group.ranks[own]].streams[stream] = ended

    def _stream(self, group: Group, route: tuple[int, int], batched: bool) -> Hashable:
        """A batch runs on the group's stream. For the rest, each pair may have its own."""
        return group if batched or self.setup.one_stream else (group, min(route), max(route))

    def _pretend_earlier_steps(self, steps: int) -> None:
        """Move every number on. Exactly one step must have been played."""
        for rank in self.ranks:
            rank.forgotten = steps * len(rank.ops)
            for op in rank.ops:
                per_step = rank.counters[op.group]
                op.seq += steps * per_step.seq
                op.p2p_seq += steps * per_step.p2p_seq
                op.op_id += steps * per_step.op_id
            for counters in rank.counters.values():
                counters.seq *= steps + 1
                counters.p2p_seq *= steps + 1
                counters.op_id *= steps + 1


def random_setup(rng: Random, min_stages: int = 1, needs_gpu: bool = False) -> Setup:
    """Gloo's sends and receives are not simulated, so its jobs have no pipeline."""
    dialects: list[Dialect] = ["legacy", "nccl2", "gloo"]
    [dialect] = rng.choices(dialects, [2, 2, 0 if needs_gpu or min_stages > 1 else 1])
    gloo = dialect == "gloo"
    ring = rng.choice([DEFAULT_RING, rng.randint(40, 64)])
    # Compute kernels fill the launch queue too, so a large model's CPU is only a few entries ahead.
    queue_fills = not gloo and (ring < DEFAULT_RING or rng.random() < 0.3)
    return Setup(
        layout=random_layout(rng, min_stages, pipelined=not gloo),
        style=random_style(rng),
        dialect=dialect,
        timing=not gloo and rng.random() < 0.5,
        ring=ring,
        run_ahead=rng.randint(1, min(48, ring // 3)) if queue_fills else LAUNCH_QUEUE,
        unit=rng.uniform(0.01, 0.05),
        ranks_per_host=rng.choice([2, 4, 8]),
        skew=rng.choice([0.0, 0.005, 0.5, 30.0]),
        one_stream=dialect == "nccl2" or rng.random() < 0.5,
        syncs_with="item" if rng.random() < 0.7 else "synchronize",
    )

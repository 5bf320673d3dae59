"""One training step as a list of events.

Every rank issues its operations in the list's order, so a healthy step cannot deadlock.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from simulator.layout import Axis, Group, Layout

Shape = tuple[int, ...]

TOKENS = 4096
HIDDEN = 5120
ACTIVATIONS = (TOKENS, 1, HIDDEN)


@dataclass(frozen=True)
class Compute:
    """Kernels on the compute stream of a stage's GPUs."""

    stage: int | None
    units: float


@dataclass(frozen=True)
class Sync:
    """The CPU waits for the compute stream, as `tensor.item()` does."""

    stage: int | None


@dataclass(frozen=True)
class Join:
    """The compute stream waits for every other stream."""


@dataclass(frozen=True)
class Collective:
    """The same call in each of some groups. `shape` is one rank's share."""

    groups: tuple[Group, ...]
    op: str
    shape: Shape
    dtype: str = "BFloat16"
    background: bool = False  # async_op=True: on the group's own stream

    def group_of(self, rank: int) -> Group | None:
        return next((group for group in self.groups if rank in group.ranks), None)


@dataclass(frozen=True)
class PostReceive:
    """A stage posts the receive of the coming exchange before its own work."""

    groups: tuple[Group, ...]
    source: int
    stage: int


@dataclass(frozen=True)
class Exchange:
    """Sends and their receives, as (from, to) in group-local ranks."""

    groups: tuple[Group, ...]
    routes: tuple[tuple[int, int], ...]
    batched: bool  # batch_isend_irecv
    wait_for_sends: bool


Event = Compute | Sync | Join | Collective | PostReceive | Exchange


@dataclass(frozen=True)
class Style:
    """How the training code is written."""

    microbatches: int = 2
    sequence_parallel: bool = True
    sharded_optimizer: bool = False
    buckets: int = 2
    batched_p2p: bool = False
    early_receives: bool = False
    wait_for_sends: bool = False
    sync_for_splits: bool = False  # the CPU reads the token counts before an all_to_all


def random_style(rng: Random) -> Style:
    batched = rng.random() < 0.5
    return Style(
        microbatches=rng.randint(1, 3),
        sequence_parallel=rng.random() < 0.5,
        sharded_optimizer=rng.random() < 0.5,
        buckets=rng.randint(1, 3),
        batched_p2p=batched,
        early_receives=not batched and rng.random() < 0.5,
        wait_for_sends=rng.random() < 0.5,
        sync_for_splits=rng.random() < 0.3,
    )


def training_step(layout: Layout, style: Style) -> list[Event]:
    def everywhere(axis: Axis, op: str, shape: Shape, dtype: str) -> Collective:
        return Collective(layout.along(axis), op, shape, dtype)

    events: list[Event] = [
        everywhere("world", "broadcast", (1,), "Long"),
        *_pipeline(layout, style),
        Join(),
        everywhere("embedding", "all_reduce", (32000, HIDDEN), "BFloat16"),
        everywhere("model", "all_reduce", (1,), "Float"),
        everywhere("world", "all_reduce", (3,), "Float"),
        everywhere("data", "all_reduce", (2,), "Float"),
        Compute(None, 1),
    ]
    if style.sharded_optimizer:
        events.append(everywhere("data", "_all_gather_base", (1 << 20,), "BFloat16"))
    events.append(Sync(None))
    return [event for event in events if not isinstance(event, Collective) or event.groups]


def _pipeline(layout: Layout, style: Style) -> Iterator[Event]:
    """One forward, one backward: in each tick a stage does one of them, or sits in a bubble."""
    stages, groups = layout.pipeline, layout.along("pipeline")
    passes = [list(_one_pass(layout, style, stage)) for stage in range(stages)]
    starts = range(0, 2 * style.microbatches, 2)
    for tick in range(2 * stages + starts[-1]):
        forward = [s for s in range(stages) if tick - s in starts]
        backward = [s for s in range(stages) if tick - (2 * stages - 1 - s) in starts]
        routes = [(s, s + 1) for s in forward if s + 1 < stages]
        if style.early_receives:
            yield from (PostReceive(groups, *route) for route in routes)
        routes += [(s, s - 1) for s in backward if s > 0]
        for stage in sorted(forward + backward):
            yield from passes[stage]
            if tick == 2 * stages - 1 - stage + starts[-1]:
                yield from _gradients(layout, style, stage)
        if routes:
            yield Exchange(groups, tuple(routes), style.batched_p2p, style.wait_for_sends)


def _one_pass(layout: Layout, style: Style, stage: int) -> Iterator[Event]:
    tensor = Collective(layout.along("tensor", stage), "all_reduce", ACTIVATIONS)
    experts = layout.along("expert", stage)
    if style.sequence_parallel:
        yield replace(tensor, op="_all_gather_base")
    yield Compute(stage, 1)
    if experts:
        yield Collective(experts, "_all_gather_base", (16,), "Long")
        if style.sync_for_splits:
            yield Sync(stage)
        yield Collective(experts, "all_to_all", (TOKENS, HIDDEN))
    yield replace(tensor, op="_reduce_scatter_base") if style.sequence_parallel else tensor


def _gradients(layout: Layout, style: Style, stage: int) -> Iterator[Event]:
    op = "_reduce_scatter_base" if style.sharded_optimizer else "all_reduce"
    for bucket in range(style.buckets):
        yield Compute(stage, 0.2)
        shape = ((bucket + 1) << 18,)
        yield Collective(layout.along("data", stage), op, shape, "Float", background=True)

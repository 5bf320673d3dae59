"""Healthy jobs, read while they run. Most of them look ill in some way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from simulator.engine import DEFAULT_RING, Job, random_setup
from simulator.plan import Collective, Exchange, PostReceive
from simulator.recorder import Dump, Mode, recorders

LOOKALIKES = ("plain", "checkpoint", "idle", "bubbles", "early_receive", "rotating_pauses")

MAX_READ_LAG = 0.25  # seconds by which a reading may be older than its moment
_WORKING_WINDOW = 1.0
# These compute slowly. A pipeline's transfers keep something completing every few seconds.
_SLOW_STAGES = {"bubbles": 4, "early_receive": 2}
_STEPS = {"rotating_pauses": 6, "early_receive": 3}


@dataclass(frozen=True)
class Reading:
    """One rank at one moment. Times are true seconds since the job began."""

    dump: Dump
    read_at: float
    host: str
    clock_offset_ns: int  # the dump's times are START_NS + true time + this
    working: bool  # its CPU visibly did something in the last second
    changed_at: float  # when its counters last changed


@dataclass(frozen=True)
class Straggler:
    rank: int
    seconds: float  # in each step
    on: Literal["cpu", "gpu"]  # a slow GPU is drawn only where timing can show it
    group: str  # the name of the group, and the operation, that it is late for
    op: str


class LiveRun:
    """Iterating gives `(time, readings by rank)` at each of `times`."""

    def __init__(
        self, seed: int, job: Job, lookalike: str, times: list[float], straggler: Straggler | None
    ) -> None:
        self.seed = seed
        self.setup = job.setup
        self.dialect = job.setup.dialect
        self.world_size = len(job.ranks)
        self.lookalike = lookalike
        self.straggler = straggler
        self.times = times
        self.duration = job.now()
        self._ranks = job.ranks
        self._recorders = recorders(job)

    def __iter__(self) -> Iterator[tuple[float, dict[int, Reading]]]:
        return ((time, self.read(time)) for time in self.times)

    def __repr__(self) -> str:
        return f"LiveRun({self.seed}, {self.lookalike}, {self.straggler}, {self.setup})"

    def read(self, time: float, mode: Mode = "full") -> dict[int, Reading]:
        """Every rank, each read a little before `time`."""
        rng = Random(f"{self.seed} {time}")
        readings = {}
        for number, (rank, recorder) in enumerate(zip(self._ranks, self._recorders, strict=True)):
            at = max(0.0, time - rng.random() * MAX_READ_LAG)
            since = at - _WORKING_WINDOW
            readings[number] = Reading(
                dump=recorder.dump(at, mode),
                read_at=at,
                host=recorder.host,
                clock_offset_ns=recorder.clock_offset_ns,
                working=any(start <= at and since < end for start, end in rank.busy)
                or any(since < op.issued <= at for op in rank.ops),
                changed_at=recorder.changed_at(at),
            )
        return readings


def healthy(
    seed: int, lookalike: str | None = None, straggler: bool = False, steps: int | None = None
) -> LiveRun:
    """A job that finishes. Its waits can last two minutes, far less than its timeout."""
    rng = Random(f"healthy {seed}")
    lookalike = lookalike or ("plain" if straggler else rng.choice(LOOKALIKES))
    if lookalike not in LOOKALIKES:
        raise ValueError(f"{lookalike!r} is not one of {LOOKALIKES}")
    setup = random_setup(rng, _SLOW_STAGES.get(lookalike, 1))
    if lookalike in _SLOW_STAGES:
        setup = replace(setup, unit=rng.uniform(3.0, 3.5))
    if straggler or lookalike == "early_receive":
        setup = replace(setup, ring=DEFAULT_RING)
    job = Job(setup, rng)
    job.warm_up()
    began = job.now()
    late = _Late(job, step_seconds=began) if straggler else None
    steps = steps or (40 if straggler else _STEPS.get(lookalike, 2))

    waits = []
    control = setup.layout.along("control")
    source, target = rng.sample(range(len(job.ranks)), 2)
    if lookalike == "early_receive":
        # No step waits for it, because it is matched only after the last one.
        job.play([PostReceive(control, source, target)])
    for step in range(steps):
        if lookalike in ("checkpoint", "idle") and step == steps // 2:
            seconds = rng.uniform(30, 120)
            waits = [job.now() + share * seconds for share in (0.05, 0.5, 0.95)]
            saver = job.ranks[rng.choice([0, target])]
            for rank in job.ranks if lookalike == "idle" else [saver]:
                rank.pause(seconds, working=lookalike == "checkpoint")
        elif lookalike == "rotating_pauses":
            job.ranks[(target + step) % len(job.ranks)].pause(rng.uniform(0.2, 0.6), working=True)
        if late:
            late.play_step()
        else:
            job.play(job.plan)
    if lookalike == "early_receive":
        job.play([Exchange(control, ((source, target),), batched=False, wait_for_sends=True)])

    count = 6 - len(waits)
    times = [began + (job.now() - began) * (n + rng.random()) / count for n in range(count)]
    return LiveRun(seed, job, lookalike, sorted(times + waits), late.truth if late else None)


class _Late:
    """Plays steps in which one rank is late for one collective."""

    def __init__(self, job: Job, step_seconds: float) -> None:
        rng, self._job = job.rng, job
        self._place, event = rng.choice(
            [(n, e) for n, e in enumerate(job.plan) if isinstance(e, Collective)]
        )
        group = rng.choice(event.groups)
        self.truth = Straggler(
            rank=rng.choice(group.ranks),
            seconds=step_seconds * rng.uniform(0.5, 1.5),
            on="gpu" if job.setup.timing and rng.random() < 0.5 else "cpu",
            group=group.name,
            op=event.op,
        )

    def play_step(self) -> None:
        job = self._job
        job.play(job.plan[: self._place])
        rank, seconds = job.ranks[self.truth.rank], self.truth.seconds * job.rng.uniform(0.9, 1.1)
        if self.truth.on == "gpu":
            rank.compute = max(rank.compute, rank.cpu) + seconds
        else:
            rank.sync()  # or the GPU's backlog would hide the delay
            rank.pause(seconds, working=True)
        job.play(job.plan[self._place :])

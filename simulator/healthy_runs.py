"""Jobs that finish. Most of them look ill in some way, and some have a straggler."""

from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from simulator.engine import DEFAULT_RING, Job, random_setup
from simulator.plan import Collective, Exchange, PostReceive
from simulator.run import Run

LOOKALIKES = ("plain", "checkpoint", "idle", "bubbles", "early_receive", "rotating_pauses")

# These compute slowly. A pipeline's transfers keep something completing every few seconds.
_SLOW_STAGES = {"bubbles": 4, "early_receive": 2}
_STEPS = {"rotating_pauses": 6, "early_receive": 3}
_LOOKS = 6


@dataclass(frozen=True)
class Straggler:
    rank: int
    seconds: float  # in each step
    on: Literal["cpu", "gpu"]
    group: str  # the name of the group, and the operation, that it is late for
    op: str


@dataclass(repr=False, eq=False)
class HealthyRun(Run):
    straggler: Straggler | None = None
    paused: frozenset[int] = frozenset()  # ranks that truly keep the others waiting, for a while

    @property
    def duration(self) -> float:
        return self.job.now()


def healthy(
    seed: int, lookalike: str | None = None, straggler: bool = False, steps: int | None = None
) -> HealthyRun:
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

    waits: list[float] = []
    paused: list[int] = []
    control = setup.layout.along("control")
    source, target = rng.sample(range(len(job.ranks)), 2)
    if lookalike == "early_receive":
        # No step waits for it, because it is matched only after the last one.
        job.play([PostReceive(control, source, target)])
    for step in range(steps):
        if lookalike in ("checkpoint", "idle") and step == steps // 2:
            seconds = rng.uniform(30, 120)
            waits = [job.now() + share * seconds for share in (0.05, 0.5, 0.95)]
            if lookalike == "checkpoint":
                paused = [rng.choice([0, target])]
                job.ranks[paused[0]].pause("save", seconds)
            else:
                for rank in job.ranks:
                    rank.pause("sleep", seconds)
        elif lookalike == "rotating_pauses":
            job.ranks[(target + step) % len(job.ranks)].pause("compute", rng.uniform(0.2, 0.6))
        if late:
            late.play_step()
        else:
            job.play(job.plan)
    if lookalike == "early_receive":
        job.play([Exchange(control, ((source, target),), batched=False, wait_for_sends=True)])

    seconds = job.now() - began
    times = sorted([began + seconds * (n + rng.random()) / _LOOKS for n in range(_LOOKS)] + waits)
    if late is None:
        return HealthyRun(seed, lookalike, job, times, paused=frozenset(paused))
    name, culprits = f"slow_{late.truth.on}", frozenset({late.truth.rank})
    return HealthyRun(seed, name, job, times, culprits, straggler=late.truth)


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
            on="gpu" if job.setup.dialect != "gloo" and rng.random() < 0.5 else "cpu",
            group=group.name,
            op=event.op,
        )

    def play_step(self) -> None:
        job = self._job
        job.play(job.plan[: self._place])
        rank, seconds = job.ranks[self.truth.rank], self.truth.seconds * job.rng.uniform(0.9, 1.1)
        if self.truth.on == "gpu":
            rank.work(seconds)
        else:
            rank.sync(job.setup.syncs_with)  # or the GPU's backlog would hide the delay
            rank.pause("compute", seconds)
        job.play(job.plan[self._place :])

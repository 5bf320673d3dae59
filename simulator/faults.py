"""Jobs that stall, with the ranks that are truly to blame.

A fault is injected at a random place of a random job, and the case is kept however hard it turns
out. A job is passed over only before it is played, if its plan has no place for the fault.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from random import Random
from typing import NamedTuple

from simulator import aftermath
from simulator.engine import NEVER, Job, Rank, random_setup
from simulator.plan import Collective, PostReceive
from simulator.recorder import TIMEOUT_SECONDS, Dump, Mode
from simulator.run import Run

VERDICT_DUE_SECONDS = 30.0
_INTO_THE_STALL = (1.0, 6.0, 10.5, 13.0, VERDICT_DUE_SECONDS, 0.9 * TIMEOUT_SECONDS)
_AROUND_A_TURN = (-0.3, 0.3, 1.2, 3.0, 5.5)


@dataclass(repr=False, eq=False)
class Case(Run):
    stalled_at: float = 0.0
    mode: Mode = "full"

    @cached_property
    def dumps(self) -> dict[int, Dump]:
        """Every rank's, taken once the job stands still."""
        return self.dumps_at(self.stalled_at + 0.9, self.mode)

    def damaged_dumps(self) -> dict[int, Dump]:
        """Only counters, or up to a third are lost: in half of those cases, a culprit's."""
        rng = Random(f"damage {self.seed}")
        if rng.random() < 0.5:
            return self.dumps_at(self.stalled_at + 0.9, "counters")
        lost = rng.sample(range(self.world_size), rng.randint(1, self.world_size // 3))
        if rng.random() < 0.5:
            lost[0] = min(self.culprits)
        return {number: dump for number, dump in self.dumps.items() if number not in lost}


def _strike(job: Job, count: int, inject: Callable[[int], bool]) -> list[int]:
    """At nearby places. A rank that another's fault stops short of its own is no culprit."""
    chosen = job.rng.sample(range(len(job.ranks)), min(count, len(job.ranks) - 1))
    job.warm_up()
    job.collective(Collective(job.setup.layout.along("control"), "all_reduce", (1,)))
    played, place, struck = 0, job.rng.randrange(len(job.plan)), []
    for number in chosen:
        job.play(job.plan[played:place])
        if job.ranks[number].cpu < NEVER and inject(number):
            struck.append(number)
        played, place = place, min(place + job.rng.choice([0, 0, 1, 3]), len(job.plan))
    job.play_until_stalled(job.plan[played:])
    return struck


def _stall(job: Job, rank: Rank) -> bool:
    rank.spend("loader" if job.rng.random() < 0.5 else "sleep", NEVER)
    return True


def _cpu_stall(job: Job, several: bool = False) -> list[int]:
    count = job.rng.randint(2, 4) if several else 1
    return _strike(job, count, lambda number: _stall(job, job.ranks[number]))


def _stall_after_posting(job: Job, receive: bool) -> list[int]:
    """The culprit has posted its part of something that its peers would get to after this step."""
    control = job.setup.layout.along("control")

    def post(number: int) -> bool:
        if receive:
            source = job.rng.choice([n for n in range(len(job.ranks)) if n != number])
            job.play([PostReceive(control, source, number)])
        else:
            job.issue(number, Collective(control, "all_reduce", (1,), background=True), control[0])
        return _stall(job, job.ranks[number])

    return _strike(job, 1, post)


def _exception(job: Job) -> list[int]:
    def stop(number: int) -> bool:
        job.ranks[number].spend("compute", NEVER)
        return True

    return _strike(job, 1, stop)


def _gpu_error(job: Job) -> list[int]:
    def fail(number: int) -> bool:
        rank = job.ranks[number]
        if rank.compute == NEVER:
            return False
        rank.error_at, rank.kernels_left = max(rank.cpu, rank.compute), job.rng.randint(1, 30)
        return True

    return _strike(job, job.rng.choice([1, 1, 2]), fail)


def _frozen_gpu(job: Job) -> list[int]:
    def freeze(number: int) -> bool:
        job.ranks[number].work(NEVER)
        return True

    return _strike(job, 1, freeze)


def _mismatch(job: Job, what: str) -> list[int]:
    places = [
        (place, event)
        for place, event in enumerate(job.plan)
        if isinstance(event, Collective) and event.op != "all_to_all"
    ]
    place, event = job.rng.choice(places)
    group = job.rng.choice(event.groups)
    culprit = job.rng.choice(group.ranks)
    wrong = {
        "size": replace(event, shape=(event.shape[0] + 8, *event.shape[1:])),
        "dtype": replace(event, dtype="Half"),
        "op": replace(event, op="broadcast" if event.op == "all_reduce" else "all_reduce"),
    }[what]
    job.warm_up()
    job.play(job.plan[:place])
    job.collective(event, {culprit: job.issue(culprit, wrong, group)})
    job.play_until_stalled(job.plan[place + 1 :])
    return [culprit]


def _swapped_order(job: Job) -> list[int]:
    """One rank swaps two blocking collectives. That deadlocks if another is in both groups."""
    culprit = job.rng.randrange(len(job.ranks))
    places = []
    for place, (first, second) in enumerate(pairwise(job.plan)):
        if not isinstance(first, Collective) or not isinstance(second, Collective):
            continue
        one, other = first.group_of(culprit), second.group_of(culprit)
        blocking = not first.background and not second.background
        if (
            blocking
            and one
            and other
            and one is not other
            and len({*one.ranks} & {*other.ranks}) > 1
        ):
            places.append((place, first, second, other))
    if not places:
        return []
    place, first, second, other = job.rng.choice(places)
    job.warm_up()
    job.play(job.plan[:place])
    early = job.issue(culprit, second, other)
    job.ranks[culprit].enqueue("call", NEVER)
    job.collective(first)
    job.collective(second, {culprit: early})
    job.play_until_stalled(job.plan[place + 2 :])
    return [culprit]


class _Fault(NamedTuple):
    play: Callable[[Job], list[int]]  # a fresh job to its stall. Gives the culprits
    weight: int
    needs_gpu: bool = False


_FAULTS = {
    "cpu_stall": _Fault(_cpu_stall, 3),
    "several_stalls": _Fault(partial(_cpu_stall, several=True), 2),
    "stall_after_receive": _Fault(partial(_stall_after_posting, receive=True), 1, True),
    "stall_after_collective": _Fault(partial(_stall_after_posting, receive=False), 1),
    "exception": _Fault(_exception, 1),
    "gpu_error": _Fault(_gpu_error, 2, True),
    "frozen_gpu": _Fault(_frozen_gpu, 2, True),
    "size_mismatch": _Fault(partial(_mismatch, what="size"), 1),
    "dtype_mismatch": _Fault(partial(_mismatch, what="dtype"), 1),
    "op_mismatch": _Fault(partial(_mismatch, what="op"), 1),
    "swapped_order": _Fault(_swapped_order, 2),
}
FAULTS = tuple(_FAULTS)


def faulty(seed: int, fault: str | None = None) -> Case:
    """A job that stalls, runs into its timeout and ends."""
    rng = Random(f"faulty {seed}")
    fault = fault or rng.choices(FAULTS, [each.weight for each in _FAULTS.values()])[0]
    culprits: list[int] = []
    while not culprits:
        job = Job(random_setup(rng, needs_gpu=_FAULTS[fault].needs_gpu), rng)
        culprits = _FAULTS[fault].play(job)
    began = min(rank.spans[-1].start for rank in job.ranks)
    stalled_at = aftermath.stalled_at(job)
    fates = aftermath.end(
        job,
        raising=culprits if fault == "exception" else (),
        frozen=culprits if fault == "frozen_gpu" else (),
    )
    times = [began, *_looks(job, stalled_at, fates)]
    mode: Mode = "full" if rng.random() < 0.5 else "active"
    return Case(seed, fault, job, times, frozenset(culprits), fates, stalled_at, mode)


def _looks(job: Job, stalled_at: float, fates: list[aftermath.Fate]) -> list[float]:
    """A few moments of the stall, and more around each turn that the job then takes."""
    turns: list[float] = []
    for at in sorted([*(rank.spans[-1].start for rank in job.ranks), *(f.at for f in fates)]):
        if at > stalled_at and (not turns or at > turns[-1] + 2):
            turns.append(at)
    times = [stalled_at + seconds for seconds in _INTO_THE_STALL]
    times += [turn + seconds for turn in turns for seconds in _AROUND_A_TURN]
    last = turns[-1] + _AROUND_A_TURN[-1]
    return sorted(time for time in times if time <= last)

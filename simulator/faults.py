"""Jobs that stall, with the ranks that are truly to blame.

A fault is injected at a random place of a random job. If the outcome is not of the kind that was
asked for, say because a second culprit never got to its own fault, another job is drawn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from simulator.engine import NEVER, Job, Setup, random_setup
from simulator.plan import Collective
from simulator.recorder import Dump, Mode, dumps_at_stall

_MAX_DRAWS = 2000


@dataclass(frozen=True)
class Case:
    seed: int
    fault: str
    culprits: frozenset[int]
    mode: Mode
    setup: Setup
    dumps: dict[int, Dump]  # by rank, at the stall

    @property
    def dialect(self) -> str:
        return self.setup.dialect

    @property
    def world_size(self) -> int:
        return self.setup.layout.world_size

    def __repr__(self) -> str:
        culprits = sorted(self.culprits)
        return f"Case({self.seed}, {self.fault} of {culprits}, {self.mode} dumps, {self.setup})"


# Plays a fresh job to its stall. Gives the culprits, or nothing if the job does not suit the fault.
_Injection = Callable[[Job, Mode], Sequence[int]]


def _at_nearby_places(job: Job, count: int, inject: Callable[[int], None]) -> list[int]:
    culprits = job.rng.sample(range(len(job.ranks)), min(count, len(job.ranks) - 1))
    job.warm_up()
    played, place = 0, job.rng.randrange(len(job.plan))
    for culprit in culprits:
        job.play(job.plan[played:place])
        inject(culprit)
        played, place = place, min(place + job.rng.choice([0, 0, 1, 3]), len(job.plan))
    job.play_until_stalled(job.plan[played:])
    return culprits


def _cpu_stall(job: Job, mode: Mode, several: bool = False) -> Sequence[int]:
    def stall(culprit: int) -> None:
        job.ranks[culprit].cpu = NEVER

    culprits = _at_nearby_places(job, job.rng.randint(2, 4) if several else 1, stall)
    awaited = {
        number
        for rank in job.ranks
        for op in rank.pending()
        for number, theirs in op.meeting.items()
        if theirs.issued == NEVER
    }
    # A stalled rank that also waits for another looks exactly like an innocent one.
    shows = all(number in awaited and not job.ranks[number].pending() for number in culprits)
    return culprits if shows else ()


def _gpu_error(job: Job, mode: Mode, decidable: bool = True) -> Sequence[int]:
    def fail(culprit: int) -> None:
        rank = job.ranks[culprit]
        rank.error_at = max(rank.cpu, rank.compute)
        rank.kernels_left = job.rng.randint(2, 30) if decidable else job.rng.randint(1, 3)

    def shows(culprit: int) -> bool:
        witnessed = [
            (op, number)
            for op in job.ranks[culprit].pending()
            for number, theirs in op.meeting.items()
            if number not in culprits and theirs.ended < NEVER
        ]
        if not decidable:
            return len({op.group for op, _ in witnessed}) == 1
        # Without finished entries, only a later pending one proves that a peer got past it.
        groups = {
            op.group
            for op, number in witnessed
            if op.role == "collective"
            and (mode == "full" or any(o.group is op.group for o in job.ranks[number].pending()))
        }
        return len(groups) >= 2

    culprits = _at_nearby_places(job, job.rng.choice([1, 1, 2]) if decidable else 1, fail)
    return culprits if all(map(shows, culprits)) else ()


def _stuck_kernel(job: Job, mode: Mode) -> Sequence[int]:
    def hang(culprit: int) -> None:
        job.ranks[culprit].compute = NEVER

    if job.setup.timing:
        return ()
    [culprit] = _at_nearby_places(job, 1, hang)
    return [culprit] if job.ranks[culprit].pending() else ()


def _mismatch(job: Job, mode: Mode, what: str = "", decidable: bool = True) -> Sequence[int]:
    places = [
        (place, event)
        for place, event in enumerate(job.plan)
        if isinstance(event, Collective)
        and event.op != "all_to_all"
        and (len(event.groups[0].ranks) > 2) == decidable
    ]
    if not places:
        return ()
    place, event = job.rng.choice(places)
    group = job.rng.choice(event.groups)
    culprit = job.rng.choice(group.ranks)
    wrong = {
        "size": replace(event, shape=(event.shape[0] + 8, *event.shape[1:])),
        "dtype": replace(event, dtype="Half"),
        "op": replace(event, op="broadcast" if event.op == "all_reduce" else "all_reduce"),
    }[what or job.rng.choice(["size", "dtype", "op"])]
    job.warm_up()
    job.play(job.plan[:place])
    job.collective(event, {culprit: job.issue(culprit, wrong, group)})
    job.play_until_stalled(job.plan[place + 1 :])
    return [culprit]


def _swapped_order(job: Job, mode: Mode, decidable: bool = True) -> Sequence[int]:
    """One rank swaps two blocking collectives. That deadlocks if another is in both groups."""
    culprit = job.rng.randrange(len(job.ranks))
    places = []
    for place, (first, second) in enumerate(zip(job.plan, job.plan[1:], strict=False)):
        if not isinstance(first, Collective) or not isinstance(second, Collective):
            continue
        one, other = first.group_of(culprit), second.group_of(culprit)
        if one and other and one is not other and not first.background and not second.background:
            shared = len(set(one.ranks) & set(other.ranks))
            if shared > 2 if decidable else shared == 2:
                places.append((place, first, one, second, other))
    if not places:
        return ()
    place, first, one, second, other = job.rng.choice(places)
    job.warm_up()
    job.play(job.plan[:place])
    early = job.issue(culprit, second, other)
    job.ranks[culprit].compute = NEVER
    job.collective(first)
    job.collective(second, {culprit: early})
    job.play_until_stalled(job.plan[place + 2 :])
    return [culprit]


_FAULTS: dict[str, _Injection] = {
    "cpu_stall": _cpu_stall,
    "several_stalls": partial(_cpu_stall, several=True),
    "gpu_error": _gpu_error,
    "size_mismatch": partial(_mismatch, what="size"),
    "dtype_mismatch": partial(_mismatch, what="dtype"),
    "op_mismatch": partial(_mismatch, what="op"),
    "swapped_order": _swapped_order,
}
_UNDECIDABLE: dict[str, _Injection] = {
    "two_rank_mismatch": partial(_mismatch, decidable=False),
    "two_rank_swap": partial(_swapped_order, decidable=False),
    "stuck_kernel": _stuck_kernel,
    "gpu_error_in_one_group": partial(_gpu_error, decidable=False),
}
FAULTS = tuple(_FAULTS)
AMBIGUITIES = (*_UNDECIDABLE, "counters_only", "dumps_missing")


def faulty(seed: int, fault: str | None = None) -> Case:
    """A stall whose dumps are enough to name exactly its culprits."""
    rng = Random(f"faulty {seed}")
    fault = fault or rng.choices(FAULTS, [3, 2, 3, 1, 1, 1, 2])[0]
    return _draw(seed, rng, fault, _FAULTS[fault], rng.choice(["full", "active"]))


def ambiguous(seed: int, fault: str | None = None) -> Case:
    """A stall whose dumps need not tell its culprits from innocent ranks."""
    rng = Random(f"ambiguous {seed}")
    fault = fault or rng.choice(AMBIGUITIES)
    inject = _UNDECIDABLE.get(fault) or _FAULTS[rng.choice(FAULTS)]
    mode: Mode = "counters" if fault == "counters_only" else rng.choice(["full", "active"])
    case = _draw(seed, rng, fault, inject, mode)
    if fault == "dumps_missing":
        lost = rng.sample(range(case.world_size), rng.randint(1, case.world_size // 3))
        if rng.random() < 0.5:
            lost[0] = min(case.culprits)
        return replace(case, dumps={n: dump for n, dump in case.dumps.items() if n not in lost})
    return case


def _draw(seed: int, rng: Random, fault: str, inject: _Injection, mode: Mode) -> Case:
    for _ in range(_MAX_DRAWS):
        job = Job(random_setup(rng), rng)
        culprits = inject(job, mode)
        if culprits and _rings_hold_all_pending(job):
            return Case(
                seed, fault, frozenset(culprits), mode, job.setup, dumps_at_stall(job, mode)
            )
    raise AssertionError(f"no job of seed {seed} suits {fault}")


def _rings_hold_all_pending(job: Job) -> bool:
    """True of real rings, which are far longer than any CPU runs ahead."""
    return all(set(rank.pending()) <= set(rank.ops[-job.setup.ring :]) for rank in job.ranks)

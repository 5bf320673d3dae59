"""A played job, the truth about it, and the moments at which it is worth a look."""

from dataclasses import dataclass, field
from functools import cached_property

from simulator.aftermath import Fate
from simulator.engine import Job, Setup
from simulator.recorder import Dump, Mode, Recorder, recorders


@dataclass(repr=False, eq=False)
class Run:
    seed: int
    name: str  # of its fault, or of what makes a healthy job look ill
    job: Job
    times: list[float]
    culprits: frozenset[int] = frozenset()
    fates: list[Fate] = field(default_factory=list)  # by rank; empty if no rank ends

    @property
    def setup(self) -> Setup:
        return self.job.setup

    @property
    def world_size(self) -> int:
        return len(self.job.ranks)

    @cached_property
    def recorders(self) -> list[Recorder]:
        return recorders(self.job)

    def dumps_at(self, time: float, mode: Mode = "full") -> dict[int, Dump]:
        return {number: each.dump(time, mode) for number, each in enumerate(self.recorders)}

    def __repr__(self) -> str:
        return f"seed {self.seed}: {self.name}, culprits {sorted(self.culprits)}, {self.setup}"

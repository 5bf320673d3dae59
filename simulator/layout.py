"""Which ranks a job has, and the process groups that they form."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from random import Random
from typing import Literal

Axis = Literal["world", "data", "model", "tensor", "pipeline", "embedding", "expert", "control"]

_DESCRIPTIONS: dict[Axis, str] = {
    "world": "default_pg",
    "data": "DATA_PARALLEL_GROUP",
    "model": "MODEL_PARALLEL_GROUP",
    "tensor": "TENSOR_MODEL_PARALLEL_GROUP",
    "pipeline": "PIPELINE_MODEL_PARALLEL_GROUP",
    "embedding": "EMBEDDING_GROUP",
    "expert": "EXPERT_MODEL_PARALLEL_GROUP",
    "control": "undefined",
}


@dataclass(frozen=True, eq=False)
class Group:
    axis: Axis
    name: str
    ranks: tuple[int, ...]

    @cached_property
    def title(self) -> tuple[str, str]:
        return self.name, _DESCRIPTIONS[self.axis]


@dataclass(frozen=True)
class Layout:
    """Ranks count through tensor, then data, then pipeline parallelism."""

    tensor: int
    data: int
    pipeline: int
    expert: int = 1  # divides `data`

    @property
    def world_size(self) -> int:
        return self.tensor * self.data * self.pipeline

    def stage(self, rank: int) -> int:
        return rank // (self.tensor * self.data)

    def ranks_of(self, stage: int | None) -> range:
        width = self.tensor * self.data
        return (
            range(self.world_size) if stage is None else range(stage * width, (stage + 1) * width)
        )

    @cached_property
    def groups(self) -> list[Group]:
        """Every group in the order of creation, which gives it its name."""
        ends = (0, self.pipeline - 1)
        keys: dict[Axis, Callable[[int, int, int], Hashable]] = {
            "world": lambda s, d, t: (),
            "data": lambda s, d, t: (s, t),
            # Middle stages have none, so their later groups get other process-local ids.
            "embedding": lambda s, d, t: (d, t) if s in ends else None,
            "model": lambda s, d, t: d,
            "tensor": lambda s, d, t: (s, d),
            "pipeline": lambda s, d, t: (d, t),
            "expert": lambda s, d, t: (s, d // self.expert, t),
            "control": lambda s, d, t: (),
        }
        places = list(product(range(self.pipeline), range(self.data), range(self.tensor)))
        groups: list[Group] = []
        for axis, key in keys.items():
            members: dict[Hashable, list[int]] = {}
            for rank, place in enumerate(places):
                members.setdefault(key(*place), []).append(rank)
            members.pop(None, None)
            for ranks in members.values():
                groups.append(Group(axis, str(len(groups)), tuple(ranks)))
        return groups

    def along(self, axis: Axis, stage: int | None = None) -> tuple[Group, ...]:
        """The groups of an axis that communicate, within one stage if given."""
        return tuple(
            group
            for group in self.groups
            if group.axis == axis
            and len(group.ranks) > 1
            and stage in (None, self.stage(group.ranks[0]))
        )


_LAYOUTS = [
    Layout(tensor, data, pipeline, expert)
    for tensor, data, pipeline, expert in product(
        (1, 2, 4, 8), (1, 2, 3, 4, 6, 8), (1, 2, 3, 4), (1, 2, 3, 4)
    )
    if 4 <= tensor * data * pipeline <= 32 and data % expert == 0
]


def random_layout(rng: Random, min_stages: int = 1, pipelined: bool = True) -> Layout:
    """From 4 to 32 ranks. Small jobs are likelier, because they simulate faster."""
    layouts = [layout for layout in _LAYOUTS if layout.pipeline >= min_stages]
    layouts = [layout for layout in layouts if pipelined or layout.pipeline == 1]
    return rng.choices(layouts, [1 / layout.world_size for layout in layouts])[0]

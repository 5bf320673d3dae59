"""Methods that call back when they are looked up, which is just before they are called.

A wrapper around the call would add a frame to the stacks that PyTorch records and prints.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from fr_agent.hook.guard import contained, untraced

T = TypeVar("T")

# Methods of ProcessGroup in any release. torch.distributed's own functions stay as they are,
# because torch.compile knows them by identity.
ROOTED = ("broadcast", "reduce", "gather", "gather_single", "scatter")
ALL_TO_ALL = ("alltoall", "alltoall_base", "all_to_all_single")
COLLECTIVES = (
    *ROOTED,
    *ALL_TO_ALL,
    *("allreduce", "allreduce_coalesced", "barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "all_gather_single_coalesced"),
    *("allgather_into_tensor_coalesced", "reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    "reduce_scatter_tensor_coalesced",
)


class Announced(Generic[T]):
    def __init__(
        self, method: Any, callback: Callable[[T], None], find: Callable[[Any], T | None]
    ) -> None:
        """`callback` gets what `find` gives for the instance, unless that is None."""
        self.method, self._callback, self._find = method, callback, find

    @classmethod
    def install(
        cls, owner: type, name: str, callback: Callable[[T], None], find: Callable[[Any], T | None]
    ) -> None:
        if name in vars(owner):
            untraced(cls.__get__)
            setattr(owner, name, cls(vars(owner)[name], callback, find))

    def bind(self, instance: Any, owner: type | None, known: T | None) -> Any:
        return self.method.__get__(instance, owner)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        known = self._find(instance)
        if known is not None:
            with contained:
                self._callback(known)
        return self.bind(instance, owner, known)

"""What process_groups.py tells the other adapters of PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_agent.hook.core.reporter import Reporter

C10D = "torch.distributed.distributed_c10d"
RAN_ON = "PyTorch 2.9.1, 2.13.0, 2.14.1 and 2.16.0"

# Events, with what their handlers are given.
FIRST_GROUP = "the default group is about to be made"
GROUP = "a process group exists"  # a Group
DESTROYED = "process groups were destroyed"  # the set of their names


class Group(NamedTuple):
    """Keep no reference to `group` or a back end, which would delay their destruction."""

    reporter: Reporter
    group: Any
    name: str
    generation: int
    size: int
    backends: list[Any]

    @property
    def nccl(self) -> Any:
        """Its NCCL back end, or None."""
        return next((each for each in self.backends if "nccl" in each.name().lower()), None)


class Nccl:
    """What other adapters know of NCCL's operations. Each replaces these with its own functions."""

    positions: Callable[[], dict[int, Any]] = dict  # of legacy groups, by local id
    batches: Callable[[], bytes] = bytes  # RawDump.batches
    is_held: Callable[[], bool] = bool  # the GPU is known not to advance


def untraced(function: Any) -> None:
    """Keep torch.compile out of a wrapper, as it is out of the method inside."""
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

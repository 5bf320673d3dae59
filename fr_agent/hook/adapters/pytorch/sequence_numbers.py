"""Reads the number that a process group's next collective will have. store/numbering.py uses it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

_BACKENDS = ("gloo", "nccl")  # others may have no number, or be the job's own Python code


def reader(group: Any) -> Callable[[], int]:
    """It gives 0 if the number is not known, and does not keep the group or its back ends alive."""
    devices = {group._get_backend(device).name().lower(): device for device in group._device_types}
    reference = weakref.ref(group)
    if not devices or not all(name.startswith(_BACKENDS) for name in devices):
        return int
    if len(devices) == 1:
        count = type(group)._get_sequence_number_for_group
        try:
            count(group)
        except RuntimeError:  # the group has no default back end
            return int
        return lambda: count(reference()) + 1
    # From PyTorch 2.15 one count runs through the records of both, unless one is legacy NCCL.
    # Before, each has its own, and which of them a call will use is not known.
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    if "nccl" in devices or not hasattr(world, "pg_flight_recorder_hooks"):
        return int

    def of_both() -> int:
        group: Any = reference()
        number = 1
        for device in devices.values():
            number += group._get_backend(device)._get_sequence_number_for_group()
        return number

    return of_both

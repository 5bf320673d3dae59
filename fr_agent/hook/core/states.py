"""The adapters' states, as the daemon and `doctor` are told them."""

from __future__ import annotations

import os
from typing import NamedTuple

from fr_agent.hook.adapters import KEEP_RECORDS
from fr_agent.hook.core import loader, switches
from fr_agent.hook.core.adapter import ACTIVE, DEGRADED, FAILED, OFF
from fr_agent.hook.core.guard import contained
from fr_agent.hook.core.patches import Patch
from fr_agent.hook.transport import pb

_NUMBERS = {
    ACTIVE: pb.ADAPTER_STATE_ACTIVE,
    OFF: pb.ADAPTER_STATE_OFF,
    DEGRADED: pb.ADAPTER_STATE_DEGRADED,
    FAILED: pb.ADAPTER_STATE_FAILED,
}


class State(NamedTuple):
    name: str
    state: str
    reason: str
    misses: str


# A launcher has no reports of its own, so it leaves a broken adapter's state for its ranks to tell.
LAUNCHER_STATE = "FR_AGENT_LAUNCHER_STATE"
_left = os.environ.get(LAUNCHER_STATE, "").split("\n")
_inherited = [State(*_left)] if len(_left) == 4 and _left[1] in _NUMBERS else []


def current() -> list[State]:
    """The core is listed like an adapter. It also tells of switches that could not be read."""
    found = [State(a.name, *a.state(), a.misses) for a in loader.in_order()]
    told = {state.reason for state in found if state.misses}
    unreadable = [text for text in switches.unreadable.copy().values() if text not in told]
    reason = "; ".join(filter(None, [contained.problem, *unreadable]))
    misses = "some of the rank's reports" if contained.problem else ""
    return [State("core", DEGRADED if reason else ACTIVE, reason, misses), *found, *_inherited]


def signature() -> object:
    """It changes whenever `current` may, and is far cheaper."""
    each = [(a.runs, a.limit, a.problem) for a in loader.loaded.copy().values()]
    return each, contained.problem, len(switches.unreadable), Patch.attempts


def lacks_records() -> bool:
    """Whether an adapter that keeps the records of one of the job's libraries has stopped."""
    return any(a.name in KEEP_RECORDS and a.state()[0] in (OFF, FAILED) for a in loader.in_order())


def request(states: list[State]) -> bytes:
    return pb.ReportRequest.adapters(
        *(
            pb.Adapters.adapters(
                pb.Adapter.name(name),
                pb.Adapter.state(_NUMBERS[state]),
                pb.Adapter.reason(reason),
                pb.Adapter.misses(misses),
            )
            for name, state, reason, misses in states
            if state != ACTIVE
        )
    )

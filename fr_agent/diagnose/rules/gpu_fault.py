"""NVML reports a fault of a rank's GPU."""

from collections.abc import Iterator

from fr_agent.diagnose.cause import Cause, Course, Kind
from fr_agent.diagnose.state.activity import gpu_event
from fr_agent.diagnose.view import View
from fr_agent.model import GpuEvent

KIND = Kind("gpu_fault", Course.EVENT)
Events = dict[int, GpuEvent]  # by rank, the earliest first


def _events(view: View, category: str) -> Events:
    """The earliest leads: a GPU that fails gives its NVLink peers errors of their own."""
    snapshot = view.snapshot
    found = {
        number: event
        for number, rank in snapshot.ranks.items()
        if rank.gpu and (event := gpu_event(rank, category, snapshot.started_at, snapshot.taken_at))
    }
    return dict(sorted(found.items(), key=lambda item: (item[1].at, item[0])))


def find(view: View) -> Iterator[Cause[Events]]:
    if broken := _events(view, "hardware"):
        yield Cause(KIND, "hardware_fault", broken, sorted(broken), blame="machine")
    if misused := {n: e for n, e in _events(view, "application").items() if n not in broken}:
        yield Cause(KIND, "application_xid", misused, sorted(misused), critical=False, blame="code")

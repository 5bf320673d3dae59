"""The Gloo waits that Flight Recorder omits."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from fr_agent.hook.adapters.pytorch.groups import C10D, RAN_ON, untraced
from fr_agent.hook.adapters.pytorch.process_groups import world
from fr_agent.hook.core import events
from fr_agent.hook.core.adapter import Adapter
from fr_agent.hook.core.builtin import thread
from fr_agent.hook.core.reporter import Reporter
from fr_agent.hook.core.wrappers import observing
from fr_agent.hook.operations import Log, Operation, Series, note_failure

adapter = Adapter(
    __name__,
    "Records `monitored_barrier`, and Gloo's sends and receives up to PyTorch 2.14",
    ran_on=RAN_ON,
    misses="waits in monitored_barrier, and in Gloo's send and recv",
    needs=("process_groups",),
)

_log = Log("p2p", blocking=True)
_series: dict[tuple[int, str], Series] = {}
_works: dict[int, tuple[Operation, object]] = {}


@adapter.on(events.RANK)
def _start(_reporter: Reporter) -> None:
    global _log
    _log = Log("p2p", blocking=True)
    _series.clear()


def _timeout_ms(group: Any) -> int:
    devices = (device for device in group._device_types if device.type == "cpu")
    options = getattr(next(map(group._get_backend, devices), None), "options", None)
    timeout = getattr(options, "_timeout", None)
    return int(timeout.total_seconds() * 1000) if timeout else 0


def _begin(group: Any, op: str, tensors: Any, peer: int | None) -> Operation | None:
    known = world()
    if not known or (tensors and not tensors[0].is_cpu):
        return None
    if not _series:
        known.reporter.add_log(_log)
    key = (known.generation, group.group_name)
    if key not in _series:
        _series[key] = Series(_log, key[1], key[0], _timeout_ms(group))
    sizes = [tensor.shape for tensor in tensors]
    operation = _series[key].record(op, sizes, tensors[0].dtype if tensors else "", peer)
    operation.thread = thread.get_ident()
    operation.started()
    return operation


def _completed(operation: Operation | None, _result: object) -> None:
    if operation:
        operation.completed()


def _posted(operation: Operation | None, work: Any) -> None:
    """Gloo shows whether a send or receive has ended only when it is waited for."""
    if not operation or work is None:
        return _completed(operation, None)
    key, works = id(work), _works

    def dropped(_: object) -> None:
        if works.pop(key, None):
            operation.completed()

    works[key] = (operation, weakref.ref(work, dropped))
    _WAIT.apply()


def _await(work: Any, *_: object, **__: object) -> Operation | None:
    operation, _reference = _works.pop(id(work), (None, None))
    if operation:
        operation.started()  # again, so that its time is the wait's and not the overlap's
    return operation


def _wrapper(
    owner: Any, name: str, begin: Callable[..., Any], returned: Callable[[Any, Any], None]
) -> Callable[..., Any]:
    wrapper = observing(getattr(owner, name), name, adapter, begin, returned, note_failure)
    untraced(wrapper)
    return wrapper


def _transfer(owner: Any, name: str) -> Callable[..., Any] | None:
    def begin(group: Any, *args: Any, **_: object) -> Operation | None:
        peer = args[1] if name != "recv_anysource" and len(args) > 1 else None
        return _begin(group, name.removesuffix("_anysource"), args[0], peer) if args else None

    recorded = hasattr(sys.modules[C10D]._world, "pg_flight_recorder_hooks")
    return None if recorded else _wrapper(owner, name, begin, _posted)


def _barrier(group: Any, *_: object, **__: object) -> Operation | None:
    return _begin(group, "monitored_barrier", (), None)


adapter.replace(
    C10D,
    "ProcessGroup.monitored_barrier",
    "Records the wait",
    lambda owner, name: _wrapper(owner, name, _barrier, _completed),
)
adapter.replace(
    C10D,
    "ProcessGroup.send ProcessGroup.recv ProcessGroup.recv_anysource",
    "Record the transfer. The wrapper shows in the stack that PyTorch records for it",
    _transfer,
)
_WAIT = adapter.replace(
    C10D,
    "Work.wait",
    "From the first such transfer on, records its end",
    lambda owner, name: _wrapper(owner, name, _await, _completed),
    on_request=True,
)

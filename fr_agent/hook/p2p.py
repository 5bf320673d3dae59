"""Records the Gloo waits that Flight Recorder omits: monitored_barrier, and send and recv."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from fr_agent.hook.builtin import thread
from fr_agent.hook.guard import untraced, wrap
from fr_agent.hook.operations import Log, Operation, Series, note_failure
from fr_agent.hook.reporter import Reporter

Locate = Callable[[], "tuple[Reporter, int] | None"]


def _timeout_ms(group: Any) -> int:
    devices = (device for device in group._device_types if device.type == "cpu")
    options = getattr(next(map(group._get_backend, devices), None), "options", None)
    timeout = getattr(options, "_timeout", None)
    return int(timeout.total_seconds() * 1000) if timeout else 0


class _Tracker:
    def __init__(self, module: Any, locate: Locate) -> None:
        self._module, self._locate = module, locate
        self._owner: Reporter | None = None
        self._log = Log("p2p", blocking=True)
        self._series: dict[tuple[int, str], Series] = {}
        self._works: dict[int, tuple[Operation, object]] = {}
        self._waits_wrapped = False

    def _begin(self, group: Any, op: str, tensors: Any, peer: int | None) -> Operation | None:
        found = self._locate()
        if not found or (tensors and not tensors[0].is_cpu):
            return None
        reporter, generation = found
        if reporter is not self._owner:
            self._owner, self._log, self._series = reporter, Log("p2p", blocking=True), {}
            reporter.logs.append(self._log)
        key = (generation, group.group_name)
        if key not in self._series:
            self._series[key] = Series(self._log, key[1], generation, _timeout_ms(group))
        sizes = [tuple(tensor.shape) for tensor in tensors]
        operation = self._series[key].record(op, sizes, tensors[0].dtype if tensors else "", peer)
        operation.thread = thread.get_ident()
        operation.started()
        return operation

    def _follow(self, work: Any, operation: Operation) -> None:
        """Gloo shows whether a send or receive has ended only when it is waited for."""
        key, works = id(work), self._works

        def dropped(_: object) -> None:
            if works.pop(key, None):
                operation.completed()

        works[key] = (operation, weakref.ref(work, dropped))
        if not self._waits_wrapped:
            self._waits_wrapped = True
            self._wrap(self._module.Work, "wait", self._await)

    def _await(self, work: Any, *_: object, **__: object) -> Operation | None:
        operation, _reference = self._works.pop(id(work), (None, None))
        if operation:
            operation.started()  # again, so that its time is the wait's and not the overlap's
        return operation

    def _wrap(
        self, owner: Any, name: str, begin: Callable[..., Operation | None], waits: bool = True
    ) -> None:
        def returned(operation: Operation | None, work: Any) -> None:
            if operation and (waits or work is None):
                operation.completed()
            elif operation:
                self._follow(work, operation)

        untraced(wrap(owner, name, begin, returned, note_failure))

    def attach(self) -> None:
        group, begin = self._module.ProcessGroup, self._begin
        self._wrap(
            group, "monitored_barrier", lambda g, *_, **__: begin(g, "monitored_barrier", (), None)
        )
        if hasattr(self._module._world, "pg_flight_recorder_hooks"):
            return
        for name, op in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):

            def start(
                g: Any, *args: Any, name: str = name, op: str = op, **_: object
            ) -> Operation | None:
                known = name == op and len(args) > 1
                return begin(g, op, args[0], args[1] if known else None) if args else None

            self._wrap(group, name, start, waits=False)


def attach(module: Any, locate: Locate) -> None:
    _Tracker(module, locate).attach()

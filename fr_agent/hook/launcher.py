"""The parent's side: notes when it stops a rank and how the rank ended. It changes neither."""

from __future__ import annotations

import os
import time

from fr_agent.hook import identity, proto, spool
from fr_agent.hook.guard import contained, hide_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_STOP_SIGNALS = (1, 2, 3, 9, 15)  # SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM


def observe(
    owner: Any,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[[Any], None] | None = None,
) -> None:
    """Call back around a method, with its `self`, and beforehand its arguments too."""
    original = getattr(owner, name)

    # Popen calls some of these from __del__, when module globals may be gone.
    def method(self: Any, *args: Any, _contained: Any = contained, **kwargs: Any) -> Any:
        if before:
            with _contained:
                before(self, *args, *kwargs.values())
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if after:
            with _contained:
                after(self)
        return result

    method.__name__, method.__wrapped__ = name, original  # type: ignore[attr-defined]
    setattr(owner, name, method)


def _stopping(child: Any, number: object = 15, *_: object) -> None:
    if child.returncode is None and number in _STOP_SIGNALS:
        note = proto.number(1, True) + proto.number(3, time.time_ns())
        spool.append(spool.alias(child.pid), proto.nested(proto.LAUNCHER_NOTE, note))


def _ended(child: Any) -> None:
    if child.returncode is None or getattr(child, "_fr_agent_noted", False):
        return
    child._fr_agent_noted = True
    note = proto.nested(proto.LAUNCHER_NOTE, proto.signed(2, child.returncode))
    spool.append(spool.alias(child.pid), note)
    spool.remove(spool.alias(child.pid))
    if token := identity.parent()[0]:
        spool.remove(spool.path(token, child.pid))


def attach_subprocess(module: ModuleType) -> None:
    observe(module.Popen, "_handle_exitstatus", after=_ended)
    observe(module.Popen, "send_signal", before=_stopping)


def attach_multiprocessing(module: ModuleType) -> None:
    observe(module.Popen, "poll", after=_ended)
    observe(module.Popen, "_send_signal", before=_stopping)


def attach_torchrun(module: ModuleType) -> None:
    observe(module.SubprocessHandler, "close", before=lambda handler, *_: _stopping(handler.proc))


def attach_rendezvous(module: ModuleType) -> None:
    """Name each attempt after its rendezvous round, which unlike the restart count is job-wide."""
    if "FR_AGENT_ATTEMPT" in os.environ:
        return

    def joined(handler: Any) -> None:
        os.environ["FR_AGENT_ATTEMPT"] = str(handler._state_holder.state.round)

    observe(module.DynamicRendezvousHandler, "next_rendezvous", after=joined)

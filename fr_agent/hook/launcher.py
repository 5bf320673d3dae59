"""The parent's side: notes when it stops a rank and how the rank ended. It changes neither."""

from __future__ import annotations

import os
import sys
import time

from fr_agent.hook import identity, pb, spool
from fr_agent.hook.guard import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

    from fr_agent.hook.oom import OomKills

_STOP_SIGNALS = (1, 2, 3, 9, 15)  # SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM
_oom_kills: list[OomKills] = []  # once this process is known to be torchrun


def _when_ended(popen: Any, name: str, callback: Callable[[Any], None]) -> None:
    """Call back with a Popen if this method has just given it a return code."""

    def running(child: Any, *_: object, **__: object) -> Any:
        return child if child.returncode is None else None

    def returned(child: Any, _: object) -> None:
        if child is not None and child.returncode is not None:
            callback(child)

    wrap(popen, name, running, returned)


def _stopping(child: Any, sig: object = 15, *_: object) -> None:
    if child.returncode is None and sig in _STOP_SIGNALS:
        note = pb.LauncherNote.stopping(True) + pb.LauncherNote.unix_ns(time.time_ns())
        spool.append(spool.alias(child.pid), pb.ReportRequest.launcher_note(note))


def _ended(child: Any) -> None:
    note = pb.LauncherNote.return_code(child.returncode)
    if child.returncode == -9 and any(kills.rose() for kills in _oom_kills):
        note += pb.LauncherNote.out_of_memory(True)
    spool.append(spool.alias(child.pid), pb.ReportRequest.launcher_note(note))
    spool.remove(spool.alias(child.pid))
    if token := identity.parent()[0]:
        spool.remove(spool.path(token, child.pid))


def attach_subprocess(module: ModuleType) -> None:
    _when_ended(module.Popen, "_handle_exitstatus", _ended)
    wrap(module.Popen, "send_signal", _stopping)


def _polled(child: Any) -> None:
    if deaths := sys.modules.get("fr_agent.hook.child_deaths"):
        deaths.ended(child.pid, child.returncode)
    _ended(child)


def attach_multiprocessing(module: ModuleType) -> None:
    followed = {module.Popen}

    def starting(child: Any, process_obj: Any) -> Callable[[], None] | None:
        if type(child) not in followed:
            followed.add(type(child))
            if "poll" in vars(type(child)):  # the fork server's
                _when_ended(type(child), "poll", _polled)
        token = identity.parent()[0]
        if not (token and "fr_agent.hook.process" in sys.modules):
            return None  # this is neither a rank nor a rank's worker
        from fr_agent.hook import child_deaths

        child_deaths.prepare()
        return lambda: child_deaths.watch(token, child.pid, process_obj.name)

    wrap(module.Popen, "__init__", starting, lambda watch, _: watch and watch())
    _when_ended(module.Popen, "poll", _polled)
    wrap(module.Popen, "_send_signal", _stopping)


def attach_torchrun(module: ModuleType) -> None:
    wrap(module.SubprocessHandler, "close", lambda handler, *_, **__: _stopping(handler.proc))

    def starting(*_: object, **__: object) -> None:
        if not _oom_kills:
            from fr_agent.hook.oom import OomKills

            _oom_kills.append(OomKills())
            wrap(sys.modules["subprocess"].Popen, "poll", lambda *_: _oom_kills[0].sample())

    wrap(module.SubprocessHandler, "__init__", starting)


def attach_rendezvous(module: ModuleType) -> None:
    """Name each attempt after its rendezvous round, which unlike the restart count is job-wide."""
    if "FR_AGENT_ATTEMPT" in os.environ:
        return

    def joined(handler: Any, _: object) -> None:
        os.environ["FR_AGENT_ATTEMPT"] = str(handler._state_holder.state.round)

    wrap(module.DynamicRendezvousHandler, "next_rendezvous", lambda handler: handler, joined)

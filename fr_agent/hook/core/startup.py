"""What runs in every Python process of a job. The rest loads only where it is needed."""

from __future__ import annotations

import os
import sys

from fr_agent.hook.core import identity, loader
from fr_agent.hook.core.guard import contained
from fr_agent.hook.core.patches import Change, Variable

DEFAULT_SOCKET = "/run/fr-agent/agent.sock"

_SOCKET = Variable("FR_AGENT_SOCKET", "Is made absolute, for the processes that this one starts")
_FINDER = Change("A finder in `sys.meta_path`", "Sees the job import a library that has an adapter")
CHANGES = (_SOCKET, _FINDER)

socket_path = ""  # empty until the hook is installed


def _begin_rank(who: identity.Identity) -> None:
    try:
        from fr_agent.hook.core import process
    except OSError as error:  # nothing can be sent without the native library
        print(f"fr-agent: this rank is not watched: {error}", file=sys.stderr)
    else:
        process.begin(who)


def install(socket: str | None) -> None:
    global socket_path
    if socket_path or sys.platform != "linux":
        return
    with contained:
        chosen = socket or os.environ.get("FR_AGENT_SOCKET") or DEFAULT_SOCKET
        socket_path = os.path.abspath(chosen)
        _SOCKET.set(socket_path)
        if expected := identity.expected():
            _begin_rank(expected)
    with contained:
        sys.meta_path.insert(0, loader.watcher)
        _FINDER.record(lambda: sys.meta_path.remove(loader.watcher))
        loader.watch_imports()


def is_wanted() -> bool:
    return bool(os.environ.get("FR_AGENT_SOCKET"))

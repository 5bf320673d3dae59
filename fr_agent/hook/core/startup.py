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


def _is_subinterpreter() -> bool:
    """Each runs the start-up files again, and aborts the process if it ends with a thread left."""
    if is_main := getattr(sys.modules["_thread"], "_is_main_interpreter", None):  # from 3.12
        return not is_main()
    if not getattr(getattr(sys.modules.get("site"), "__spec__", None), "_initializing", False):
        return False
    try:
        __import__("_signal").signal(2, None)  # which is no handler, so it changes nothing
    except (TypeError, ValueError) as error:
        # The main interpreter starts on the main thread, the only one that gets as far as the type.
        return isinstance(error, ValueError)
    return False


def install(socket: str | None) -> None:
    global socket_path
    if socket_path or sys.platform != "linux" or _is_subinterpreter():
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

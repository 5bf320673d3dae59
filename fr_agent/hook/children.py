"""multiprocessing's children: ranks that torch.multiprocessing starts, and a rank's workers."""

from __future__ import annotations

import os
import sys

from fr_agent.hook import identity
from fr_agent.hook.guard import contained, hide_frame, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def attach(module: ModuleType) -> None:
    wrap(module.BaseProcess, "_bootstrap", _starting, _finished)


def _starting(child: Any, *_: object, **__: object) -> Callable[[], None] | None:
    _observe_run(child)
    return _enter(child)


def _finished(stop: Callable[[], None] | None, exit_code: int) -> None:
    """A forked child leaves through os._exit, so no exit handler will run."""
    if stop:
        stop()
    if process := sys.modules.get("fr_agent.hook.process"):
        process.end(exit_code)


def _enter(child: Any) -> Callable[[], None] | None:
    target = getattr(child, "_target", None)
    if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
        from fr_agent.hook import process

        if not process.current:
            # Its job is not known until it, or a sibling, joins one.
            unplaced = identity.Identity(0, 0, "")
            unplaced.job, unplaced.launch_index = "", child._args[1]
            process.begin(unplaced)
    elif identity.parent()[0] and identity.parent()[1] != os.getpid():
        from fr_agent.hook.worker import Worker

        return Worker(identity.parent()[0], child.name).stop
    return None


def _observe_run(child: Any) -> None:
    """multiprocessing prints an exception itself, without calling sys.excepthook.

    The stand-in for `run` removes itself before the job's code runs, which may pickle the process.
    """
    attributes, name = vars(child), child.name
    own = {"run": attributes["run"]} if "run" in attributes else {}

    def run() -> None:
        attributes.pop("run", None)
        attributes.update(own)
        try:
            child.run()
        except BaseException as error:
            hide_frame(error)
            with contained:
                # torch.multiprocessing catches the exception, then exits with 1.
                exits = isinstance(error, SystemExit)
                cause = error.__context__ if exits and getattr(error, "code", None) else None
                process = sys.modules.get("fr_agent.hook.process")
                if process and (cause or not exits):
                    process.report_uncaught(cause or error, name)
                del cause
            raise

    attributes["run"] = run

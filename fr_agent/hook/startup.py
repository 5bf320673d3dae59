"""What runs in every Python process of a job. The rest loads only where it is needed."""

from __future__ import annotations

import os
import sys

from fr_agent.hook import identity
from fr_agent.hook.guard import contained
from fr_agent.hook.imports import ImportWatcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DEFAULT_SOCKET = "/run/fr-agent/agent.sock"
_ELASTIC = "torch.distributed.elastic"

socket_path = ""  # empty until the hook is installed


def _later(module: str, function: str) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        getattr(__import__(f"fr_agent.hook.{module}", fromlist=[function]), function)(*arguments)

    return call


def install(socket: str | None) -> None:
    global socket_path
    if socket_path or sys.platform != "linux":
        return
    with contained:
        chosen = socket or os.environ.get("FR_AGENT_SOCKET") or DEFAULT_SOCKET
        socket_path = os.environ["FR_AGENT_SOCKET"] = os.path.abspath(chosen)
        if expected := identity.expected():
            _later("process", "begin")(expected)
        watcher = ImportWatcher()
        sys.meta_path.insert(0, watcher)
        watcher.watch(
            "torch", _later("throws", "catch_terminate"), before=_later("throws", "intercept")
        )
        for name, module, function in (
            ("torch.distributed.distributed_c10d", "c10d", "attach"),
            ("torch.cuda.graphs", "capture", "attach"),
            ("torch.accelerator.graphs", "capture", "attach"),
            ("multiprocessing.process", "children", "attach"),
            ("multiprocessing.popen_fork", "launcher", "attach_multiprocessing"),
            ("subprocess", "launcher", "attach_subprocess"),
            (
                f"{_ELASTIC}.multiprocessing.subprocess_handler.subprocess_handler",
                "launcher",
                "attach_torchrun",
            ),
            (f"{_ELASTIC}.rendezvous.dynamic_rendezvous", "launcher", "attach_rendezvous"),
            ("torch.distributed.launcher.api", "torchrun", "attach"),
        ):
            watcher.watch(name, _later(module, function))

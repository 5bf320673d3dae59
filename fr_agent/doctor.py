"""What this machine can and cannot see."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from fr_agent.cluster.answer import TOO_OLD
from fr_agent.cluster.client import Client
from fr_agent.config import Settings
from fr_agent.gpu.monitor import GpuMonitor
from fr_agent.sources import py_spy

_PROBE = Path(__file__).parent / "hook" / "probe.py"


class Check(NamedTuple):
    state: Literal["ok", "limited", "missing"]
    topic: str
    text: str


def _torch(python: str) -> Iterator[Check]:
    """In a process of its own: the daemon never imports torch."""
    environment = {k: v for k, v in os.environ.items() if k != "FR_AGENT_SOCKET"}
    try:
        command = [
            python,
            "-c",
            f"import runpy; runpy.run_path({str(_PROBE)!r}, run_name='__main__')",
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
        found = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        yield Check(
            "missing",
            "PyTorch",
            f"{python} cannot import torch. Name the job's Python with --python.",
        )
        return
    yield Check("ok", "PyTorch", f"{found['version']}, in {python}")
    if not found["buffer_size"]:
        yield Check("missing", "Flight Recorder", "it is switched off. Unset TORCH_FR_BUFFER_SIZE.")
    elif not found["recorders"]:
        yield Check("missing", "Flight Recorder", "this PyTorch has none. Upgrade it.")
    for name, recorder in found["recorders"].items():
        topic = "legacy NCCL" if name == "nccl" else name
        if recorder["mode"] != "streamed":
            dumps = "no dump" if recorder["mode"] == "counted" else "a dump at a stall or failure"
            text = (
                f"counters and {dumps}, by this PyTorch's version and TORCH_NCCL_CUDA_EVENT_CACHE."
            )
            yield Check("limited", topic, f"{text} FR_AGENT_STREAM_LEGACY_NCCL=1 dumps more.")
        elif not recorder["releases_gil"]:
            yield Check("limited", topic, "read through the Python binding, which holds the GIL.")
        else:
            yield Check(
                "ok", topic, f"streamed without the GIL, from a ring of {found['buffer_size']}"
            )


def _native() -> Check:
    try:
        import fr_agent.hook.native  # noqa: F401
    except OSError as error:
        return Check("missing", "native library", f"{error}. Reinstall fr-agent on this platform.")
    return Check("ok", "native library", "it loads")


def _ptrace() -> Check:
    waiter = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(waiter, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.readline()
        allowed = bool(py_spy.read_stacks(child.pid))
        child.kill()
    if allowed:
        return Check("ok", "py-spy", "can read a stopped rank's stack, if it is this user's")
    return Check("limited", "py-spy", "cannot trace here. Only a stopped rank's stack needs it.")


def _gpus(settings: Settings) -> Check:
    if not settings.gpu:
        return Check("limited", "GPUs", "sampling is off")
    monitor = GpuMonitor(settings.gpu_interval)
    monitor.start()
    deadline = time.monotonic() + 15
    while monitor.status()[0] == "starting" and time.monotonic() < deadline:
        time.sleep(0.05)
    status, text = monitor.status()
    monitor.stop()
    return Check("ok" if status == "ok" else "missing", "GPUs", text)


def _daemon(settings: Settings) -> Check:
    client = Client(replace(settings, agents=""))
    answers, silent = client.jobs()
    client.close()
    if answers:
        return Check("ok", "daemon", f"answers on {settings.socket}")
    if any(node.reason == TOO_OLD for node in silent):
        return Check("limited", "daemon", f"the one on {settings.socket} is too old. Upgrade it.")
    denied = os.path.exists(settings.socket) and not os.access(settings.socket, os.W_OK)
    step = "Join the socket's group." if denied else "`fr-agent run` brings its own."
    return Check("limited", "daemon", f"none answers on {settings.socket}. {step}")


def _state(settings: Settings) -> Check:
    path = settings.state_path
    try:
        with tempfile.TemporaryFile(
            dir=next(p for p in (path, *path.absolute().parents) if p.exists())
        ):
            return Check("ok", "incidents", f"are saved in {path}")
    except OSError as error:
        return Check("missing", "incidents", f"{path}: {error.strerror}. Choose a --state-dir.")


def examine(settings: Settings, python: str) -> Iterator[Check]:
    yield from _torch(python)
    yield from (_native(), _ptrace(), _gpus(settings), _daemon(settings), _state(settings))

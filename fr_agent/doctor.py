"""What this machine can and cannot see."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from fr_agent.cluster.answer import TOO_OLD
from fr_agent.cluster.client import Client
from fr_agent.config import Settings
from fr_agent.gpu.monitor import GpuMonitor
from fr_agent.launch import hooked_environment
from fr_agent.sources import py_spy


class Check(NamedTuple):
    state: Literal["ok", "limited", "missing"]
    topic: str
    text: str


def _hook(python: str) -> Iterator[Check]:
    """In a process of its own, as a job would run it: the daemon never imports torch."""
    with tempfile.TemporaryDirectory() as folder:
        environment = hooked_environment(f"{folder}/agent.sock") | {"GLOO_SOCKET_IFNAME": "lo"}
        command = [python, "-m", "fr_agent.hook.examine"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=120, env=environment, cwd=folder
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            yield Check("missing", "hook", f"{error}. Name the job's Python with --python.")
            return
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        yield Check("missing", "hook", f"it does not run in {python}: {cause}")
        return
    found = json.loads(done.stdout.splitlines()[-1])
    yield from _torch(python, found["torch"])
    yield Check("ok", "native library", f"loads in {python}")
    yield from (_adapter(*each) for each in found["adapters"])


def _adapter(name: str, state: str, reason: str, misses: str) -> Check:
    if state == "active":
        return Check("ok", name, state)
    text = f"{state}: {reason or f'FR_AGENT_{name.upper()} says so'}."
    unseen = f" Not seen: {misses}." if misses else ""
    return Check("missing" if state == "failed" else "limited", name, text + unseen)


def _torch(python: str, found: dict[str, Any] | None) -> Iterator[Check]:
    if found is None:
        text = f"{python} cannot import torch. Name the job's Python with --python."
        yield Check("missing", "PyTorch", text)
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
    yield from _hook(os.path.abspath(shutil.which(python) or python))
    yield from (_ptrace(), _gpus(settings), _daemon(settings), _state(settings))

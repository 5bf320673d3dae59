"""In a rank: reports a multiprocessing child that a signal killed, with the stack that it left.

No child is reaped here, so the job sees each exit status as it would have.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, SIGTERM

from fr_agent.hook import describe, descriptors, heartbeat, identity, pb, process, spool
from fr_agent.hook.builtin import time
from fr_agent.hook.frames import Place
from fr_agent.hook.guard import contained, hide_frame, wrap
from fr_agent.hook.oom import OomKills

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FATAL = {int(s): s.name for s in (SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGKILL)}
_TREE_KILL_NS = 150_000_000  # whoever kills a whole tree of processes has reached the rank by then
_FORGET_NS = 60_000_000_000


class _Child:
    def __init__(self, name: str) -> None:
        self.name = name
        self.stopped_ns = 0  # when this process told it to end
        self.gone_ns = 0
        self.signal: int | None = None  # 0 if it exited
        self.out_of_memory = False


class _Crash:
    """What native/workers.c wrote in a child, if anything."""

    def __init__(self, pid: int) -> None:
        text = descriptors.read(spool.path(identity.parent()[0], pid)).decode(errors="replace")
        heading = re.match(r"Signal (\d+) at (\d+)\n", text)
        self.signal, self.at_ns = map(int, heading.groups()) if heading else (0, 0)
        # A thread that runs no Python has no stack. It works for the main thread, as a rule.
        thread = re.search(r"(?ms)^Current thread 0x.*?(?=^$|\Z)", text)
        thread = thread or re.search(r"(?ms)\(main thread\):$.*", text)
        self._text = thread[0] if thread else ""

    def stack(self) -> list[Place]:
        escape = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U00(?:0[0-9a-f]|10)[0-9a-f]{4}"
        text = re.sub(escape, lambda found: chr(int(found[0][2:], 16)), self._text)
        frames = re.findall(r'(?m)^  File "(.*)", line (?:(\d{1,9})|\?\?\?) in (.*)$', text)
        return [(function, file, int(line or 0)) for file, line, function in frames]


class _Kill:
    """Stands in for os.kill or os.killpg. As a function, it would become a method in a class."""

    def __init__(self, name: str) -> None:
        self._name, self._original = name, getattr(os, name)
        functools.update_wrapper(self, self._original)
        self.__module__ = "os"
        self._guard, self._note, self._hide = contained, _signalling, hide_frame  # for __del__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard:
            self._note(*args)
        try:
            return self._original(*args, **kwargs)
        except BaseException as error:
            self._hide(error)
            raise

    def __reduce__(self) -> str:
        return self._name


_children: dict[int, _Child] = {}
_oom_kills = OomKills()
_follows_torch = False


def prepare() -> None:
    """Before a child starts."""
    global _follows_torch
    if _beat not in heartbeat.each_beat:
        heartbeat.each_beat.append(_beat)
        os.register_at_fork(after_in_child=_children.clear)
        for name in ("kill", "killpg"):
            setattr(os, name, _Kill(name))
    # PyTorch's SIGCHLD handler raises from here, and the rank may be gone before the next beat.
    torch = sys.modules.get("torch.utils.data._utils.signal_handling")
    if not _follows_torch and hasattr(torch, name := "_error_if_any_worker_fails"):
        _follows_torch = True
        wrap(torch, name, lambda *_: None, raised=lambda *_: _beat(True))
    _oom_kills.sample()


def watch(pid: int, name: str) -> None:
    _children[pid] = _Child(name)


def ended(pid: int, return_code: int) -> None:
    """multiprocessing has learnt how a child ended."""
    if child := _children.get(pid):
        _note_end(pid, child, max(-return_code, 0))
        _settle(pid, child, False)


def _signalling(pid: object = 0, number: object = 0, *_: object) -> None:
    if not isinstance(pid, int) or number not in (SIGTERM, *_FATAL):
        return
    if child := _children.get(abs(pid)):
        _look(abs(pid), child)  # the dead are told to stop too, as a loader shuts down
        if not child.gone_ns and not child.stopped_ns:
            child.stopped_ns = time.time_ns()


def _beat(urgent: bool) -> None:
    for pid, child in _children.copy().items():
        _look(pid, child)
        _settle(pid, child, urgent)
    if _children:
        _oom_kills.sample()


def _look(pid: int, child: _Child) -> None:
    if child.gone_ns:
        return
    try:
        if found := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _note_end(pid, child, 0 if found.si_code == os.CLD_EXITED else found.si_status)
    except ChildProcessError:  # it is the fork server's child, or has just been reaped
        try:
            os.getpgid(pid)
        except ProcessLookupError:
            _note_end(pid, child, _Crash(pid).signal or None)


def _note_end(pid: int, child: _Child, signal: int | None) -> None:
    if signal and os.path.exists(spool.alias(pid)):
        signal = 0  # it became a rank, whose death is its own
    if not child.gone_ns:
        now = time.time_ns()
        child.out_of_memory = signal in (SIGKILL, None) and _oom_kills.rose()
        child.gone_ns = now
    if child.signal is None:
        child.signal = signal


def _settle(pid: int, child: _Child, urgent: bool) -> None:
    waited = time.time_ns() - child.gone_ns
    if not child.gone_ns or (child.signal is None and waited < _FORGET_NS):
        return
    killed = child.signal == SIGKILL
    if killed and not (urgent or child.out_of_memory) and waited < _TREE_KILL_NS:
        return
    # Another thread may be here too, and about to remove the child's file.
    crash = _Crash(pid) if child.signal in _FATAL else None
    if _children.pop(pid, None) is None or not crash or not child.signal:
        return
    caught = crash.signal == child.signal
    at_ns = crash.at_ns if caught else child.gone_ns
    if 0 < child.stopped_ns <= at_ns:
        return
    error = describe.failure(
        _FATAL[child.signal],
        "out of memory" if killed and child.out_of_memory else "",
        pb.ERROR_SOURCE_CHILD,
        f"{child.name[:200]} (pid {pid})",
        crash.stack() if caught else (),
    )
    process.report(error + pb.Error.unix_ns(at_ns))

"""What a rank is doing: its stacks, and whether it and its children use CPU or do I/O."""

from __future__ import annotations

import sys
from collections.abc import Callable
from os import environ
from typing import Any

from fr_agent.hook import (
    connections,
    describe,
    descriptors,
    exits,
    frames,
    identity,
    pb,
    streams,
    threads,
)
from fr_agent.hook.builtin import posix, time
from fr_agent.hook.child_stacks import ChildStacks
from fr_agent.hook.guard import contained
from fr_agent.hook.system_calls import OpenFiles, SystemCalls, polled_lock

MAX_THREADS = 32
MAX_CHILDREN = 128
_MAX_LISTED = 512  # of a child's threads
_IDLE_CPU_SECONDS = 0.002  # between two samples
_BLOCKED_SECONDS = 1.0  # of standing still, from which a rank's system calls are looked at
_LISTS_CHILDREN = posix.access("/proc/thread-self/children", posix.F_OK)
_BRIEF_DEPTH = 24
_CLOCK_TICKS = posix.sysconf("SC_CLK_TCK")


def _io_bytes(directory: str) -> int:
    return sum(map(int, descriptors.read(f"{directory}/io").split()[1:4:2]))  # rchar and wchar


def _stat(directory: str) -> list[bytes]:
    """The fields from the state on."""
    return descriptors.read(f"{directory}/stat").rpartition(b")")[2].split()


def _numbers(directory: str) -> list[int]:
    return descriptors.numbered_entries(directory, _MAX_LISTED)


def _children(pid: int, tasks: list[int]) -> list[int]:
    return [
        int(c)
        for task in tasks
        for c in descriptors.read(f"/proc/{pid}/task/{task}/children").split()
    ]


def _descendants() -> list[int]:
    tasks = [thread.task for thread in frames.job_threads().values() if thread.task]
    if _LISTS_CHILDREN:
        found = _children(posix.getpid(), tasks[:MAX_THREADS])
        for pid in found:
            found += (
                _children(pid, _numbers(f"/proc/{pid}/task")) if len(found) < MAX_CHILDREN else []
            )
        return found[:MAX_CHILDREN]
    return _descendants_by_search()


_parents: dict[int, int] = {}


def _descendants_by_search() -> list[int]:
    """For kernels that do not list children. Each process is read only once."""
    alive = set(descriptors.numbered_entries("/proc"))
    for pid in _parents.keys() - alive:
        del _parents[pid]
    for pid in alive - _parents.keys():
        _parents[pid] = int([*_stat(f"/proc/{pid}"), b"0", b"0"][1])
    found = [posix.getpid()]
    for parent in found:
        if len(found) <= MAX_CHILDREN:
            found += [pid for pid, its in _parents.items() if its == parent and pid not in found]
    return found[1 : MAX_CHILDREN + 1]


def _thread_cpu_seconds(task: int) -> float:
    """By the kernel's name for its clock: pthread_getcpuclockid may crash if it has just ended."""
    try:
        return time.clock_gettime(~task << 3 | 6)
    except OSError:
        return 0.0


def _usage(children: ChildStacks, calls: SystemCalls | None) -> bytes:
    times = posix.times()
    cpu = time.process_time() + times.children_user + times.children_system
    cpu -= sum(map(_thread_cpu_seconds, [*threads.own.values()]))
    tcp_bytes, retransmitting = connections.survey()
    io = _io_bytes("/proc/self") + tcp_bytes
    io -= sum(_io_bytes(f"/proc/self/task/{task}") for task in [*threads.own.values()])
    workers, pids = [], _descendants()
    standing = children.read(pids)
    for pid in pids:
        cpu += sum(map(int, _stat(f"/proc/{pid}")[11:15])) / _CLOCK_TICKS
        io += _io_bytes(f"/proc/{pid}")
        if text := standing.get(pid):
            stacks = pb.Worker.traceback(text)
            call = b""
            with contained:
                call = calls.blocked_in(pid, pid) if calls else b""
            blocked_in = call and pb.Worker.blocked_in(call)
            workers.append(pb.Activity.workers(pb.Worker.pid(pid), stacks, blocked_in))
    totals = pb.Activity.cpu_seconds(cpu) + pb.Activity.io_bytes(max(io, 0))
    return totals + b"".join(workers) + retransmitting


def in_flight() -> list[tuple[describe.Raised, str]]:
    """The exceptions that the job's threads are handling or cleaning up after, and where."""
    listed = frames.job_threads()

    def look(exceptions: dict[int, Any]) -> list[tuple[describe.Raised, str]]:
        found: list[tuple[describe.Raised, str]] = []
        for ident, error in exceptions.items():
            cause = exits.cause_of(error) if issubclass(type(error), SystemExit) else error
            if ident in listed and issubclass(type(cause), Exception) and len(found) < MAX_THREADS:
                found.append((describe.Raised(cause), listed[ident].name))  # type: ignore[arg-type]
        return found

    return frames.with_exceptions(look)


def _in_flight() -> bytes:
    parts = []
    for error, where in in_flight():
        source = pb.ERROR_SOURCE_HANDLED if describe.is_handled(error) else pb.ERROR_SOURCE_TRAPPED
        parts.append(pb.Activity.in_flight(describe.exception(error, source, where)))
    return b"".join(parts)


def _cuda_uuid() -> str:
    index = streams.device()
    return "" if index is None else str(sys.modules["torch"].cuda.get_device_properties(index).uuid)


def _blocked_in(calls: SystemCalls, listed: dict[int, frames.Thread]) -> dict[int, bytes]:
    """Thread.blocked_in, by Python's thread id."""
    found = {ident: calls.blocked_in(posix.getpid(), each.task) for ident, each in listed.items()}
    main = frames.main_thread()
    if not found[main]:
        path = frames.with_frames(lambda innermost: polled_lock(innermost.get(main)))
        found[main] = b"" if path is None else calls.lock_on(path)
    return {ident: pb.Thread.blocked_in(call) for ident, call in found.items() if call}


class Observer:
    def __init__(self, token: str) -> None:
        self.children = ChildStacks(token)
        self._uuid = ""
        self._main_cpu = 0.0
        self._main_was_idle = False
        self._open_files = OpenFiles()
        self.blocked_call: Callable[[], bytes] = bytes  # Activity.call, once there is an NCCL group

    def _gpu(self, communicating: bool) -> bytes:
        get = environ.get
        if communicating and not self._uuid:
            with contained:
                self._uuid = _cuda_uuid()
        return pb.Activity.gpu(
            pb.GpuHint.uuid(get("FR_AGENT_GPU_UUID") or self._uuid),
            pb.GpuHint.cuda_visible_devices(get("CUDA_VISIBLE_DEVICES")),
            # Slurm may hide devices, and then numbers the rest from 0: indices mean nothing.
            pb.GpuHint.nvidia_visible_devices(
                get("NVIDIA_VISIBLE_DEVICES", "void" if get("SLURM_JOB_ID") else None)
            ),
            pb.GpuHint.cuda_device_order(get("CUDA_DEVICE_ORDER")),
            pb.GpuHint.local_rank(identity.local_rank()),
        )

    def sample(self, still_seconds: float, communicating: bool) -> bytes:
        """An Activity request: a brief one, unless the rank or its main thread stands still."""
        main = frames.main_thread()
        before, self._main_cpu = self._main_cpu, _thread_cpu_seconds(posix.getpid())
        main_idle = self._main_cpu - before < _IDLE_CPU_SECONDS
        blocked = still_seconds >= _BLOCKED_SECONDS or (main_idle and self._main_was_idle)
        still, self._main_was_idle = bool(still_seconds) or main_idle, main_idle
        listed = dict([*frames.job_threads().items()][: MAX_THREADS if still else 1])
        stacks = frames.stacks(listed) if still else frames.stacks(listed, _BRIEF_DEPTH)
        calls, blocked_in, locks = None, {}, b""
        with contained:
            if blocked:
                calls = SystemCalls(self._open_files)
                blocked_in, locks = _blocked_in(calls, listed), calls.locks()
        parts = [
            pb.Activity.threads(
                pb.Thread.name(listed[ident].name),
                describe.frames(pb.Thread.frames, places, 1 + still),
                pb.Thread.main(ident == main),
                pb.Thread.id(str(ident)),
                blocked_in.get(ident, b""),
            )
            for ident, places in stacks.items()
        ]
        if still:
            parts += [
                _usage(self.children, calls),
                locks,
                _in_flight(),
                pb.Activity.main_idle(main_idle),
                self.blocked_call(),
            ]
        return pb.ReportRequest.activity(*parts, self._gpu(communicating))

"""What a rank is doing: its stacks, and whatever the adapters add to them."""

from __future__ import annotations

from os import environ

from fr_agent.hook.core import describe, frames, identity, usage
from fr_agent.hook.core.builtin import posix
from fr_agent.hook.core.source import Look, Sources
from fr_agent.hook.transport import pb

MAX_THREADS = 32
_BRIEF_DEPTH = 24
_IDLE_CPU_SECONDS = 0.002  # between two samples
_BLOCKED_SECONDS = 1.0


def _gpu_hint() -> bytes:
    get = environ.get
    return pb.Activity.gpu(
        pb.GpuHint.uuid(get("FR_AGENT_GPU_UUID") or None),
        pb.GpuHint.cuda_visible_devices(get("CUDA_VISIBLE_DEVICES")),
        # Slurm may hide devices, and then numbers the rest from 0: indices mean nothing.
        pb.GpuHint.nvidia_visible_devices(
            get("NVIDIA_VISIBLE_DEVICES", "void" if get("SLURM_JOB_ID") else None)
        ),
        pb.GpuHint.cuda_device_order(get("CUDA_DEVICE_ORDER")),
        pb.GpuHint.local_rank(identity.local_rank()),
    )


class Observer:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._main_was_idle = False
        self._cpu_seconds: dict[int, float] = {}  # of the threads in the last look, by their tasks
        self._look: Look | None = None
        self._threads: dict[int, bytes] = {}  # as of that look
        self._gpu_hint = b""

    @property
    def wants_another_look(self) -> bool:
        return bool(self._look and self._look.is_fleeting)

    def sample(self, still_seconds: float) -> bytes:
        """An Activity request: a brief one, unless the rank or its main thread stands still."""
        pid, before = posix.getpid(), self._cpu_seconds
        main_idle = usage.thread_cpu_seconds(pid) - before.get(pid, 0.0) < _IDLE_CPU_SECONDS
        blocked = still_seconds >= _BLOCKED_SECONDS or (main_idle and self._main_was_idle)
        still, self._main_was_idle = bool(still_seconds) or main_idle, main_idle
        listed = dict([*frames.job_threads().items()][: MAX_THREADS if still else 1])
        self._cpu_seconds = {t.task: usage.thread_cpu_seconds(t.task) for t in listed.values()}
        look, last = Look(listed, still, blocked), self._look
        look.unchanged = bool(last and last.blocked and blocked and before == self._cpu_seconds)
        self._look = look
        if not look.unchanged:
            self._threads, self._gpu_hint = self._stacks(look), _gpu_hint()
        parts = []
        if still:
            look.descendants = usage.descendants([t.task for t in listed.values() if t.task])
            parts = [usage.totals(look.descendants), pb.Activity.main_idle(main_idle)]
        parts += self._sources.call("examine", look)
        fields = look.thread_fields
        return pb.ReportRequest.activity(
            *(pb.Activity.threads(body, fields.get(i, b"")) for i, body in self._threads.items()),
            *map(pb.Activity.workers, look.workers.values()),
            *parts,
            self._gpu_hint,
        )

    @staticmethod
    def _stacks(look: Look) -> dict[int, bytes]:
        stacks = frames.stacks(look.threads, None if look.still else _BRIEF_DEPTH)
        return {
            ident: pb.Thread.name(look.threads[ident].name)
            + describe.frames(pb.Thread.frames, places, 2 if look.still else 1)
            + pb.Thread.main(ident == frames.main_thread())
            + pb.Thread.id(str(ident))
            for ident, places in stacks.items()
        }

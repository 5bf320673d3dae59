"""Follows the GPU's progress through the job's streams, with the events of native/probe.c."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections import deque
from collections.abc import Callable

from fr_agent.hook import native
from fr_agent.hook.adapters.cuda import cuda_graphs, devices
from fr_agent.hook.adapters.cuda.devices import bind_thread, device
from fr_agent.hook.adapters.pytorch import groups, interceptor, sequence_numbers
from fr_agent.hook.adapters.pytorch.interceptor import BEGIN_BATCH, END_BATCH, TRANSFERS, Listener
from fr_agent.hook.core import events, frames, periods, threads
from fr_agent.hook.core.adapter import Adapter
from fr_agent.hook.core.builtin import time
from fr_agent.hook.core.source import Source
from fr_agent.hook.transport import pb

_NO_GROUP = -1
_POLL_SECONDS = 0.2
_EVENTS = 1024  # as in probe.c
_SHARE_SAMPLES = 150
_LEAST_SHARE_SAMPLES = 10
_SPINNING_SHARE = 0.05  # of a core
_HELD_SECONDS = 1.0
_STALE_SECONDS = 3.0  # a poll that takes longer is stuck in the driver, and shows nothing

adapter = Adapter(
    __name__,
    "Shows whether the GPU advances, and when it reached each NCCL operation",
    ran_on="PyTorch 2.9.1 and 2.16.0, over a stand-in for CUDA",
    misses="a GPU that is stuck or slow",
    needs=("cuda_graphs", "interceptor"),
)
_CUDA_EVENTS = adapter.change(
    "CUDA events in the caller's stream, and one idle stream",
    "With NCCL, one is recorded just before each operation",
)

_allowance = native.variable("fr_event_allowance")  # how many may be recorded before the next poll
_probe: Probe | None = None


class DefaultStream:
    """Tells a default stream that stands still from one that is busy with ever new work.

    A query says only that the stream is busy. The work is still the same if the thread that feeds
    the stream has stayed inside one native call, such as a wait for the GPU. Python can show that
    of its main thread alone, so nothing is known of a stream that another thread feeds.
    """

    def __init__(self) -> None:
        self._main = frames.main_thread()
        self._cpu_clock = time.pthread_getcpuclockid(self._main)
        self._began: tuple[int, float, float] | None = None  # by the wall, steady and CPU clocks
        self.held_since_ns = 0
        self.unknown = False

    def follow(self, busy: bool, advanced: bool) -> None:
        """Take in one poll. `advanced`: the GPU has reached an event in this stream."""
        now, cpu_seconds = time.monotonic(), time.clock_gettime(self._cpu_clock)
        began = self._began if busy and not advanced else None
        moved = busy and native.library.fr_main_thread_has_run()
        self.held_since_ns, self.unknown = 0, False
        if began:
            # CUDA's waits spin, and PyTorch's poll. A thread that waits for another one sleeps.
            least = 0.0 if devices.issuer == self._main else _SPINNING_SHARE * (now - began[1])
            self.unknown = cpu_seconds - began[2] <= least
            self.held_since_ns = 0 if moved or self.unknown else began[0]
        if not busy:
            self._began = None
        elif moved or not began:
            self._began = time.time_ns(), now, cpu_seconds


class _Listeners:
    """Of one group. A batch of sends and receives gets one event."""

    def __init__(self, probe: Probe, number: int, next_seq: Callable[[], int]) -> None:
        self._probe, self._number, self._next_seq = probe, number, next_seq
        self._in_batch = False

    def of(self, method: str) -> Listener:
        batching = {BEGIN_BATCH: self._begin_batch, END_BATCH: self._end_batch}
        return self._transfer if method in TRANSFERS else batching.get(method, self._collective)

    def _collective(self) -> None:
        if not self._in_batch:
            self._probe.record_event(self._number, self._next_seq)

    def _transfer(self) -> None:
        if not self._in_batch:
            self._probe.record_event(_NO_GROUP)

    def _begin_batch(self) -> None:
        self._in_batch = True
        self._probe.record_event(_NO_GROUP)

    def _end_batch(self) -> None:
        self._in_batch = False


class Probe(Source):
    """Its thread may block in the driver, so others only read what it last found."""

    def __init__(self) -> None:
        self._groups: dict[int, tuple[str, int]] = {}  # names and generations, by their numbers
        self._numbers = itertools.count()
        self._reading = (ctypes.c_int64 * (4 + 4 * _EVENTS))()
        self._arrivals: deque[list[int]] = deque(maxlen=64)
        self._busy: deque[bool] = deque(maxlen=_SHARE_SAMPLES)
        self._oldest_ns, self._held_seconds, self._polled_at = 0, 0.0, float("-inf")
        self._unknown = False  # whether the default stream advances
        self._stopping = threads.Event()
        self._running: threads.Event | None = None
        self.device: int | None = None  # set while the job's threads may record events
        self._drained_at = 0.0

    def add_group(self, made: groups.Group) -> None:
        """The first starts the probe."""
        if not self._running:
            self._record = ctypes.CDLL(native.PATH).fr_record_event
            self._record.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
            self._record.restype = None
            self._running = threads.start(self._run)
            _CUDA_EVENTS.record(self._halt)
        self._groups[number := next(self._numbers)] = made.name, made.generation
        listeners = _Listeners(self, number, sequence_numbers.reader(made.group))
        interceptor.subscribe(made, adapter, listeners.of)

    def remove_groups(self, names: set[str]) -> None:
        self._groups = {
            n: group for n, group in self._groups.copy().items() if group[0] not in names
        }

    def record_event(self, group: int, next_seq: Callable[[], int] = int) -> None:
        """Record an event in the caller's stream, ahead of the operation that it now issues."""
        if (index := self.device) is None or _allowance.value <= 0:
            return
        bindings = sys.modules["torch"]._C
        if bindings._cuda_getDevice() == index and not cuda_graphs.is_open():
            self._record(bindings._cuda_getCurrentRawStream(index), group, next_seq())

    def _halt(self) -> None:
        self.device = None
        self._stopping.set()

    def stop(self) -> None:
        """Before CUDA is torn down, after which no call into it is safe."""
        self._halt()
        if self._running:
            self._running.wait(_POLL_SECONDS)

    def _run(self) -> None:
        with adapter:
            adapter.limit = self._bind() or self._poll()
        self.device = None
        if not self._stopping.is_set():
            adapter.fail(adapter.limit or adapter.problem or "its thread has ended")

    def _bind(self) -> str:
        """Wait for the job's first context. Returns why the probe cannot work, if it cannot."""
        while not self._stopping.is_set():
            if device() is None:
                if devices.issuer is not None and len(devices.contexts()) > 1 and device() is None:
                    return "the rank uses several GPUs"
            elif (bound := cuda_graphs.unless_capturing(bind_thread)) is not None:
                return "" if bound else "the CUDA runtime is missing or gave an error"
            self._stopping.wait(_POLL_SECONDS)
        return ""

    def _poll(self) -> str:
        """Returns why it gave up, or nothing when it was stopped."""
        poll, default_stream = native.address_of("fr_poll_streams"), DefaultStream()
        while not self._stopping.is_set():
            error = cuda_graphs.unless_capturing(lambda: threads.call(poll, self._reading))
            if error:
                return f"CUDA gave error {error}"
            if error is not None:
                self.device = device()
                self._take_reading(default_stream)
            self._stopping.wait(_POLL_SECONDS)
        return ""

    def _take_reading(self, default_stream: DefaultStream) -> None:
        now, (event_ns, busy, advanced, count) = time.monotonic(), self._reading[:4]
        default_stream.follow(bool(busy), bool(advanced))
        oldest_ns = min(filter(None, (event_ns, default_stream.held_since_ns)), default=0)
        self._unknown = default_stream.unknown and not oldest_ns
        # A poll counts for a second at most, so that a suspended job does not wake up stalled.
        held = self._held_seconds + min(now - self._polled_at, 1.0)
        self._held_seconds = held if oldest_ns and oldest_ns == self._oldest_ns else 0.0
        self._oldest_ns, self._polled_at = oldest_ns, now
        self._busy.append(bool(busy))
        if count:
            self._arrivals.append(self._reading[4 : 4 + 4 * count])

    @property
    def held(self) -> bool:
        return self._held_seconds >= _HELD_SECONDS

    def pulse(self, stalled_seconds: float) -> bytes:
        """Pulse.probe. Nothing, if the rank has stalled and its GPU may or may not advance."""
        busy = self._busy.copy()
        if self._unknown and stalled_seconds >= _HELD_SECONDS:
            return b""
        if self.device is None or not busy or time.monotonic() - self._polled_at > _STALE_SECONDS:
            return b""
        enough = len(busy) >= _LEAST_SHARE_SAMPLES
        return pb.Pulse.probe(
            pb.StreamProbe.oldest_event_unix_ns(self._oldest_ns),
            pb.StreamProbe.held_seconds(self._held_seconds),
            pb.StreamProbe.busy(busy[-1]),
            pb.StreamProbe.busy_share(sum(busy) / len(busy)) if enough else b"",
            pb.StreamProbe.graphs(cuda_graphs.has_happened()),
        )

    def requests(self, now: float, stall_after: float, urgent: bool) -> list[bytes]:
        """An Arrivals request for each group that has new ones."""
        if now - self._drained_at < periods.ROUTINE:
            return []
        self._drained_at = now
        by_group: dict[int, list[int]] = {}
        while self._arrivals:
            flat = self._arrivals.popleft()
            for at in range(0, len(flat), 4):
                by_group.setdefault(flat[at], []).extend(flat[at + 1 : at + 4])
        return [
            pb.ReportRequest.arrivals(
                pb.Arrivals.group(known[0]),
                pb.Arrivals.generation(known[1]),
                pb.Arrivals.seqs(values[0::3]),
                pb.Arrivals.issued_unix_ns(values[1::3]),
                pb.Arrivals.reached_unix_ns(values[2::3]),
            )
            for group, values in by_group.items()
            if (known := self._groups.get(group))
        ]


@adapter.on(groups.GROUP)
def _follow(made: groups.Group) -> None:
    global _probe
    if not made.nccl:
        return
    if getattr(sys.modules["torch"].version, "hip", None):
        return adapter.turn_off("it does not support ROCm")
    if not _probe:
        _probe = Probe()
        made.reporter.sources.add(adapter, _probe)
        groups.Nccl.is_held = lambda: bool(adapter.runs and _probe and _probe.held)
    _probe.add_group(made)


@adapter.on(groups.DESTROYED)
def _forget(names: set[str]) -> None:
    if _probe:
        _probe.remove_groups(names)


@adapter.on(events.FORKED)
def _forked() -> None:
    global _probe
    _CUDA_EVENTS.undo()
    _probe = None

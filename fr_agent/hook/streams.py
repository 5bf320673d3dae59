"""Follows the GPU's progress through the job's streams, with the events of native/probe.c."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from fr_agent.hook import capture, frames, identity, native, pb, threads
from fr_agent.hook.builtin import thread, time

NO_GROUP = -1
_POLL_SECONDS = 0.2
_EVENTS = 1024  # as in probe.c
_RELAXED_CAPTURE = 2  # CUDA's own value
_SHARE_SAMPLES = 150
_LEAST_SHARE_SAMPLES = 10
_SPINNING_SHARE = 0.05  # of a core
_HELD_SECONDS = 1.0
_STALE_SECONDS = 3.0  # a poll that takes longer is stuck in the driver, and shows nothing

_device: int | None = None
_issuer: int | None = None  # the thread that issued the latest NCCL operation
_this_thread = thread._local()
_allowance = native.variable("fr_event_allowance")  # how many may be recorded before the next poll


def _contexts() -> list[int]:
    """The devices on which the job has a context. None of these calls makes one."""
    torch = sys.modules.get("torch")
    if not torch or not hasattr(torch, "cuda") or not torch.cuda.is_initialized():
        return []
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def device() -> int | None:
    """The rank's own device, once that is clear."""
    global _device
    used, own = _contexts() if _device is None else [], identity.local_rank()
    if own in used:
        _device = own
    elif used:
        # Stray contexts land on device 0, also before the rank has chosen its own.
        may_choose = own is not None and own < sys.modules["torch"].cuda.device_count()
        if len(used) > 1 or (may_choose and _issuer is None):
            used = [index for index in used if index]
        _device = used[0] if len(used) == 1 else None
    return _device


def bind_thread() -> bool:
    """Let the calling thread query events without making a context or disturbing a capture."""
    state, index = vars(_this_thread), device()
    if "bound" not in state and index is not None:
        state["bound"] = bool(threads.call(native.address_of("fr_bind_thread"), index) & 1)
    if not state.get("bound") and "has_context" not in state:
        for index in _contexts()[-1:]:  # any context of the job's keeps CUDA from making another
            state["has_context"] = True
            sys.modules["torch"].cuda.set_device(index)
    return bool(state.get("bound"))


def relax_capture_mode(event: object) -> None:
    """Keep the calling thread's query of `event` from breaking any library's graph capture.

    It asks the driver, which unlike the runtime never makes a context. The job may load the driver
    late, so each new type of event is a reason to look for it.
    """
    seen = vars(_this_thread).setdefault("event_types", set())
    if type(event) not in seen:
        seen.add(type(event))
        with suppress(OSError, AttributeError):  # no driver is loaded, or one before CUDA 10.1
            driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            exchange = native.address_of("cuThreadExchangeStreamCaptureMode", driver)
            threads.call(exchange, ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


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
            least = 0.0 if _issuer == self._main else _SPINNING_SHARE * (now - began[1])
            self.unknown = cpu_seconds - began[2] <= least
            self.held_since_ns = 0 if moved or self.unknown else began[0]
        if not busy:
            self._began = None
        elif moved or not began:
            self._began = time.time_ns(), now, cpu_seconds


class Probe:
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
        self.failure = ""  # why it has stopped for good

    def add_group(self, name: str, generation: int) -> int:
        """The number by which `record_event` knows an NCCL group. The first starts the probe."""
        wanted = os.environ.get("FR_AGENT_STREAM_PROBE", "").lower() not in ("0", "off", "false")
        if wanted and not self._running:
            self._record = ctypes.CDLL(native.PATH).fr_record_event
            self._record.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
            self._record.restype = None
            self._running = threads.start(self._run)
        self._groups[number := next(self._numbers)] = name, generation
        return number

    def remove_groups(self, names: set[str]) -> None:
        self._groups = {
            n: group for n, group in self._groups.copy().items() if group[0] not in names
        }

    def record_event(self, group: int, next_seq: Callable[[], int] = int) -> None:
        """Record an event in the caller's stream, ahead of the operation that it now issues."""
        global _issuer
        _issuer = thread.get_ident()
        if (index := self.device) is None or _allowance.value <= 0:
            return
        bindings = sys.modules["torch"]._C
        if bindings._cuda_getDevice() == index and not capture.is_open():
            self._record(bindings._cuda_getCurrentRawStream(index), group, next_seq())

    def stop(self) -> None:
        """Before CUDA is torn down, after which no call into it is safe."""
        self.device = None
        self._stopping.set()
        if self._running:
            self._running.wait(_POLL_SECONDS)

    def _run(self) -> None:
        try:
            self.failure = self._bind() or self._poll()
        except Exception as error:
            self.failure = f"it raised {type(error).__name__}"
            raise
        finally:
            self.device = None

    def _bind(self) -> str:
        """Wait for the job's first context. Returns why the probe cannot work, if it cannot."""
        if getattr(sys.modules["torch"].version, "hip", None):
            return "ROCm is not supported"
        while not self._stopping.is_set():
            if device() is None:
                if _issuer is not None and len(_contexts()) > 1 and device() is None:
                    return "the rank uses several GPUs"
            elif (bound := capture.unless_capturing(bind_thread)) is not None:
                return "" if bound else "the CUDA runtime is missing or gave an error"
            self._stopping.wait(_POLL_SECONDS)
        return ""

    def _poll(self) -> str:
        """Returns why it gave up, or nothing when it was stopped."""
        poll, default_stream = native.address_of("fr_poll_streams"), DefaultStream()
        while not self._stopping.is_set():
            error = capture.unless_capturing(lambda: threads.call(poll, self._reading))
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

    def report(self, stalled_seconds: float) -> bytes:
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
            pb.StreamProbe.graphs(capture.has_happened()),
        )

    def drain(self) -> list[bytes]:
        """An Arrivals request for each group that has new ones."""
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

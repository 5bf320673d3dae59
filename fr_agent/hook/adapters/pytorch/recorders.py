"""Finds PyTorch's Flight Recorders and reads them as bytes, without the GIL where it can."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fr_agent.hook import native
from fr_agent.hook.adapters.cuda import cuda_graphs, devices
from fr_agent.hook.adapters.pytorch import read_ring
from fr_agent.hook.core import loader, switches

LEGACY_NCCL = "nccl"
# Entries are dumped all the time; only at a stall, a failure and the exit; or never.
STREAMED, SAMPLED, COUNTED = "streamed", "sampled", "counted"
_TRANSFERS = -1  # in place of a local id, for the count of all sends and receives
SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_DEFAULT_SIZE = 2000
_MOST_NEW_ENTRIES = 8192  # between two dumps, where a dump holds only what is new
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_STATUS = re.compile(
    rb'"(\d+)":\{"last_completed_collective":"(-?\d+)","last_enqueued_collective":"(-?\d+)"'
)


class _String(ctypes.Structure):
    """libstdc++'s std::string. At 32 bytes it is returned through memory, as the C++ one is."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("local", ctypes.c_char * 16))


class _Exported:
    """One of libtorch's dump functions, which unlike its Python binding releases the GIL."""

    def __init__(self, path: str, name: str, flags: int, backend: str | None) -> None:
        """`path` is torch._C, whose libraries are searched too: libtorch_cuda or libtorch_hip."""
        library = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
        tail = f"E{'b' * flags}{_STRING}" if backend else f"B5cxx11E{'b' * flags}"
        self.function = library[f"_ZN4c10d{len(name)}{name}{tail}"]
        self.function.restype = _String
        self.function.argtypes = [ctypes.c_bool] * flags + [ctypes.POINTER(_String)]
        self.release = ctypes.PyDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)["_ZdlPv"]
        self.release.argtypes, self.release.restype = [ctypes.c_void_p], None
        self._library = library
        self._name = ctypes.create_string_buffer((backend or "").encode())
        self._backend = _String(ctypes.addressof(self._name), len(self._name.value))

    @property
    def address(self) -> int:
        return ctypes.cast(self.function, ctypes.c_void_p).value or 0

    def recorder(self) -> int | None:
        """The address of a named backend's recorder."""
        if not self._backend.size:
            return None
        get = self._library[f"_ZN4c10d17getFlightRecorderE{_STRING}"]
        get.restype = ctypes.c_void_p
        address: int | None = get(ctypes.byref(self._backend))
        return address

    def __call__(self, *flags: bool) -> bytes:
        result = self.function(*flags, self._backend)  # older forms ignore the last argument
        try:
            return ctypes.string_at(result.data, result.size)
        finally:
            self.release(result.data)  # a dump is never short enough to live inside the string


def buffer_size() -> int:
    for variable in SIZES:
        if re.fullmatch(r"-?\d+", value := os.environ.get(variable, "").strip()):
            return max(int(value), 0)
    return _DEFAULT_SIZE


def _version(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:3]))


def size_to_set(torch: Any) -> tuple[str, str] | None:
    """A variable and its value, for an older release that records nothing unless it is asked to."""
    if _version(torch) >= (2, 11) or any(variable in os.environ for variable in SIZES):
        return None
    return SIZES[_version(torch) < (2, 8)], str(_DEFAULT_SIZE)  # from 2.8 the older name warns


def _torch_flag(*variables: str) -> bool | None:
    """The first of these variables that is set, read as PyTorch reads it."""
    values = [os.environ[name].lower() for name in variables if os.environ.get(name)]
    return values[0] in ("1", "y", "yes", "t", "true", "on") if values else None


def blocking_wait() -> bool:
    return bool(_torch_flag("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"))


def _caches_events(torch: Any) -> bool:
    version, cached = _version(torch), _torch_flag("TORCH_NCCL_CUDA_EVENT_CACHE")
    return version >= (2, 6) if cached is None else cached and version >= (2, 5)


def legacy_mode(torch: Any, releases_gil: bool = True) -> str:
    """How often legacy NCCL's entries may be dumped. A dump queries each unretired one's events.

    PyTorch's event cache never destroys an event. Without it, an entry that never retires points
    at a destroyed one, and from 2.8 to 2.14.0 any entry's can be destroyed during the dump. Before
    2.8 a dump lets CUDA's errors escape, so it has to go through the binding that holds the GIL.
    """
    version, opted_in = _version(torch), switches.read("STREAM_LEGACY_NCCL")
    if _caches_events(torch):
        streamed = releases_gil and version >= (2, 8) if opted_in is None else opted_in
        return STREAMED if streamed else SAMPLED
    if not opted_in or blocking_wait():
        return COUNTED
    return SAMPLED if (2, 8) <= version < (2, 14, 1) else STREAMED


class Position(NamedTuple):
    """How many operations of each sort a group has begun."""

    collectives: int
    transfers: int


class Dump(NamedTuple):
    data: bytes
    in_place: bool  # then `data` is part of a RingDump, and otherwise PyTorch's pickle


class FlightRecorder:
    def __init__(
        self, torch: Any, name: str, positions: Callable[[], dict[int, Position]] = dict
    ) -> None:
        """`positions` gives legacy NCCL's groups by local id, for where the counters fall short."""
        bindings = torch._C._distributed_c10d
        self.name, self._positions = name, positions
        self._begun: dict[int, int] = {}
        self._latest: set[int] = set()  # the groups in which collectives were last begun
        self._legacy = name == LEGACY_NCCL
        self.has_watchdog = not (self._legacy and blocking_wait())
        reset = "_reset_fr_recording_nccl" if self._legacy else "_reset_fr_trace"
        self.resettable = hasattr(bindings, reset)
        function = "dump_nccl_trace" if self._legacy else "dump_fr_trace"
        path = getattr(torch._C, "__file__", None)
        backend = name if not self._legacy and has_backends(bindings) else None
        may_throw = self._legacy and _version(torch) < (2, 8)
        self._entries = self._find(bindings, None if may_throw else path, function, 3, backend)
        self._counters = self._find(bindings, path, f"{function}_json", 2, backend)
        usual = STREAMED if self.releases_gil else SAMPLED  # a healthy job is never held up
        self.mode = legacy_mode(torch, self.releases_gil) if self._legacy else usual
        self.sampled = self.mode != STREAMED
        self._may_query = not self._legacy or _caches_events(torch)
        self._ring: read_ring.Ring | None = None
        with read_ring.adapter:
            try:
                self._ring = self._find_ring(torch) if buffer_size() else None
            except read_ring.Unreadable as reason:
                read_ring.adapter.limit = str(reason)

    def _find_ring(self, torch: Any) -> read_ring.Ring | None:
        if not loader.load(read_ring.adapter.name).runs:
            return None
        if not isinstance(self._entries, _Exported):
            raise read_ring.Unreadable("PyTorch does not export its dump function")
        self._counters(False, False)  # a recorder is made when it is first used
        folder, dump = os.path.dirname(torch.__file__), self._entries
        return read_ring.find(
            folder, dump.address, dump.recorder(), buffer_size(), self._legacy, self.has_watchdog
        )

    @property
    def reads_in_place(self) -> bool:
        """Whether a dump holds only what is new."""
        if (ring := self._ring) and ring.misread:
            read_ring.adapter.fail("an entry was not laid out as PyTorch's C++ headers declare")
        return bool(ring and read_ring.adapter.runs and self._may_query and not ring.refused)

    @property
    def counts_calls(self) -> bool:
        """Whether it depends on `positions`."""
        return self.mode == COUNTED or not self.has_watchdog

    @property
    def is_followed(self) -> bool:
        """Whether native/pace.c sees its counters move."""
        return self.has_watchdog and self.mode == STREAMED and self.reads_in_place

    @property
    def room(self) -> int:
        """How many entries may be recorded between two dumps."""
        return min(buffer_size(), _MOST_NEW_ENTRIES) if self.reads_in_place else buffer_size()

    @staticmethod
    def _find(
        bindings: Any, path: str | None, name: str, flags: int, backend: str | None
    ) -> Callable[..., bytes]:
        try:
            if path:
                return _Exported(path, name, flags, backend)
        except (OSError, AttributeError):
            pass
        binding, named = getattr(bindings, f"_{name}"), {"backend": backend} if backend else {}
        return lambda *arguments: binding(*arguments, **named)

    @property
    def releases_gil(self) -> bool:
        return isinstance(self._entries, _Exported) and isinstance(self._counters, _Exported)

    def offer_last_dump(self) -> None:
        """Let the native library dump this recorder when Python no longer can."""
        if isinstance(self._entries, _Exported) and self.mode != COUNTED:
            function, release = self._entries.function, self._entries.release
            handle = self._ring.handle if self._ring and self._may_query else None
            native.library.fr_add_source(
                function, release, self.name.encode(), self._legacy, self.sampled, handle
            )

    def counters(self) -> dict[int, tuple[int, int]]:
        """Enqueued and completed, by process-local group id. No entry or event is touched."""
        if not self.has_watchdog:  # which is what moves PyTorch's counters
            positions = self._positions()
            begun = {key: position.collectives for key, position in positions.items()}
            self._latest = {
                k for k, n in begun.items() if n != self._begun.get(k, 0)
            } or self._latest
            self._begun = dict(begun)
            begun[_TRANSFERS] = sum(position.transfers for position in positions.values())
            return {key: (count, count) for key, count in begun.items() if count}
        if (ring := self._ring) and not ring.misread:
            return ring.counters()
        text = self._counters(False, False)
        found = _STATUS.findall(text, max(text.rfind(b'"pg_status"'), 0))
        return {int(key): (int(enqueued), int(done)) for key, done, enqueued in found}

    def in_collectives(
        self, counters: dict[int, tuple[int, int]], held: bool
    ) -> dict[int, tuple[int, int]]:
        """Those counters that can be read as positions among their group's collectives.

        Sends and receives share the counters, so a group that has had any is read only when idle.
        Without a watchdog they show no ends, and a stream that is `held` stands in the latest.
        """
        found = {}
        for key, (collectives, transfers) in self._positions().items():
            enqueued, completed = counters.get(key, (-1, -1))
            if held and key in self._latest:
                found[key] = collectives, collectives - 1
            elif not transfers:
                found[key] = max(enqueued, 0), max(completed, 0)
            elif enqueued == completed:
                found[key] = collectives, collectives
        return found

    def entries(self, full: bool = False) -> Dump | None:
        """None during CUDA graph capture. A `full` dump needs no earlier one."""
        if self._legacy:
            return cuda_graphs.unless_capturing(lambda: self._dump(full, devices.bind_thread()))
        return self._dump(full, True)

    def _dump(self, full: bool, bound: bool) -> Dump:
        if self.reads_in_place and bound and (ring := self._ring):
            for _ in range(2):  # a reset can spoil one
                if data := ring.dump(read_ring.FULL if full else read_ring.CHANGES):
                    return Dump(data, True)
        return Dump(self._entries(True, False, False), False)  # stacks would import torch._inductor


def has_backends(bindings: Any) -> bool:
    """Whether each backend has a recorder of its own."""
    return "backend" in (getattr(getattr(bindings, "_dump_fr_trace", None), "__doc__", "") or "")


def recorder_names(torch: Any, backends: set[str]) -> set[str]:
    """The recorders that groups with these backends may write to."""
    bindings = torch._C._distributed_c10d
    nccl = any("nccl" in backend for backend in backends)
    names = {LEGACY_NCCL} if nccl and hasattr(bindings, "_dump_nccl_trace_json") else set()
    if has_backends(bindings):
        names |= backends - {LEGACY_NCCL, "nccl-legacy"} | ({"nccl2"} if nccl else set())
    elif hasattr(bindings, "_dump_fr_trace_json"):
        names.add("gloo")
    return names

"""The state and error counters of this node's Ethernet interfaces and InfiniBand ports."""

import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from fr_agent.context import Context
from fr_agent.model import Interface
from fr_agent.sources.source import Source, Target
from fr_agent.store.process import Facts

_INTERVAL_SECONDS = 2.0
_LATELY_SECONDS = 120.0
_MAX_INTERFACES = 64
_ETHERNET_ERRORS = ("carrier_down_count", "statistics/rx_errors", "statistics/tx_errors")
_INFINIBAND_ERRORS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/local_ack_timeout_err",
)


class _Reading(NamedTuple):
    name: str
    state: str  # as in Interface
    counters: dict[str, int]
    addresses: tuple[str, ...] = ()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _counters(folder: Path, names: Sequence[str]) -> dict[str, int]:
    values = {Path(name).name: _text(folder / name) for name in names}
    return {name: int(text) for name, text in values.items() if text.isdecimal()}


class Network(Source):
    name = "network"

    def __init__(self, context: Context, sysfs: Path = Path("/sys/class")) -> None:
        super().__init__(context)
        self._sysfs, self._due_at = sysfs, 0.0
        self._was_up: dict[str, _Reading] = {}  # by name, as last seen while up
        self._earlier: deque[tuple[float, dict[str, _Reading]]] = deque()

    def _ethernet(self) -> Iterator[_Reading]:
        """Those with hardware or an address. A host has hundreds of others for its containers."""
        listed = psutil.net_if_addrs()
        for folder in sorted((self._sysfs / "net").glob("*")):
            addresses = tuple(
                entry.address
                for entry in listed.get(folder.name, ())
                if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
            )
            wanted = addresses or folder.name in self._was_up or (folder / "device").exists()
            if wanted and folder.name != "lo":
                state = _text(folder / "operstate")
                counters = _counters(folder, _ETHERNET_ERRORS)
                up = state in ("up", "unknown")
                yield _Reading(folder.name, "" if up else "down", counters, addresses[:8])

    def _infiniband(self) -> Iterator[_Reading]:
        for port in sorted((self._sysfs / "infiniband").glob("*/ports/*")):
            state = _text(port / "state").rpartition(" ")[2].lower()  # "4: ACTIVE"
            name, counters = (
                f"{port.parts[-3]} port {port.name}",
                _counters(port, _INFINIBAND_ERRORS),
            )
            yield _Reading(name, "" if state == "active" else state or "down", counters)

    def read(self, now: float) -> tuple[Interface, ...]:
        latest = {each.name: each for each in (*self._infiniband(), *self._ethernet())}
        for name, reading in latest.items():
            if not reading.state and (name in self._was_up or len(self._was_up) < _MAX_INTERFACES):
                self._was_up[name] = reading
        self._earlier.append((now, latest))
        while now - self._earlier[0][0] > _LATELY_SECONDS:
            self._earlier.popleft()
        oldest, found = self._earlier[0][1], []
        self._was_up = {n: r for n, r in self._was_up.items() if n in latest or n in oldest}
        for name, once in self._was_up.items():
            reading = latest.get(name) or _Reading(name, "gone", {})
            before = oldest.get(name, reading).counters
            risen = {k: value - before.get(k, value) for k, value in reading.counters.items()}
            errors = {counter: count for counter, count in risen.items() if count > 0}
            host = self.context.settings.node
            found.append(Interface(host, name, once.addresses, reading.state, errors))
        return tuple(found)

    def observe(self, targets: Sequence[Target]) -> Sequence[Facts]:
        now = time.monotonic()
        spans_nodes = (t.hello.local_world_size < t.hello.world_size for t in targets)
        if not any(spans_nodes):
            self._was_up, self.context.interfaces = {}, ()
            self._earlier.clear()
        elif now >= self._due_at:
            self._due_at, self.context.interfaces = now + _INTERVAL_SECONDS, self.read(now)
        return ()

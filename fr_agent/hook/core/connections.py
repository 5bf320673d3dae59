"""What the kernel says of the process's own TCP connections."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

from fr_agent.hook.native import libc
from fr_agent.hook.transport import descriptors, pb

_MAX_DESCRIPTORS = 512
_MAX_REPORTED = 32
_TCP_INFO_BYTES = 136  # up to tcpi_bytes_acked and tcpi_bytes_received
_STATE, _RETRANSMITS, _PROBES = 0, 2, 3  # offsets in tcp_info
_ESTABLISHED = 1
_LEAST_RETRANSMITS = 2  # one lost packet is usual
_IPPROTO_TCP, _TCP_INFO, _AF_INET, _AF_INET6 = 6, 11, 2, 10


def _each() -> Iterator[tuple[int, memoryview]]:
    """Each one's descriptor, and its tcp_info."""
    info = ctypes.create_string_buffer(_TCP_INFO_BYTES)
    for descriptor in descriptors.numbered_entries("/proc/self/fd", _MAX_DESCRIPTORS):
        size = ctypes.c_uint32(_TCP_INFO_BYTES)
        failed = libc.getsockopt(descriptor, _IPPROTO_TCP, _TCP_INFO, info, ctypes.byref(size))
        if not failed and size.value == _TCP_INFO_BYTES:
            yield descriptor, memoryview(info).cast("B")


def _end(function: str, descriptor: int) -> tuple[str, int]:
    """The address and port that getsockname or getpeername gives, if it is an IP socket."""
    buffer, size = ctypes.create_string_buffer(28), ctypes.c_uint32(28)
    getattr(libc, function)(descriptor, buffer, ctypes.byref(size))
    family = ctypes.c_uint16.from_buffer(buffer).value
    if family not in (_AF_INET, _AF_INET6):
        return "", 0
    address = buffer.raw[4:8] if family == _AF_INET else buffer.raw[8:24]
    text = ctypes.create_string_buffer(46)
    libc.inet_ntop(family, address, text, len(text))
    return text.value.decode().removeprefix("::ffff:"), int.from_bytes(buffer.raw[2:4], "big")


def peer(descriptor: int) -> str:
    """HOST:PORT, or nothing if it is no network connection."""
    host, port = _end("getpeername", descriptor)
    return host and (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")


def survey() -> tuple[int, bytes]:
    """The bytes sent and received, which /proc/self/io omits, and Activity.retransmitting."""
    total, stuck = 0, dict[tuple[str, str], int]()
    for descriptor, info in _each():
        total += sum(info.cast("Q")[-2:])
        # Without a route nothing is sent at all, and the kernel counts its attempts as probes.
        attempts = max(info[_RETRANSMITS], info[_PROBES])
        if info[_STATE] == _ESTABLISHED and attempts >= _LEAST_RETRANSMITS:
            ends = _end("getsockname", descriptor)[0], _end("getpeername", descriptor)[0]
            stuck[ends] = max(stuck.get(ends, 0), attempts)
    parts = (
        pb.Activity.retransmitting(
            pb.Connection.local(local), pb.Connection.peer(remote), pb.Connection.retransmits(count)
        )
        for (local, remote), count in list(stuck.items())[:_MAX_REPORTED]
    )
    return total, b"".join(parts)


def numeric(address: str) -> str:
    """HOST:PORT with the IP address that this process has connected to, if there is one.

    The daemon may be in another pod, where the job's own names do not resolve.
    """
    port = address.rpartition(":")[2]
    peers = {peer(descriptor) for descriptor, _ in _each()}
    found = [each for each in peers if each.endswith(f":{port}")]
    return found[0] if len(found) == 1 and not found[0].startswith(("127.", "[::1]")) else address

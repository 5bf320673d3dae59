"""What the kernel says of the process's own TCP connections."""

from __future__ import annotations

import ctypes

from fr_agent.hook.native import libc, library
from fr_agent.hook.transport import descriptors, pb

_MAX_DESCRIPTORS = 512
_MAX_REPORTED = 32
_AF_INET, _AF_INET6 = 2, 10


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
    found, stuck = (ctypes.c_int * (2 * _MAX_DESCRIPTORS))(), dict[tuple[str, str], int]()
    total = library.fr_survey_tcp(found, _MAX_DESCRIPTORS)
    if not found[1]:
        return total, b""
    for descriptor, attempts in zip(found[::2], found[1::2], strict=True):
        if attempts:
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
    peers = set(map(peer, descriptors.numbered_entries("/proc/self/fd", _MAX_DESCRIPTORS)))
    found = [each for each in peers if each.endswith(f":{port}")]
    return found[0] if len(found) == 1 and not found[0].startswith(("127.", "[::1]")) else address

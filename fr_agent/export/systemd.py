"""systemd's notify protocol."""

import os
import socket
from contextlib import suppress


def notify(state: str) -> None:
    """Send `READY=1` or the like, if a service manager is listening."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, suppress(OSError):
            target = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, target)


def watchdog_seconds() -> float | None:
    """How often to send `WATCHDOG=1`: a third of the deadline."""
    micros, pid = os.environ.get("WATCHDOG_USEC", ""), os.environ.get("WATCHDOG_PID")
    ours = micros.isdigit() and pid in (None, str(os.getpid()))
    return int(micros) / 3e6 if ours else None

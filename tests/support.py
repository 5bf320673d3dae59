"""Helpers that any test may use."""

import os
import shutil
import socket
import sys
import time
from collections import deque
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FR_AGENT = str(Path(sys.executable).with_name("fr-agent"))


def unavailable(reason):
    """Skip the test, except in CI, which promises to install everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    """The path of a program that the test needs."""
    path = os.pathsep.join([str(ROOT / ".tools" / "bin"), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or unavailable(f"{name} is not installed")


_reservations = deque()


def free_port():
    """A port that the kernel gives to nobody else, and that refuses connections until it is taken.

    It stays bound here. A server can listen on it if it sets SO_REUSEADDR, as servers do.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    if len(_reservations) > 100:  # far more than one test needs
        _reservations.popleft().close()
    return reservation.getsockname()[1]


def wait_for(condition, what="the condition", timeout=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value

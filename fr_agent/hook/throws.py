"""Where C++ exceptions were thrown, as native/throws.c remembers it."""

from __future__ import annotations

import ctypes
import os

from fr_agent.hook import native, threads

_PLACES = 129  # throws.c counts 128 places, and the rest as one
_BUFFER_BYTES = 32768
_describe_place = native.address_of("fr_place")
_every_throw = native.variable("fr_every_throw")


def intercept() -> None:
    """Make the library's symbols global, so that libraries loaded later throw through it."""
    ctypes.PyDLL(native.PATH, ctypes.RTLD_GLOBAL)
    _every_throw.value = os.environ.get("FR_AGENT_THROWS", "").lower() in ("1", "all", "on", "true")


def catch_terminate(_module: object = None) -> None:
    native.library.fr_catch_terminate()


def behind(message: str) -> bytes | None:
    """This thread's last C++ throw, as a Throw message, if a Python error has its text."""
    what = native.library.fr_last_what().decode(errors="replace").strip()
    if not what or what.splitlines()[0][:200] not in message:
        return None
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    size = native.library.fr_last_throw(buffer, ctypes.c_size_t(_BUFFER_BYTES))
    return buffer.raw[:size]


def new() -> list[bytes]:
    """A Throw message for each place that has thrown since the last call, if all are reported."""
    if not _every_throw.value:
        return []
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    # Looking up symbols is slow.
    sizes = (threads.call(_describe_place, n, buffer, _BUFFER_BYTES) for n in range(_PLACES))
    return [buffer.raw[:size] for size in sizes if size]

"""The native library, where it was built. Without it every function here does nothing."""

from __future__ import annotations

import ctypes
import functools
import os
import time
from collections.abc import Callable

PATH = os.path.join(os.path.dirname(__file__), "libfr_agent.so")
_PLACES = 129  # throws.c counts 128 places, and the rest as one
_BUFFER_BYTES = 32768

library: ctypes.PyDLL | None = None  # its calls are brief, so they keep the GIL


def load() -> ctypes.PyDLL | None:
    """Load it globally, so that libraries loaded later throw through it."""
    global library
    if library is None and os.path.exists(PATH):
        try:
            library = ctypes.PyDLL(PATH, ctypes.RTLD_GLOBAL)
        except OSError:
            return None  # built for another C library or processor
        library.fr_last_what.restype = ctypes.c_char_p
        variable("fr_every_throw").value = reports_every_throw()
    return library


@functools.cache
def blocking() -> ctypes.CDLL:
    """The same library, for calls that may take long and so release the GIL."""
    return ctypes.CDLL(PATH)


def reports_every_throw() -> bool:
    return os.environ.get("FR_AGENT_THROWS", "").lower() in ("1", "all", "on", "true")


def variable(name: str) -> ctypes.c_int:
    return ctypes.c_int.in_dll(library, name) if library else ctypes.c_int()


def pauser() -> Callable[[float], object]:
    """A sleep that a fatal signal cuts short."""
    if not library:
        return time.sleep
    pause = blocking().fr_pause
    return lambda seconds: pause(int(seconds * 1000))


def catch_terminate(_module: object = None) -> None:
    if library:
        library.fr_catch_terminate()


def throw_behind(message: str) -> bytes | None:
    """This thread's last C++ throw, as a Throw message, if a Python error has its text."""
    what = library.fr_last_what().decode(errors="replace").strip() if library else ""
    if not library or not what or what.splitlines()[0][:200] not in message:
        return None
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    size = library.fr_last_throw(buffer, ctypes.c_size_t(_BUFFER_BYTES))
    return buffer.raw[:size]


def new_throws() -> list[bytes]:
    """A Throw message for each place that has thrown since the last call."""
    if not library:
        return []
    describe = blocking().fr_place  # looking up symbols is slow
    buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
    sizes = (describe(place, buffer, ctypes.c_size_t(_BUFFER_BYTES)) for place in range(_PLACES))
    return [buffer.raw[:size] for size in sizes if size]

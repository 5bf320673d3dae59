"""The one thread whose event loop runs this process's calls to other daemons."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_lock = threading.Lock()
_loops: list[asyncio.AbstractEventLoop] = []  # gRPC works with only one in a process


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            threading.Thread(target=_loops[0].run_forever, name="peers", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _loops[0])

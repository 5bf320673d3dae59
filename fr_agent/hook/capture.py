"""Keeps queries of CUDA events, as in a legacy NCCL dump, away from CUDA graph capture."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from fr_agent.hook import native
from fr_agent.hook.guard import contained, hide_frame

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 5.0

_lock = threading.Lock()
_captures: set[int] = set()
_querying = 0


def unless_capturing(query: Callable[[], T]) -> T | None:
    global _querying
    with _lock:
        if _captures:
            return None
        _querying += 1
    try:
        return query()
    finally:
        with _lock:
            _querying -= 1


def _count(graph: object, capturing: bool) -> None:
    with _lock:
        before = len(_captures)
        (_captures.add if capturing else _captures.discard)(id(graph))
        if native.library:
            native.library.fr_capture(len(_captures) - before)
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while capturing and time.monotonic() < deadline:
        if not _querying and not (native.library and native.library.fr_capture(0)):
            break
        time.sleep(0.001)


def attach(module: ModuleType) -> None:
    begin, end = module.CUDAGraph.capture_begin, module.CUDAGraph.capture_end

    def capture_begin(self: object, *args: Any, **kwargs: Any) -> Any:
        with contained:
            _count(self, True)
        try:
            return begin(self, *args, **kwargs)
        except BaseException as error:
            _count(self, False)
            hide_frame(error)
            raise

    def capture_end(self: object, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            _count(self, False)

    module.CUDAGraph.capture_begin, module.CUDAGraph.capture_end = capture_begin, capture_end

"""Keeps the hook's queries of CUDA events, as in a legacy NCCL dump, away from graph capture."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from fr_agent.hook import native, threads
from fr_agent.hook.builtin import thread, time
from fr_agent.hook.guard import wrap

T = TypeVar("T")
_LONGEST_WAIT_SECONDS = 5.0

_lock = thread.allocate_lock()
_captures: set[int] = set()
_querying = 0
_happened = False


def is_open() -> bool:
    return bool(_captures)


def has_happened() -> bool:
    return _happened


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
        native.library.fr_capture(len(_captures) - before)
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while capturing and time.monotonic() < deadline:
        if not _querying and not native.library.fr_capture(0):
            break
        threads.sleep(0.001)


def attach(module: ModuleType) -> None:
    def begin(graph: object, *_: object, **__: object) -> object:
        global _happened
        _happened = True
        _count(graph, True)
        return graph

    def end(graph: object, _outcome: object) -> None:
        _count(graph, False)

    graph_type = getattr(module, "CUDAGraph", None) or module.Graph
    wrap(graph_type, "capture_begin", begin, raised=end)
    for name in filter(vars(graph_type).__contains__, ("capture_end", "capture_end_pre")):
        wrap(graph_type, name, lambda graph: graph, end, end)

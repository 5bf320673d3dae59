"""Tells subscribers of each call to a process group's methods, just before it is made.

A wrapper around the call would add a frame to the stacks that PyTorch records and prints. So the
listeners run while Python looks up `__call__`, and have returned when the real method begins.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from fr_agent.hook.guard import contained, untraced

Listener = Callable[[], None]
Subscriber = Callable[[str], "Listener | None"]  # gives its listener for a method's name

# Methods of ProcessGroup in any release. torch.distributed's own functions stay as they are,
# because torch.compile knows them by identity.
ROOTED = ("broadcast", "reduce", "gather", "gather_single", "scatter")
ALL_TO_ALL = ("alltoall", "alltoall_base", "all_to_all_single")
COLLECTIVES = (
    *ROOTED,
    *ALL_TO_ALL,
    *("allreduce", "allreduce_coalesced", "barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "all_gather_single_coalesced"),
    *("allgather_into_tensor_coalesced", "reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    "reduce_scatter_tensor_coalesced",
)
TRANSFERS = ("send", "recv")
BEGIN_BATCH, END_BATCH = "_start_coalescing", "_end_coalescing"
DDP_FORWARD = "prepare_for_backward"  # of DDP's Reducer, which a forward pass ends with

_HOOK = os.path.dirname(__file__) + os.sep


class _Proxy:
    """Has the attributes of the method that it stands for, and so inspects and mocks like it."""

    __slots__ = ("__weakref__", "state")

    def __init__(self, method: Any, listeners: list[Listener], name: str = "") -> None:
        object.__setattr__(self, "state", (method, listeners, name))

    def __getattribute__(self, attribute: str) -> Any:
        return getattr(_state(self)[0], attribute)

    def __repr__(self) -> str:
        return repr(_state(self)[0])

    def __dir__(self) -> list[str]:
        return dir(_state(self)[0])

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        method, _, name = _state(self)
        if instance is None:
            # Some of pybind11's classes hand out the descriptor itself, so that it can be put back.
            return self if name in _shown_unbound else method.__get__(None, owner)
        watched = _watched.get(id(instance))
        if watched is None and name == DDP_FORWARD:
            watched = _reducers
        proxy = None if watched is None else watched[name]
        return method.__get__(instance, owner) if proxy is None else MethodType(proxy, instance)

    @property
    def __call__(self) -> Any:
        method, listeners, _ = _state(self)
        for listener in listeners:
            try:
                listener()
            except Exception:
                with contained:
                    raise
        return method


_state: Callable[[_Proxy], tuple[Any, list[Listener], str]] = vars(_Proxy)["state"].__get__


class _Watched(dict[str, "_Proxy | None"]):
    """One object's proxies by name, made on first use. None where nobody listens."""

    def __init__(self, has_gloo: bool = False) -> None:
        self._subscribers: list[Subscriber] = []
        self._has_gloo = has_gloo
        self.reference: object = None

    def _listeners(self, name: str) -> list[Listener]:
        return list(filter(None, (subscriber(name) for subscriber in self._subscribers)))

    def __missing__(self, name: str) -> _Proxy | None:
        self[name] = None
        with contained:
            if listeners := self._listeners(name):
                function = getattr(_originals[name], "__func__", _originals[name])
                file = getattr(getattr(function, "__code__", None), "co_filename", "")
                if file.startswith(_HOOK) and not self._has_gloo:
                    function = function.__wrapped__  # the hook's wrapper of Gloo's transfers
                self[name] = _Proxy(function, listeners)
        return self[name]

    def _change(self, subscribers: list[Subscriber]) -> None:
        """A bound method that the job has kept follows the change."""
        self._subscribers = subscribers
        for name, proxy in list(self.items()):
            if proxy is None:
                self.pop(name, None)
            else:
                _state(proxy)[1][:] = self._listeners(name)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        self._change([*self._subscribers, subscriber])
        return lambda: self._change([s for s in self._subscribers if s is not subscriber])


_originals: dict[str, Any] = {}
_shown_unbound: set[str] = set()
_watched: dict[int, _Watched] = {}  # by the id of the process group
_reducers = _Watched()


def install(bindings: Any) -> None:
    """Replace the methods, once. `bindings` is torch._C._distributed_c10d."""
    if _originals:
        return
    untraced(_Proxy.__get__)
    untraced(_Proxy.__getattribute__)
    untraced(vars(_Proxy)["__call__"].fget)
    names = (*COLLECTIVES, *TRANSFERS, BEGIN_BATCH, END_BATCH)
    methods = [(bindings.ProcessGroup, name) for name in names] + [(bindings.Reducer, DDP_FORWARD)]
    for owner, name in methods:
        original = vars(owner).get(name)
        if type(original).__name__ in ("instancemethod", "function"):  # and not a test's mock
            _originals[name] = original
            if getattr(owner, name) is original:
                _shown_unbound.add(name)
            setattr(owner, name, _Proxy(original, [], name))


def can_hear(group: Any) -> bool:
    """Not of a Python subclass, where pybind11 would take a proxy for the subclass's own method."""
    return type(group) is sys.modules["torch"]._C._distributed_c10d.ProcessGroup


def subscribe(group: Any, subscriber: Subscriber) -> Callable[[], None]:
    """Listen to a group's calls until the returned function is called, or the group is freed.

    Listeners run on the calling thread. One that raises affects neither the call nor the others.
    """
    if not can_hear(group):
        return lambda: None
    install(sys.modules["torch"]._C._distributed_c10d)
    if (key := id(group)) not in _watched:
        watched = _Watched(any(device.type == "cpu" for device in group._device_types))
        watched.reference = weakref.ref(group, partial(_watched.pop, key))
        _watched[key] = watched
    return _watched[key].subscribe(subscriber)


def subscribe_to_forward_passes(listener: Listener) -> Callable[[], None]:
    """Listen to the end of every DDP model's forward pass that a backward pass may follow."""
    install(sys.modules["torch"]._C._distributed_c10d)
    return _reducers.subscribe(lambda _name: listener)

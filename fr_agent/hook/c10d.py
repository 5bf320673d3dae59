"""Learns identity and groups from torch.distributed, and records the waits in making them."""

from __future__ import annotations

import functools
import inspect
import sys
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, urlparse

from fr_agent.hook import flight, identity, p2p, process, proto
from fr_agent.hook.guard import contained, hide_frame
from fr_agent.hook.operations import Log, Operation, Series, group_request
from fr_agent.hook.reporter import Reporter


def _milliseconds(timeout: Any) -> int:
    return int(timeout.total_seconds() * 1000) if hasattr(timeout, "total_seconds") else 0


def _store_address(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return f"{store.host}:{store.port}" if hasattr(store, "port") else getattr(store, "path", "")


class World:
    """This rank's process groups."""

    def __init__(self, module: Any, reporter: Reporter) -> None:
        self.reporter = reporter
        self.generation = -1
        self._module = module
        self._log = Log("setup", blocking=True)
        self._named: set[str] = set()
        self._read: set[str] = set()
        self._joining: Operation | None = None
        reporter.logs.append(self._log)
        reporter.each_second.append(self.discover)

    def _begin(self, op: str, name: str, ranks: Any, desc: str, timeout: Any) -> Operation:
        self._named.add(name)
        request = group_request("", self.generation, name, ranks, desc, time.time_ns())
        self.reporter.add_group(request)
        operation = Series(self._log, name, self.generation, _milliseconds(timeout)).record(op)
        operation.started()
        return operation

    def begin_init(self, world_size: int, timeout: Any) -> Operation:
        """The default group's first step is the rendezvous, unless the job brings a store."""
        if self._joining is None or self._joining.over:
            # A failed attempt makes no generation, as other ranks may not have had to try again.
            self.generation += self._joining is None or self._joining._error is None
            self._named, self._read = set(), set()
            everyone = range(world_size)
            self._joining = self._begin("init_process_group", "0", everyone, "default_pg", timeout)
        return self._joining

    def begin_group(self, given: dict[str, Any]) -> Operation:
        ranks = given["global_ranks_in_group"] or range(given["group_size"])
        desc, timeout = given.get("group_desc") or "", given.get("timeout")
        return self._begin("new_group", given["group_name"], ranks, desc, timeout)

    def read(self, group: Any, name: str, ranks: Any) -> None:
        """Follow the recorders of a group that now exists."""
        self._read.add(name)
        backends = [group._get_backend(device) for device in getattr(group, "_device_types", ())]
        local_id = next((backend.uid for backend in backends if hasattr(backend, "uid")), None)
        if name not in self._named or local_id is not None:
            desc = getattr(group, "group_desc", "")
            self.reporter.add_group(
                group_request("", self.generation, name, ranks, desc, 0, local_id)
            )
            self._named.add(name)
        torch, reader = sys.modules["torch"], self.reporter.reader
        wanted = flight.recorder_names(torch, {backend.name().lower() for backend in backends})
        for recorder in sorted(wanted - reader.names()):
            reader.add(flight.FlightRecorder(torch, recorder))

    def destroyed(self, names: set[str]) -> None:
        listed = (proto.text(2, name) for name in sorted(names))
        parts = proto.number(1, self.generation), *listed, proto.number(3, time.time_ns())
        self.reporter.add_group(proto.nested(proto.DESTROYED, *parts))

    def discover(self) -> None:
        """Find groups that were made before the hook came, or in ways that it does not wrap."""
        state = self._module._world
        if self._joining and not self._joining.over:
            return
        for group, name in list(state.pg_names.items()):
            if name not in self._read and (ranks := state.pg_group_ranks.get(group)):
                self.generation = max(self.generation, 0)
                self.read(group, name, sorted(ranks, key=ranks.get))


_world: World | None = None


def world() -> World | None:
    """None in a process that is not a rank, forked children included."""
    return _world if _world and _world.reporter is process.current else None


def _confirm(module: ModuleType, rank: int, world_size: int, address: str) -> World:
    global _world
    reporter = process.confirm(rank, world_size, address)
    _world = world() or World(module, reporter)
    return _world


def _wrap_rendezvous(module: Any) -> None:
    original = module.rendezvous

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Iterator[Any]:
        operation = None
        with contained:
            query = {
                key: int(v[0]) for key, v in parse_qs(urlparse(url).query).items() if v[0].isdigit()
            }
            me = rank if rank >= 0 else query.get("rank", identity.number("RANK"))
            size = (
                world_size
                if world_size > 0
                else query.get("world_size", identity.number("WORLD_SIZE"))
            )
            if me is not None and size is not None and me < size:
                address = "" if url.startswith("env:") else url.partition("?")[0]
                operation = _confirm(module, me, size, address).begin_init(
                    size, kwargs.get("timeout")
                )
        try:
            yield from original(url, rank, world_size, **kwargs)
        except Exception as error:
            hide_frame(error)
            if operation:
                operation.failed(error)
            raise

    module.rendezvous = rendezvous


def _wrap_group_maker(module: Any) -> None:
    original = module._new_process_group_helper
    signature = inspect.signature(original)

    def begin(given: dict[str, Any]) -> Operation | None:
        rank, size = given["group_rank"], given["group_size"]
        if rank is None or rank < 0 or "fake" in str(given["backend"]):
            return None
        if module._world.default_pg is None:
            flight.switch_on(sys.modules["torch"])
            known = world()
            if not known or (known.reporter.identity.rank, known.reporter.identity.world_size) != (
                rank,
                size,
            ):
                known = _confirm(module, rank, size, _store_address(given["store"]))
            return known.begin_init(size, given.get("timeout"))
        known = world()
        return known.begin_group(given) if known else None

    def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
        operation = None
        with contained:
            given = signature.bind(*args, **kwargs).arguments
            operation = begin(given)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            if operation:
                operation.failed(error)
            raise
        with contained:
            if operation and (known := world()):
                operation.completed()
                ranks = given["global_ranks_in_group"] or range(given["group_size"])
                known.read(result[0], given["group_name"], ranks)
                known.reporter.hurry()
        return result

    module._new_process_group_helper = _new_process_group_helper


def _wrap_destroyer(module: Any) -> None:
    original = module.destroy_process_group

    @functools.wraps(original)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        names: set[str] = set()
        with contained:
            names.update(module._world.pg_names.values())
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        # Only now: until it returns, it may be waiting for an operation.
        with contained:
            if (known := world()) and known.generation >= 0:
                known.destroyed(names.difference(module._world.pg_names.values()))
        return result

    for owner in (module, sys.modules["torch.distributed"]):
        if vars(owner).get("destroy_process_group") is original:
            vars(owner)["destroy_process_group"] = destroy_process_group


def attach(module: Any) -> None:
    _wrap_rendezvous(module)
    _wrap_group_maker(module)
    _wrap_destroyer(module)
    p2p.attach(module, lambda: (w.reporter, w.generation) if (w := world()) else None)
    if module.is_initialized():
        _confirm(module, module.get_rank(), module.get_world_size(), "").discover()

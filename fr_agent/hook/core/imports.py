"""Runs callbacks when the job imports a module, so that the hook never imports it first."""

from __future__ import annotations

import sys

from fr_agent.hook.core import events

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def run_contained(function: Callable[..., object], *arguments: object) -> None:
    """A process in which nothing is ever called does not import the guard."""
    try:
        from fr_agent.hook.core.guard import contained
    except Exception:
        return  # the job has used up its descriptors, or is shutting down
    with contained:
        function(*arguments)


class ImportWatcher:
    """Each callback runs once: at once, if the module has been imported already."""

    def __init__(self) -> None:
        self._after: dict[str, list[Callable[[ModuleType], object]]] = {}
        self._before: dict[str, list[Callable[[], object]]] = {}
        self._searching: set[str] = set()
        self.executing: set[str] = set()

    def at(self, event: str, callback: Callable[..., object]) -> None:
        """It does nothing for an event that is no import."""
        if event.startswith(events.before("")):
            self._watch_before(event.removeprefix(events.before("")), callback)
        elif " " not in event:
            self._watch_after(event, callback)

    def _watch_before(self, name: str, callback: Callable[[], object]) -> None:
        self._before.setdefault(name, []).append(callback)
        if name in sys.modules:
            self.run_before(name)

    def _watch_after(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._after.setdefault(name, []).append(callback)
        if sys.modules.get(name) and name not in self.executing:
            self.run_after(name, sys.modules[name])

    def run_before(self, name: str) -> None:
        for callback in self._before.pop(name, ()):
            run_contained(callback)

    def run_after(self, name: str, module: ModuleType) -> None:
        for callback in self._after.pop(name, ()):
            run_contained(callback, module)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another watcher of this kind may ask us in turn.
        if (name not in self._after and name not in self._before) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    run_contained(self._follow, name, spec.loader)
                    return spec
        finally:
            self._searching.discard(name)
        return None

    def _follow(self, name: str, loader: Any) -> None:
        if hasattr(loader, "exec_module"):
            loader.exec_module = _Execution(self, name, loader)


class _Execution:
    """Stands in for a loader's `exec_module` until it has run the watched module."""

    def __init__(self, watcher: ImportWatcher, name: str, loader: Any) -> None:
        self._watcher, self._name, self._loader = watcher, name, loader
        self._execute, self._replaced = loader.exec_module, vars(loader).get("exec_module")

    def __call__(self, module: ModuleType) -> None:
        ours = module.__name__ == self._name  # a loader may serve many modules
        if ours:
            self._step_aside()
            self._watcher.executing.add(self._name)
            self._watcher.run_before(self._name)
        try:
            self._execute(module)
        except BaseException as error:
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if ours:
                self._watcher.executing.discard(self._name)
        if ours:
            self._watcher.run_after(self._name, module)

    def _step_aside(self) -> None:
        if vars(self._loader).get("exec_module") is self:
            del self._loader.exec_module
            if self._replaced is not None:
                self._loader.exec_module = self._replaced

    def __reduce__(self) -> tuple[object, ...]:
        """A spec that was found and never loaded pickles with its loader's own method."""
        return getattr, (self._loader, "exec_module")

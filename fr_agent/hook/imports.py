"""Runs a callback when the job imports a module, so that the hook never imports it first."""

from __future__ import annotations

import sys

from fr_agent.hook.guard import contained, hide_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    def __init__(self) -> None:
        self._after: dict[str, Callable[[ModuleType], None]] = {}
        self._before: dict[str, Callable[[], object]] = {}
        self._searching: set[str] = set()

    def watch(
        self,
        name: str,
        after: Callable[[ModuleType], None],
        before: Callable[[], object] | None = None,
    ) -> None:
        self._after[name] = after
        if before:
            self._before[name] = before
        if name in sys.modules:
            self._run_before(name)
            self._run_after(name, sys.modules[name])

    def _run_before(self, name: str) -> None:
        with contained:
            if name in self._before:
                self._before.pop(name)()

    def _run_after(self, name: str, module: ModuleType) -> None:
        with contained:
            if name in self._after:
                self._after.pop(name)(module)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another watcher of this kind may ask us in turn.
        if name not in self._after or name in self._searching:
            return None
        self._searching.add(name)
        try:
            for finder in sys.meta_path:
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    with contained:
                        self._follow(name, spec)
                    return spec
        finally:
            self._searching.discard(name)
        return None

    def _follow(self, name: str, spec: ModuleSpec) -> None:
        if spec.loader is not None:
            spec.loader.exec_module = _Execution(self, name, spec.loader)  # type: ignore[method-assign]


class _Execution:
    """Stands in for a loader's `exec_module` until it has run the watched module."""

    def __init__(self, watcher: ImportWatcher, name: str, loader: Any) -> None:
        self._watcher, self._name, self._loader = watcher, name, loader
        self._execute, self._replaced = loader.exec_module, vars(loader).get("exec_module")

    def __call__(self, module: ModuleType) -> None:
        ours = module.__name__ == self._name  # a loader may serve many modules
        if ours:
            self._step_aside()
            self._watcher._run_before(self._name)
        try:
            self._execute(module)
        except BaseException as error:
            hide_frame(error)
            raise
        if ours:
            self._watcher._run_after(self._name, module)

    def _step_aside(self) -> None:
        if vars(self._loader).get("exec_module") is self:
            del self._loader.exec_module
            if self._replaced is not None:
                self._loader.exec_module = self._replaced

    def __reduce__(self) -> tuple[object, ...]:
        """A spec that was found and never loaded pickles with its loader's own method."""
        return getattr, (self._loader, "exec_module")

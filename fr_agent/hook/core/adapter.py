"""What an adapter declares, and the state that it is in."""

from __future__ import annotations

from fr_agent.hook.core import switches
from fr_agent.hook.core.guard import Contained
from fr_agent.hook.core.patches import Change, Patch, Variable
from fr_agent.hook.core.wrappers import observing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    from fr_agent.hook.core.patches import Make

    F = TypeVar("F", bound=Callable[..., object])

ACTIVE, OFF, DEGRADED, FAILED = "active", "off", "degraded", "failed"


class Adapter(Contained):
    """Teaches the hook one library or one signal. `with adapter:` contains its own failures."""

    def __init__(
        self,
        module: str,
        purpose: str,
        *,
        ran_on: str,
        misses: str = "",
        needs: tuple[str, ...] = (),
        frames: dict[str, tuple[str, ...]] | None = None,
        also_on: tuple[str, ...] = (),
    ) -> None:
        """`module` is its `__name__`, whose last part names it and its switch.

        `ran_on`: the releases that it has run on.
        `misses`: what cannot be seen without it, if that could change a verdict.
        `needs`: the adapters without which it stays off.
        `frames`: how its library shows in a stack, by the roles of diagnose/state/libraries.py.
        `also_on`: further values of its switch.
        """
        super().__init__()
        self.name, self.purpose, self.ran_on = module.rpartition(".")[2], purpose, ran_on
        self.misses, self.needs, self.frames = misses, needs, frames or {}
        self.changes: list[Change] = []
        self.handlers: list[tuple[str, Callable[..., object]]] = []
        self.limit = ""  # why it does less than it could at present
        self.runs = False
        self._also_on = also_on
        self._stopped = OFF, ""

    # Declarations.

    def on(self, event: str) -> Callable[[F], F]:
        """Call a function at one of the events of events.py, or once a module is imported."""

        def add(function: F) -> F:
            self.handlers.append((event, function))
            return function

        return add

    def change(self, what: str, purpose: str) -> Change:
        self.changes.append(change := Change(what, purpose))
        return change

    def variable(self, name: str, purpose: str) -> Variable:
        self.changes.append(variable := Variable(name, purpose))
        return variable

    def replace(self, module: str, names: str, purpose: str, make: Make, **options: Any) -> Patch:
        """It is applied once the job has imported the module. `Patch` has the options."""
        self.changes.append(patch := Patch(module, names, purpose, make, **options))
        return patch

    def observe(
        self,
        module: str,
        names: str,
        purpose: str,
        before: Callable[..., Any],
        returned: Callable[[Any, Any], object] | None = None,
        raised: Callable[[Any, BaseException], object] | None = None,
        **options: Any,
    ) -> Patch:
        """The same, with a wrapper that only watches. `observing` describes the callbacks."""

        def make(owner: Any, name: str) -> Callable[..., Any]:
            return observing(getattr(owner, name), name, self, before, returned, raised)

        return self.replace(module, names, purpose, make, **options)

    def patches(self) -> list[Patch]:
        return [change for change in self.changes if isinstance(change, Patch)]

    # State.

    def switch(self) -> bool | None:
        """FR_AGENT_<NAME>, or None if it is not set."""
        return switches.read(self.name.upper(), self._also_on)

    def turn_off(self, reason: str = "") -> None:
        self._stop(OFF, reason)

    def fail(self, reason: str) -> None:
        """For good."""
        self._stop(FAILED, reason)

    def _stop(self, state: str, reason: str) -> None:
        self.runs, self._stopped = False, (state, reason)
        for change in reversed(self.changes):
            with self:
                change.undo()

    def state(self) -> tuple[str, str]:
        """With its reason."""
        if not self.runs:
            return self._stopped
        if missing := [name for patch in self.patches() for name in patch.missing]:
            works = any(change.is_made for change in self.changes)
            return DEGRADED if works else FAILED, f"there is no {', '.join(missing[:3])}"
        reason = self.limit or self.problem
        return DEGRADED if reason else ACTIVE, reason

"""Functions that take the place of the job's, and still bind, pickle and mock as those did."""

from __future__ import annotations

import sys

from fr_agent.hook.core.guard import hide_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from fr_agent.hook.core.guard import Contained

_NOTHING: Any = object()


def observing(
    original: Callable[..., Any],
    name: str,
    guard: Contained,
    before: Callable[..., Any],
    returned: Callable[[Any, Any], object] | None = None,
    raised: Callable[[Any, BaseException], object] | None = None,
) -> Callable[..., Any]:
    """A function whose result and errors are the original's.

    `before` gets its arguments. The other two get what `before` gave, and the result or the error.
    """
    # Popen calls some methods from __del__, when this module's globals may be gone.
    nothing, hide = _NOTHING, hide_frame

    def wrapper(self: Any = nothing, /, *args: Any, **kwargs: Any) -> Any:
        args, state = args if self is nothing else (self, *args), nothing
        problem = guard.problem
        with guard:
            state = before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide(error)
            if state is nothing:
                guard.problem = problem  # both refused the arguments, so the fault is the caller's
            elif raised:
                with guard:
                    raised(state, error)
            raise
        if returned and state is not nothing:
            with guard:
                returned(state, result)
        return result

    # pybind11 takes a Python function on the class for a subclass's override, and calls it again
    # unless the running frame has the method's name and `self` as its first argument.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    return wrapper


class _BuiltIn:
    """Stands in for a built-in function. A Python one would become a method in a class's body."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call, self._hide = call, hide_frame

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(*args, **kwargs)
        except BaseException as error:
            self._hide(error)
            raise

    def __reduce__(self) -> str:
        name: str = vars(self)["__name__"]
        return name


def resembling(function: Any, owner: Any, name: str) -> Any:
    """Make a function look like the one that `owner` has under this name."""
    original, in_a_module = getattr(owner, name), isinstance(owner, type(sys))
    if in_a_module and not isinstance(original, type(resembling)):
        function = _BuiltIn(function)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(function, attribute, getattr(original, attribute, name) or "")
    if in_a_module:  # pickle finds a function by these
        function.__module__, function.__name__, function.__qualname__ = owner.__name__, name, name
    function.__wrapped__ = original
    return function

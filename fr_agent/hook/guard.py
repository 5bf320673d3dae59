"""Keeps the hook's own failures, and its own frames, away from the job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from fr_agent.hook.builtin import posix, thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, TracebackType
    from typing import Any

_HOOK = f"{__file__.rpartition('/')[0]}/"


def _code_of(handler: Any) -> object:
    """Only of the kinds whose attributes run none of the job's code."""
    if type(handler).__name__ in ("partial", "method"):
        return _code_of(handler.func if type(handler).__name__ == "partial" else handler.__func__)
    return handler.__code__ if type(handler) is type(_code_of) else None


def is_signal_handler(frame: FrameType) -> bool:
    """It is installed as one, or was passed the frame that it interrupted."""
    code, caller = frame.f_code, frame.f_back
    if code.co_filename.startswith(_HOOK):
        return False
    if any(_code_of(_signal.getsignal(n)) is code for n in range(1, _signal.NSIG)):
        return True
    if thread.get_native_id() != posix.getpid():
        return False  # reading another thread's variables could free their old values here
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1]
    values = (v if type(v) is tuple else (v,) for v in map(frame.f_locals.get, names))
    return caller is not None and any(item is caller for value in values for item in value)


def from_signal_handler(traceback: TracebackType | None) -> bool:
    """The job's handlers run inside our code too, and what they raise is the job's."""
    while traceback is not None:
        if is_signal_handler(traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False


class Contained:
    """A context that counts an exception and swallows it. FR_AGENT_DEBUG also prints it."""

    failures = 0

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        try:
            if from_signal_handler(traceback):
                return False
        except Exception:
            pass  # no import works while Python shuts down, nor much else without memory
        self.failures += 1
        if os.environ.get("FR_AGENT_DEBUG"):
            print("fr-agent hook failed:", file=sys.__stderr__)
            sys.__excepthook__(type(error), error, traceback)
        return True


contained = Contained()


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of the traceback, before a bare `raise`."""
    if error.__traceback__ is not None:
        # Not by assignment, which a frozen dataclass refuses.
        BaseException.with_traceback(error, error.__traceback__.tb_next)


_NOTHING: Any = object()


class _Function:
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


def wrap(
    owner: Any,
    name: str,
    before: Callable[..., Any],
    returned: Callable[[Any, Any], None] | None = None,
    raised: Callable[[Any, BaseException], None] | None = None,
) -> Callable[..., Any]:
    """Observe a function or method of the job's, whose result and errors stay as they are.

    `before` gets its arguments. The other two get what `before` gave, and the result or the error.
    """
    # Popen calls some methods from __del__, when this module's globals may be gone.
    original, guard, nothing, hide = getattr(owner, name), contained, _NOTHING, hide_frame

    def wrapper(self: Any = nothing, /, *args: Any, **kwargs: Any) -> Any:
        args, state = args if self is nothing else (self, *args), None
        with guard:
            state = before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide(error)
            if raised:
                with guard:
                    raised(state, error)
            raise
        if returned:
            with guard:
                returned(state, result)
        return result

    # pybind11 takes a Python function on the class for a subclass's override, and calls it again
    # unless the running frame has the method's name and `self` as its first argument.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    stand_in(owner, name, wrapper)
    return wrapper


def stand_in(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Replace a function with one that binds, pickles and describes itself as the original does."""
    original, in_a_module = getattr(owner, name), isinstance(owner, type(sys))
    binds = not in_a_module or isinstance(original, type(wrap))
    installed: Any = function if binds else _Function(function)
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(installed, attribute, getattr(original, attribute, name) or "")
    if in_a_module:  # pickle finds a function by these
        installed.__module__, installed.__name__ = owner.__name__, name
        installed.__qualname__ = name
    installed.__wrapped__ = original
    setattr(owner, name, installed)


def untraced(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of a wrapper, as it is out of the method inside."""
    frames = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))

"""Keeps the hook's own failures, and its own frames, away from the job."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType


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
        self.failures += 1
        if os.environ.get("FR_AGENT_DEBUG"):
            print("fr-agent hook failed:", file=sys.__stderr__)
            sys.__excepthook__(type(error), error, traceback)
        return True


contained = Contained()


def hide_frame(error: BaseException) -> None:
    """Take a wrapper's frame out of the traceback, before a bare `raise`."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next

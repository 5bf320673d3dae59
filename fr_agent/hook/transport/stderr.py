"""Writes verdicts to the job's standard error, if it has asked for that."""

from __future__ import annotations

from fr_agent.hook.core.builtin import posix
from fr_agent.hook.transport import descriptors


def _file() -> tuple[int, int] | None:
    try:
        found = posix.fstat(2)
    except OSError:
        return None
    return found.st_dev, found.st_ino


_original = _file()


def write(text: bytes) -> None:
    """Does nothing once the job has put another file under that descriptor."""
    try:
        while text and _original and _file() == _original:
            text = text[descriptors.write(2, text) :]
    except OSError:
        pass

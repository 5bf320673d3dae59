"""The one reader of on and off."""

from __future__ import annotations

import os

_VALUES = {
    **dict.fromkeys(("1", "on", "true", "yes"), True),
    **dict.fromkeys(("0", "off", "false", "no"), False),
}

unreadable: dict[str, str] = {}  # a message for each variable whose value was not understood


def parse(text: str) -> bool:
    """Raises ValueError."""
    if (value := _VALUES.get(text.strip().lower())) is None:
        raise ValueError("expected on or off")
    return value


def text_of(name: str) -> str:
    return os.environ.get(f"FR_AGENT_{name}", "").strip().lower()


def read(name: str, also_on: tuple[str, ...] = ()) -> bool | None:
    """FR_AGENT_<name>, or None if it is not set. A value that cannot be read means off."""
    text = text_of(name)
    try:
        return (text in also_on or parse(text)) if text else None
    except ValueError:
        unreadable[name] = f"FR_AGENT_{name} is {text[:40]!r}, which is neither 0 nor 1"
        return False

"""Lets a job declare code that is meant to take long."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fr_agent.hook.core import events, loader
from fr_agent.hook.core.builtin import time
from fr_agent.hook.core.guard import contained
from fr_agent.hook.transport import pb

_open: dict[object, tuple[str, float]] = {}  # each one's name and deadline


def tell(left: str = "") -> None:
    """Report the open section that may last longest, or else the one that was just left."""
    for reporter in loader.lasting.get(events.RANK, ()) if _open or left else ():
        name, deadline = max(_open.copy().values(), key=lambda each: each[1], default=(left, 0.0))
        seconds = max(deadline - time.monotonic(), 0.0)
        reporter.set_section(
            pb.ReportRequest.slow_section(
                pb.SlowSection.name(name[:200]),
                pb.SlowSection.unix_ns(time.time_ns()),
                pb.SlowSection.open(bool(_open)),
                pb.SlowSection.seconds(seconds) if seconds < 1e9 else b"",
            ),
            opens=not left,
        )


@contextmanager
def slow_section(name: str = "slow section", seconds: float | None = None) -> Iterator[None]:
    """Declare that other ranks may have to wait for this code. It also decorates a function.

    No hang is reported on its account for `seconds`, or without them until the group's timeout
    nears. It does nothing in a job without the hook, or inside compiled code.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        yield
        return
    key, name = object(), str(name) or "slow section"
    _open[key] = name, time.monotonic() + (float("inf") if seconds is None else float(seconds))
    try:
        with contained:
            tell()
        yield
    finally:
        del _open[key]
        with contained:
            tell(name)

"""Keeps Python's garbage collector, and so the job's finalizers, off the hook's threads."""

from __future__ import annotations

import gc

from fr_agent.hook import builtin, native
from fr_agent.hook.guard import stand_in


def guard() -> None:
    """native/threads.c raises the thresholds while a thread of ours runs. The job never sees it."""
    if native.HAS_GIL and not hasattr(gc.get_threshold, "__wrapped__"):
        native.library.fr_guard_collector(builtin.gc.get_threshold, builtin.gc.set_threshold)
        stand_in(gc, "get_threshold", lambda: native.library.fr_job_thresholds())

"""native/threads.c raises the collector's thresholds while a thread of the hook's runs."""

from __future__ import annotations

import gc  # noqa: F401  # so that it is patched before the job imports it
import sys

from fr_agent.hook import native
from fr_agent.hook.core import builtin, events
from fr_agent.hook.core.adapter import Adapter

# In 3.12 any thread may run a collection that another has scheduled, of any generation that is due.
_GENERATIONS = 3 if sys.version_info[:2] == (3, 12) else 1

adapter = Adapter(
    __name__,
    "Keeps garbage collection, and so the job's finalizers, off the hook's threads",
    ran_on="Python 3.10 to 3.13",
)
_THRESHOLDS = adapter.change(
    "The collector's thresholds",
    "Are higher while a thread of the hook's runs, so the job's next allocation collects instead",
)
adapter.replace(
    "gc",
    "get_threshold",
    "Always gives the job's own values",
    lambda *_: lambda: native.library.fr_job_thresholds(),
    on_request=True,
)
adapter.replace(
    "gc",
    "set_threshold",
    "Keeps new thresholds higher too, while a thread of the hook's runs",
    lambda *_: lambda *values: native.library.fr_set_job_thresholds(values),
    on_request=True,
)


@adapter.on(events.RANK)
def _guard(_reporter: object) -> None:
    guard = native.library.fr_guard_collector
    if not native.HAS_GIL:
        adapter.turn_off("this Python has no GIL")
    elif not _THRESHOLDS.is_made:
        guard(builtin.gc.get_threshold, builtin.gc.set_threshold, _GENERATIONS)
        _THRESHOLDS.record(lambda: guard(builtin.gc.get_threshold, builtin.gc.set_threshold, 0))
        for patch in adapter.patches():  # only now can the library answer them
            patch.apply()

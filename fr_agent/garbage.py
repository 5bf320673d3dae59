"""The one place that steers Python's cycle collector.

A dump is tens of thousands of short-lived containers, and a large job millions, none of them in a
cycle. Collecting by counts of objects would scan them again and again, so daemons go by the clock.
"""

import gc
import time

_EVERY_SECONDS = 30.0
_collected_at = time.monotonic()


def stop_automatic_collection() -> None:
    gc.freeze()
    gc.disable()


def collect_if_due() -> None:
    """An expired job's rings and traces are held in cycles, some of them gRPC's."""
    global _collected_at
    if time.monotonic() - _collected_at >= _EVERY_SECONDS:
        _collected_at = time.monotonic()
        gc.collect()

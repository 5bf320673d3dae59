"""Runs a service until it is told to stop."""

import gc
import logging
import signal
import sys
from collections.abc import Callable

from fr_agent.daemon.service import Service
from fr_agent.export import systemd

log = logging.getLogger(__name__)


def quieten_collector() -> None:
    """A dump is tens of thousands of short-lived containers, none of them in a cycle.

    So the collector all but stops, and `Service` runs it by the clock.
    """
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    sys.setswitchinterval(0.002)  # a scrape waits this long each time it wants the GIL back


def run_until_stopped(make: Callable[[], Service], what: str) -> None:
    stops = {signal.SIGTERM, signal.SIGINT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        stops.add(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # before any thread exists
    with make():
        quieten_collector()
        log.info("%s", what)
        systemd.notify("READY=1")
        log.info("stopping on %s", signal.Signals(signal.sigwait(stops)).name)
        systemd.notify("STOPPING=1")

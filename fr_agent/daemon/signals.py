"""Runs a service until it is told to stop."""

import logging
import signal

from fr_agent.config import Settings
from fr_agent.daemon.service import Service
from fr_agent.export import logs, systemd

log = logging.getLogger(__name__)


def run_until_stopped(service: type[Service], settings: Settings, what: str) -> int:
    logs.configure(settings.log_format, settings.log_level)
    stops = {signal.SIGTERM, signal.SIGINT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        stops.add(signal.SIGHUP)
    # Slurm's --signal may reach every process of a job. The mask must be set before any thread is.
    signal.pthread_sigmask(signal.SIG_BLOCK, {*stops, signal.SIGUSR1, signal.SIGUSR2})
    with service(settings):
        log.info("%s", what)
        systemd.notify("READY=1")
        log.info("stopping on %s", signal.Signals(signal.sigwait(stops)).name)
        systemd.notify("STOPPING=1")
    return 0

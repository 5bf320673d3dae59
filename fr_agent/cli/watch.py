import argparse

from fr_agent.cli import options as shared
from fr_agent.daemon.service import log_findings
from fr_agent.daemon.signals import run_until_stopped
from fr_agent.daemon.watch import Watch
from fr_agent.export import logs
from fr_agent.export.traces import traces_from_environment
from fr_agent.health import Health


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_settings(parser, *shared.REMOTE, *shared.OUTPUTS)


def main(options: argparse.Namespace) -> int:
    settings, health = shared.settings(options), Health()
    logs.configure(settings.log_format, settings.log_level)

    def make() -> Watch:
        traces = traces_from_environment(settings, health, collectives=False)
        return Watch(settings, health, traces, log_findings(settings))

    run_until_stopped(make, f"watching {settings.agents}")
    return 0

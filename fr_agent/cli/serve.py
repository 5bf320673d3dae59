import argparse

from fr_agent.cli import options as shared
from fr_agent.daemon.node import Daemon
from fr_agent.daemon.service import log_findings
from fr_agent.daemon.signals import run_until_stopped
from fr_agent.export import logs
from fr_agent.export.traces import traces_from_environment
from fr_agent.health import Health


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A job joins it with FR_AGENT_SOCKET=PATH, or fr_agent.hook.install()."
    network = ("query_address", "token_file", "tls_cert", "tls_key", "tls_ca")
    shared.add_settings(parser, *shared.NODE, *shared.OUTPUTS, *network)


def main(options: argparse.Namespace) -> int:
    settings, health = shared.settings(options), Health()
    logs.configure(settings.log_format, settings.log_level)
    run_until_stopped(
        lambda: Daemon(
            settings, health, traces_from_environment(settings, health), log_findings(settings)
        ),
        f"serving {settings.socket}, with metrics on {settings.metrics_address or 'no address'}",
    )
    return 0

import argparse
import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from fr_agent import config, launch
from fr_agent.cli import options as shared
from fr_agent.config import Settings
from fr_agent.daemon.embedded import Embedded
from fr_agent.errors import AgentError, ConfigError
from fr_agent.export import logs, terminal
from fr_agent.export.console import say
from fr_agent.text import printable

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "fr-agent run [options] -- CMD ..."
    parser.add_argument(
        "--abort-on-hang",
        action="store_true",
        help="once a culprit has blocked the job for --stall-after, end it and exit with 124",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the report as JSON")
    private = {"socket": "a private one", "metrics_address": "off", "page_address": "off"}
    shared.add_settings(parser, *shared.OUTPUTS, *shared.NODE, **private)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="the job")


def main(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    given = config.given(vars(options), os.environ, _warn)
    if not command:
        raise ConfigError(
            "there is no command to run", "For example: fr-agent run -- torchrun train.py"
        )
    if options.abort_on_hang and "stall_after" not in given:
        advice = "Choose one longer than any wait that is normal in this job."
        raise ConfigError("--abort-on-hang needs an explicit --stall-after", advice)
    if options.report:
        shared.write_file(options.report, b"")  # find out now, not after the job
    child = launch.Child()
    with ExitStack() as stack:
        # FR_AGENT_SOCKET names the node's daemon, which this one must not displace.
        given["socket"] = options.socket or _private_socket(stack)
        settings = Settings(
            **{"metrics_address": "", "page_address": "", **given, "query_address": ""}
        )
        logs.configure(settings.log_format, settings.log_level, prefix="fr-agent:")
        daemon = stack.enter_context(Embedded(settings))
        child.start(command, launch.hooked_environment(settings.socket))
        code = child.wait(lambda: options.abort_on_hang and daemon.should_abort())
        daemon.conclude()
        report = daemon.report()
        try:
            if options.report:
                shared.write_file(options.report, shared.as_json(report))
        except AgentError as error:
            log.error("%s", error)
        rank_pids = [] if options.socket else daemon.spool.pids()
        if code is None:
            child.end(rank_pids)
    # Print the verdict again: the launcher's tracebacks have pushed it off the screen.
    unresolved = [f for f in report.findings if f.severity == "critical" and not f.resolved_at]
    if code is None:
        say(terminal.headlines(unresolved))
    elif unresolved or report.throws:
        say("\n" + terminal.verdict(report, unresolved, settings))
    return launch.ABORTED if code is None else code


def _warn(error: ConfigError) -> None:
    """A stray variable must not keep the job from starting."""
    say(printable(f"fr-agent: {error}, and is ignored. {error.advice}") + "\n")


def _private_socket(stack: ExitStack) -> str:
    # A socket's path is short, and schedulers set long TMPDIRs.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    folder = tempfile.TemporaryDirectory(prefix="fr-agent-", dir=parent, ignore_cleanup_errors=True)
    return os.path.join(stack.enter_context(folder), "agent.sock")

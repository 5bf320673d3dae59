"""Findings on standard error: as plain text under `run`, and as log entries in a daemon."""

import logging
import sys
from contextlib import suppress

import msgspec

from fr_agent.context import Context
from fr_agent.export import terminal
from fr_agent.export.output import Event, Output

log = logging.getLogger(__name__)


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


class Console(Output):
    name = "console"
    event_types = ("opened", "changed", "closed")

    def __init__(self, context: Context) -> None:
        self._settings, self._plain = context.settings, context.command == "run"
        self._errors_shown: object = None

    def handle(self, event: Event) -> None:
        finding, report = event.finding, event.job.report
        fields: dict[str, object] = {"job": report.job}
        if event.type != "closed":
            # Findings of one diagnosis share its errors, which `run` prints once.
            if self._plain and report.errors is self._errors_shown:
                report = msgspec.structs.replace(report, errors=[], throws=[])
            self._errors_shown = event.job.report.errors
            text = terminal.verdict(report, [finding], self._settings)
            level = logging.ERROR if finding.severity == "critical" else logging.WARNING
            fields["finding"] = msgspec.to_builtins(finding, str_keys=True)
        elif finding.resolved_at:
            text, level = terminal.resolution(report.job, finding), logging.INFO
        else:
            return
        if self._plain:
            say(text)
        else:
            log.log(level, "%s", text.strip(), extra={"fields": fields})

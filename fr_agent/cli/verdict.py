"""How `inspect` and `analyze` give their report."""

import argparse
from pathlib import Path

from fr_agent.cli import options as shared
from fr_agent.export import terminal
from fr_agent.model import Incident


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 without a critical finding, 1 with one, and 2 on unusable input."
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the incident page")


def show(incident: Incident, options: argparse.Namespace) -> int:
    """Returns the exit code."""
    if options.json:
        shared.print_json(incident.report)
    else:
        print(terminal.whole(incident.report), end="")
    if options.html:
        from fr_agent.export.html import render_incident

        shared.write_file(options.html, render_incident(incident).encode())
    return any(finding.severity == "critical" for finding in incident.report.findings)

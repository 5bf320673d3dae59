import argparse
import sys
import time
from pathlib import Path

from fr_agent.cli import options as shared
from fr_agent.export import terminal
from fr_agent.sources import dump_files, incident_file

# Modules with `accepts(path)` and `read(paths, progress)`. The first that accepts a path reads all.
READERS = [incident_file, dump_files]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 without a critical finding, 1 with one, and 2 on unusable input."
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files or folders")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the incident page")


def _progress() -> dump_files.Progress:
    shown_at = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= 1.0:
            shown_at = time.monotonic()
            print(f"Read {done} of {total} dumps.", file=sys.stderr, flush=True)

    return show


def main(options: argparse.Namespace) -> int:
    reader = next(reader for reader in READERS if any(map(reader.accepts, options.paths)))
    incident = reader.read(options.paths, _progress())
    if options.json:
        shared.print_json(incident.report)
    else:
        print(terminal.whole(incident.report), end="")
    if options.html:
        from fr_agent.export.html import render_incident

        shared.write_file(options.html, render_incident(incident).encode())
    return any(finding.severity == "critical" for finding in incident.report.findings)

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
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="dump files, folders or archives of them (tar, tar.gz, zip), or a saved incident",
    )
    parser.add_argument(
        "--numbered-from",
        type=int,
        choices=(0, 1),
        help="the number in the name of rank 0's file, where the dumps do not show it",
    )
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
    if reader is dump_files:
        incident = dump_files.read(options.paths, _progress(), options.numbered_from)
    else:
        incident = reader.read(options.paths, _progress())
    if options.json:
        shared.print_json(incident.report)
    else:
        print(terminal.whole(incident.report), end="")
    if options.html:
        from fr_agent.export.html import render_incident

        shared.write_file(options.html, render_incident(incident).encode())
    return any(finding.severity == "critical" for finding in incident.report.findings)

import argparse
import gc
import sys
import time
from pathlib import Path

from fr_agent.cli import options as shared
from fr_agent.errors import AgentError
from fr_agent.export import terminal
from fr_agent.sources import dump_files
from fr_agent.store.incidents import is_incident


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
    gc.disable()  # millions of objects, and no cycles
    saved = [path for path in options.paths if is_incident(path)]
    if saved and len(options.paths) > 1:
        raise AgentError(f"{saved[0]} is an incident, which is replayed alone")
    incident = (
        dump_files.replay(saved[0])
        if saved
        else dump_files.analyze_dumps(options.paths, _progress())
    )
    if options.json:
        shared.print_json(incident.report)
    else:
        print(terminal.whole(incident.report), end="")
    if options.html:
        from fr_agent.export.html import render_incident

        shared.write_file(options.html, render_incident(incident).encode())
    return any(finding.severity == "critical" for finding in incident.report.findings)

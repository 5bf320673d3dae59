import argparse
import sys
from pathlib import Path

from fr_agent.cli import options as shared
from fr_agent.errors import AgentError
from fr_agent.export import terminal
from fr_agent.export.html import render_incident
from fr_agent.store.incidents import Incidents, load
from fr_agent.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="the one to show, or `last`")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the incident's page")
    shared.add_settings(parser, "state_dir", "trace_url")


def _clip(summary: str) -> str:
    return summary if len(summary) <= 160 else summary[:159] + "…"


def main(options: argparse.Namespace) -> int:
    settings = shared.settings(options)
    saved = Incidents(settings.state_path)
    summaries, notes = saved.summaries()
    if options.id is None and not options.html:
        for note in notes:
            print(printable(f"fr-agent: {note}"), file=sys.stderr)
        if options.json:
            shared.print_json(summaries)
        elif summaries:
            rows = [
                [s.id, terminal.when(s.saved_at), s.job, s.kind, _clip(s.summary)]
                for s in summaries
            ]
            print(terminal.table([["ID", "SAVED", "JOB", "KIND", "VERDICT"], *rows]), end="")
        else:
            print(printable(f"No incident is saved in {saved.directory}."))
        return 0
    newest = options.id in ("last", None) and summaries
    path = saved.path(
        max(summaries, key=lambda s: s.saved_at).id if newest else options.id or "last"
    )
    if not path.exists():
        advice = "List them with `fr-agent incidents`, with the daemon's --state-dir."
        which = "" if options.id in ("last", None) else f" {options.id}"
        raise AgentError(f"there is no incident{which} in {saved.directory}", advice)
    incident = load(path)
    if options.html:
        shared.write_file(options.html, render_incident(incident, settings.trace_url).encode())
    if options.json:
        shared.print_json(incident.report)
    else:
        print(terminal.whole(incident.report, settings) + printable(f"File: {path}"))
    return 0

"""What a notification says."""

from fr_agent.config import Settings
from fr_agent.export import terminal
from fr_agent.export.links import host_of, line_of, links
from fr_agent.model import Finding, JobState
from fr_agent.text import printable

_MAX_TEXT = 2900  # Slack refuses a block of over 3,000 characters
_MAX_LINE = 400
_FOR_SLACK = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@\u200b"})
_FOR_ANY = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "@\u200b"})


def inert(text: str) -> str:
    """For a receiver that may or may not read markup: it can mention nobody and link nothing."""
    return printable(text[:_MAX_TEXT]).translate(_FOR_ANY)


def _text(event: str, finding: Finding, job: JobState, settings: Settings) -> str:
    closed = "RESOLVED" if finding.resolved_at else "CLOSED"
    state = {"opened": finding.severity.upper(), "closed": closed}.get(event, event.upper())
    owner = f" (owner: {job.snapshot.owner})" if job.snapshot.owner else ""
    lines = [f"{state} {finding.kind} in job {job.report.job}{owner}", finding.summary]
    if event != "closed":
        line = line_of(finding, job.report)
        lines += [f"Line: {line}"] * bool(line) + [finding.advice]
        lines += [f"{name.title()}: {url}" for name, url in links(finding, settings).items()]
        lines += [f"Evidence: {terminal.incident_command(finding, settings)}"] * bool(
            finding.incident
        )
    safe = (printable(line[:_MAX_LINE]).replace("\n", " ").translate(_FOR_SLACK) for line in lines)
    return "\n".join(safe)[:_MAX_TEXT]


def message(event: str, finding: Finding, job: JobState, settings: Settings) -> dict[str, object]:
    return {
        "schema": 1,
        "event": event,
        "job": job.report.job,
        "attempt": finding.attempt,
        "owner": job.snapshot.owner,
        "host": host_of(finding),
        "line": line_of(finding, job.report),
        "links": links(finding, settings),
        "text": _text(event, finding, job, settings),
        "finding": finding,
    }

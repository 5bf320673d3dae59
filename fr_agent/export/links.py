"""Where a person finds more about a finding."""

from fr_agent.config import UNIX, Settings, join_address, split_address
from fr_agent.model import Finding, Report
from fr_agent.text import trace_link


def _site(address: str, settings: Settings) -> str:
    if not address or address.startswith(UNIX):
        return ""
    host, port = split_address(address)
    return f"http://{join_address(settings.node if host in ('0.0.0.0', '::') else host, port)}"


def runbook(settings: Settings) -> str:
    site = _site(settings.metrics_address, settings)
    return settings.runbook_url or (site and f"{site}/runbook")


def links(finding: Finding, settings: Settings) -> dict[str, str]:
    pages = settings.page_url.rstrip("/") or _site(settings.page_address, settings)
    here = finding.incident and (settings.page_url or not finding.saved_on)
    found = {
        "incident": here and pages and f"{pages}/incidents/{finding.incident}",
        "trace": settings.trace_url
        and finding.trace_id
        and trace_link(settings.trace_url, finding.trace_id),
        "runbook": runbook(settings) and f"{runbook(settings)}#{finding.kind}",
    }
    return {name: url for name, url in found.items() if isinstance(url, str) and url}


def line_of(finding: Finding, report: Report) -> str:
    """The user's line at which a culprit failed or stands."""
    culprits = set(finding.culprit_ranks)
    origins = (group for group in report.errors if group.role == "origin")
    places = [group.place for group in origins if culprits.intersection(group.ranks)]
    stacks = (stack for stack in finding.evidence.stacks if culprits.intersection(stack.ranks))
    return next(filter(None, [*places, *(each.frames[0] for each in stacks if each.frames)]), "")


def host_of(finding: Finding) -> str:
    """The one host to look at, if there is one."""
    hosts = (
        finding.remedy.hosts if finding.remedy and finding.remedy.hosts else finding.evidence.hosts
    )
    return hosts[0] if len(hosts) == 1 and not finding.evidence.tie else ""

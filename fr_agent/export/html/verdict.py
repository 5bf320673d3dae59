"""The findings, and who waits for whom."""

from fr_agent.export.html.markup import (
    Content,
    Html,
    clip,
    duration,
    left_out,
    moment,
    rank_chip,
    section,
    tag,
)
from fr_agent.export.html.roles import Roles, parts
from fr_agent.model import Finding, Report
from fr_agent.text import count, name_ranks, sentence

MAX_FINDINGS = 20
MAX_ITEMS = 24


def verdict(report: Report) -> Html:
    clean = tag("article.card.finding", tag("p.summary", "No fault was found in what was seen."))
    return tag(
        "section",
        [_finding(finding) for finding in report.findings[:MAX_FINDINGS]] or clean,
        left_out(len(report.findings), MAX_FINDINGS, "finding"),
        id="verdict",
    )


def caveats(report: Report, more_notes: tuple[str, ...]) -> Html | None:
    coverage, notes = report.coverage, []
    if coverage.reporting < coverage.world_size:
        unheard = count(coverage.world_size - coverage.reporting, "rank")
        notes.append(f"Nothing was heard from {unheard}: neither healthy nor guilty.")
    if coverage.records_lost:
        notes.append(f"{count(coverage.records_lost, 'record')} lost before being read.")
    for node in coverage.unreachable:
        had = f" It last had {name_ranks(node.ranks)}." if node.ranks else ""
        notes.append(f"{node.host or node.address} did not answer: {node.reason}.{had}")
    notes = list(dict.fromkeys([*notes, *report.notes, *more_notes]))
    if not notes:
        return None
    items = tag("ul", (tag("li", note) for note in notes[:MAX_ITEMS]))
    return tag("aside.notes", items, left_out(len(notes), MAX_ITEMS, "note"), id="notes")


def waits(roles: Roles) -> Html | None:
    distinct = {
        (tuple(wait.ranks), wait.at.text, tuple(wait.on)): wait
        for finding in roles.findings
        for wait in finding.evidence.waits
    }
    if not distinct:
        return None
    ordered = sorted(distinct.values(), key=lambda wait: roles.order(wait.on))
    rows = (
        tag(
            "li",
            tag("span.from", roles.chip(wait.ranks)),
            tag("span.arrow", clip(wait.at.text, 120)),
            tag("span.to", roles.chip(wait.on) if wait.on else tag("span.muted", "no known rank")),
        )
        for wait in ordered[:MAX_ITEMS]
    )
    more = left_out(len(ordered), MAX_ITEMS, "wait")
    return section("waits", "Who waits for whom", tag("ul.card.waits", rows), more)


def _finding(finding: Finding) -> Html:
    evidence = finding.evidence
    state = "critical" if finding.severity == "critical" else "warning"
    when = [f"found {moment(finding.detected_at)}"] if finding.detected_at else []
    if evidence.blocked_seconds:
        when.append(f"blocked for {duration(evidence.blocked_seconds)}")
    if finding.resolved_at is not None:
        state = "resolved"
        when.append(f"resolved {moment(finding.resolved_at)}")
    sides = (
        tag("li", rank_chip(side.ranks), tag("code", clip(side.text, 400)))
        for side in evidence.sides[:MAX_ITEMS]
    )
    return tag(
        f"article.card.finding.{state}",
        tag(
            "p.kind",
            tag("span.badge", state),
            tag("strong", sentence(finding.kind.replace("_", " ").replace("gpu", "GPU"))),
            tag("span.muted", " · ".join(when)),
        ),
        tag("p.summary", finding.summary),
        tag("p.advice", finding.advice) if finding.advice else None,
        tag("p.tie", "A tie: the evidence does not say which side is wrong.")
        if evidence.tie
        else None,
        tag("ul.sides", sides) if evidence.sides else None,
        left_out(len(evidence.sides), MAX_ITEMS, "side"),
        tag("dl.facts", (tag("div", tag("dt", k), tag("dd", v)) for k, v in _facts(finding))),
    )


def _facts(finding: Finding) -> list[tuple[str, Content]]:
    evidence = finding.evidence
    named = "Tied" if evidence.tie else "Culprit" if finding.severity == "critical" else "Cause"
    facts: list[tuple[str, Content]] = [
        (label, rank_chip(ranks, role))
        for label, (role, ranks) in zip((named, "Suspect", "Waiting"), parts(finding), strict=True)
        if ranks
    ]
    if evidence.unknown_ranks:
        facts.append(("Not visible", rank_chip(evidence.unknown_ranks)))
    for label, names in (("Host", evidence.hosts), ("GPU", evidence.gpus)):
        if names:
            rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
            facts.append((label, tag("code", ", ".join(names[:4]) + rest)))
    if finding.blame != "unknown":
        facts.append(("Points at", f"the {finding.blame}"))
    if finding.trace_id:
        facts.append(("Trace", tag("code", finding.trace_id)))
    return facts

"""Verdicts and tables as text. Whatever a job supplied is escaped, so it stays text."""

import os
import re
import shlex
import time
from collections.abc import Sequence

from fr_agent.config import Settings
from fr_agent.model import ErrorGroup, Finding, Rank, Report, Snapshot
from fr_agent.text import count, name_ranks, printable, sentence

_FRAMES = 6
_STACKS = 3
_ERROR_GROUPS = 10
_MESSAGE_LINES = 4
_RANK_ROWS = 64
_PACKAGE_FOLDERS = re.compile(r"[^\s(]*(?:-packages|/lib/python[^/]*(?!.*-packages/))/")
_DEFAULTS = Settings()


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _frames(frames: Sequence[str], indent: str, limit: int = _FRAMES) -> list[str]:
    hidden = [f"({len(frames) - limit} more)"] if len(frames) > limit else []
    return [indent + _short(frame) for frame in [*frames[:limit], *hidden]]


def _short(frame: str) -> str:
    return _PACKAGE_FOLDERS.sub("", frame[:1000])[:240]


def _finding(finding: Finding, job: str, settings: Settings) -> list[str]:
    state = "RESOLVED" if finding.resolved_at else finding.severity.upper()
    lines = [f"fr-agent: {state} {finding.kind} in job {job}", f"  {finding.summary}"]
    evidence = finding.evidence
    if finding.waiting_ranks and finding.kind != "straggler":
        lasted = f", for {evidence.blocked_seconds:.0f} s" if evidence.blocked_seconds >= 1 else ""
        lines.append(f"  Waiting: {name_ranks(finding.waiting_ranks)}{lasted}.")
    if finding.suspect_ranks:
        lines.append(f"  Suspected, not blamed: {name_ranks(finding.suspect_ranks)}.")
    # An error brings its own backtrace, and where a straggler happens to be says little.
    if finding.kind not in ("exception", "rank_died", "straggler"):
        for stack in evidence.stacks[:_STACKS]:
            first, rest = stack.frames[0], stack.frames[1:]
            lines.append(f"  {sentence(name_ranks(stack.ranks))}, {stack.title}: {_short(first)}")
            lines += _frames(rest, "      ")
    lines.append(f"  {finding.advice}")
    if finding.incident:
        folder = settings.state_dir and os.path.abspath(settings.state_dir)
        flag = f" --state-dir {shlex.quote(folder)}" if folder else ""
        lines.append(f"  Evidence: fr-agent incidents {finding.incident}{flag}")
    if finding.trace_id:
        link = f"{settings.trace_url.rstrip('/')}/trace/" if settings.trace_url else ""
        lines.append(f"  Trace: {link}{finding.trace_id}")
    return lines


def _error(number: int, group: ErrorGroup, verb: str = "") -> list[str]:
    origin = group.role == "origin"
    first, *more = group.message.strip().splitlines() or [""]
    title = f"#{number}{', the origin' if origin else ''} ({name_ranks(group.ranks)}){verb}"
    lines = [f"  {title}: {group.type}{': ' * bool(first)}{first[: 500 if origin else 200]}"]
    if origin:
        lines += _frames([line[:200] for line in more], "      | ", _MESSAGE_LINES)
        lines += _frames(group.backtrace, "      at ") + _frames(group.causes, "      ", 4)
    elif group.place:
        lines.append(f"      at {group.place}")
    return lines + _frames(group.native_backtrace, "      C++ ", _FRAMES if origin else 2)


def _errors(report: Report) -> list[str]:
    lines = []
    if groups := report.errors:
        total = sum(group.count for group in groups) + report.errors_hidden
        ranks = {number for group in groups for number in group.ranks}
        lines.append(
            f"{count(total, 'error')} on {count(len(ranks), 'rank')}, "
            f"of {count(len(groups), 'kind')}."
        )
        for number, group in enumerate(groups[:_ERROR_GROUPS], 1):
            lines += _error(number, group)
        if hidden := sum(group.count for group in groups[_ERROR_GROUPS:]) + report.errors_hidden:
            lines.append(f"  {count(hidden, 'more error')} hidden.")
    if report.throws:
        lines.append(f"C++ exceptions were thrown at {count(len(report.throws), 'place')}.")
        for number, group in enumerate(report.throws[:_ERROR_GROUPS], 1):
            lines += _error(number, group, f", {count(group.count, 'time')}")
    return lines


def _text(lines: Sequence[str]) -> str:
    return "".join(f"{_one_line(line)}\n" for line in lines)


def verdict(report: Report, findings: Sequence[Finding], settings: Settings = _DEFAULTS) -> str:
    """Some of a report's findings, with its errors."""
    lines = [line for finding in findings for line in _finding(finding, report.job, settings)]
    return _text(lines + _errors(report))


def headlines(findings: Sequence[Finding]) -> str:
    return _text([f"fr-agent: ended the job. {finding.summary}" for finding in findings])


def resolution(job: str, finding: Finding) -> str:
    return _text([f"fr-agent: RESOLVED {finding.kind} in job {job}: the job has moved on."])


def _coverage(report: Report) -> list[str]:
    coverage = report.coverage
    lost = f", {count(coverage.records_lost, 'record')} lost" if coverage.records_lost else ""
    attempt = f", attempt {report.attempt}" if report.attempt != "0" else ""
    seen = f"{coverage.reporting} of {coverage.world_size} ranks seen"
    lines = [f"Job {report.job}{attempt}: {seen}{lost}."]
    for node in coverage.unreachable:
        its = f", with {name_ranks(node.ranks)}" if node.ranks else ""
        where = f"{node.host} at {node.address}" if node.host else node.address
        lines.append(f"Unreachable: {where}{its} ({node.reason}).")
    return lines + report.notes


def whole(report: Report, settings: Settings = _DEFAULTS) -> str:
    quiet = "" if report.findings else "No finding.\n"
    return _text(_coverage(report)) + quiet + verdict(report, report.findings, settings)


def table(rows: Sequence[Sequence[str]]) -> str:
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def doing(snapshot: Snapshot, rank: Rank) -> str:
    record = rank.pending[0] if rank.pending else rank.last
    if record is None:
        return "nothing recorded"
    group = snapshot.groups.get(record.group)
    position = f" #{record.seq}" if record.call.kind == "collective" else ""
    text = f"{record.call.op}{position} of {group.label if group else record.group}"
    if record.state == "abandoned":
        return f"abandoned {text}"
    if not rank.pending:
        return f"finished {text}"
    more = f", {len(rank.pending) - 1} more pending" if len(rank.pending) > 1 else ""
    return f"{'in' if record.state == 'scheduled' else record.state} {text}{more}"


def ranks(snapshot: Snapshot, report: Report) -> str:
    """A row for each rank; in a large job, the ones that findings name come first."""
    named = [
        n for finding in report.findings for n in finding.culprit_ranks + finding.suspect_ranks
    ]
    order = [n for n in dict.fromkeys([*named, *sorted(snapshot.ranks)]) if n in snapshot.ranks]
    rows = [["RANK", "HOST", "PID", "STATUS", "STILL", "GPU", "OPERATION"]]
    for rank in (snapshot.ranks[number] for number in sorted(order[:_RANK_ROWS])):
        stream = rank.stream if rank.gpu else "-"
        cells = [rank.rank, rank.host, rank.pid, rank.status, f"{rank.still_seconds:.0f} s", stream]
        rows.append([*map(str, cells), doing(snapshot, rank)])
    hidden = len(order) - _RANK_ROWS
    return table(rows) + (
        f"{count(hidden, 'more rank')}; --json lists all.\n" if hidden > 0 else ""
    )


def when(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))

"""The part that each rank has in a report, which decides its colour and its place in a list."""

from collections.abc import Collection, Iterable

from fr_agent.export.html.markup import Html, rank_chip
from fr_agent.model import Finding, Report

ORDER = ("culprit", "suspect", "waiting", "other")


class Roles:
    def __init__(self, report: Report) -> None:
        # Resolved findings and warnings do not colour ranks beside an open, critical one.
        active = [finding for finding in report.findings if finding.resolved_at is None]
        findings = active or report.findings
        self.findings = [f for f in findings if f.severity == "critical"] or findings
        self._roles: dict[int, str] = {}
        for finding in self.findings:
            for role, ranks in parts(finding):
                for rank in ranks:
                    self._roles[rank] = min(role, self.of(rank), key=ORDER.index)

    def of(self, rank: int) -> str:
        return self._roles.get(rank, "other")

    def order(self, ranks: Collection[int]) -> tuple[int, int]:
        """A sort key that puts culprits first."""
        return min(((ORDER.index(self.of(rank)), rank) for rank in ranks), default=(len(ORDER), 0))

    def chip(self, ranks: Iterable[int], limit: int = 6) -> Html:
        """Coloured only if all of the ranks have the same role."""
        ranks = list(ranks)
        roles = set(map(self.of, ranks))
        return rank_chip(ranks, roles.pop() if len(roles) == 1 else "other", limit)


def parts(finding: Finding) -> list[tuple[str, list[int]]]:
    """In a tie or a warning nobody is proven guilty, so nobody is drawn as a culprit."""
    proven = finding.severity == "critical" and not finding.evidence.tie
    return [
        ("culprit" if proven else "suspect", finding.culprit_ranks),
        ("suspect", finding.suspect_ranks),
        ("waiting", finding.waiting_ranks),
    ]

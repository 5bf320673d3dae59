"""Sums up saved incidents: how often each kind, host and GPU failed, and what that cost."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from fr_agent.store.format import Summary

_SAME_RUN_SECONDS = 5.0  # by which two daemons may differ on when a job started


class Total(Struct):
    name: str
    failures: int = 0
    machine_faults: int = 0  # those whose remedy was to drain a node
    gpu_hours: float = 0.0


class History(Struct, kw_only=True):
    schema: int = 1
    all: Total
    kinds: list[Total]
    hosts: list[Total]
    gpus: list[Total]


def _once_each(summaries: Sequence[Summary]) -> list[Summary]:
    """A daemon and a `watch` that share a folder both save a failure."""
    kept: dict[str, list[Summary]] = {}
    for summary in sorted(summaries, key=lambda each: -each.gpu_hours):
        alike = kept.setdefault(summary.key or summary.id, [])
        if all(abs(summary.job_started_at - s.job_started_at) > _SAME_RUN_SECONDS for s in alike):
            alike.append(summary)
    return [summary for alike in kept.values() for summary in alike]


def _totals(
    summaries: Sequence[Summary],
    names: Callable[[Summary], Iterable[str]],
    is_faulty: Callable[[Summary, str], bool],
) -> list[Total]:
    totals: dict[str, Total] = {}
    for summary in summaries:
        for name in names(summary):
            total = totals.setdefault(name, Total(name))
            total.failures += 1
            total.machine_faults += is_faulty(summary, name)
            total.gpu_hours += summary.gpu_hours
    return sorted(totals.values(), key=lambda t: (-t.machine_faults, -t.failures, t.name))


def summarise(summaries: Sequence[Summary]) -> History:
    found = _once_each(summaries)
    everything = _totals(found, lambda _: ["all"], lambda s, _: bool(s.faults))
    return History(
        all=everything[0] if everything else Total("all"),
        kinds=_totals(found, lambda s: [s.kind], lambda s, _: bool(s.faults)),
        hosts=_totals(found, lambda s: s.hosts, lambda s, n: any(f.host == n for f in s.faults)),
        gpus=_totals(found, lambda s: s.gpus, lambda s, n: any(n in f.gpus for f in s.faults)),
    )

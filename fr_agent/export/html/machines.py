"""The state of GPUs and processes. Ranks in the same state share a row."""

import signal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from fr_agent.export.html.markup import Content, Html, clip, left_out, section, table, tag
from fr_agent.export.html.roles import Roles
from fr_agent.model import Rank, Snapshot

MAX_ROWS = 24


def gpus(snapshot: Snapshot, roles: Roles) -> Html | None:
    def state(rank: Rank) -> Hashable:
        assert rank.gpu
        gpu = rank.gpu
        return gpu.name, gpu.status, rank.stream, gpu.throttled, tuple(e.text for e in gpu.events)

    def row(ranks: list[Rank]) -> list[Content]:
        devices = [rank.gpu for rank in ranks if rank.gpu]
        first = devices[0]
        remarks: list[Content] = [
            tag("div.bad" if event.category == "hardware" else "div", clip(event.text, 200))
            for event in first.events[-4:]
        ]
        if first.throttled:
            remarks.append(tag("div", f"throttled: {', '.join(first.throttled)}"))
        return [
            roles.chip((rank.rank for rank in ranks), 4),
            [first.name, tag("div.uuid", first.uuid) if len(devices) == 1 else None],
            ranks[0].stream if first.status == "ok" else tag("b", first.status),
            _spread((gpu.busy for gpu in devices), 100, "%"),
            _spread((gpu.memory_busy for gpu in devices), 100, "%"),
            _spread((gpu.power_watts for gpu in devices), 1, " W"),
            _spread((gpu.nvlink_bytes_per_second for gpu in devices), 1e-9, " GB/s"),
            remarks,
        ]

    groups = _grouped((rank for rank in snapshot.ranks.values() if rank.gpu), roles, state)
    if not groups:
        return None
    headings = ("Ranks", "GPU", "State", "Busy", "Memory busy", "Power", "NVLink", "Events")
    rows = table(headings, map(row, groups[:MAX_ROWS]))
    return section("gpus", "GPUs", rows, left_out(len(groups), MAX_ROWS, "row"))


def processes(snapshot: Snapshot, roles: Roles) -> Html | None:
    def row(ranks: list[Rank]) -> list[Content]:
        hosts = list(dict.fromkeys(rank.host for rank in ranks if rank.host))
        return [
            roles.chip((rank.rank for rank in ranks), 4),
            ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if hosts[3:] else ""),
            str(ranks[0].pid) if len(ranks) == 1 and ranks[0].pid else "",
            status(ranks[0]),
            _spread((r.still_seconds for r in ranks), 1, " s"),
        ]

    groups = _grouped(snapshot.ranks.values(), roles, status)
    # A dump file does not say how its process is.
    if not groups or not snapshot.live:
        return None
    rows = table(("Ranks", "Host", "PID", "State", "Still for"), map(row, groups[:MAX_ROWS]))
    return section("processes", "Processes", rows, left_out(len(groups), MAX_ROWS, "row"))


def _grouped(
    ranks: Iterable[Rank], roles: Roles, state: Callable[[Rank], Hashable]
) -> list[list[Rank]]:
    groups: dict[Hashable, list[Rank]] = defaultdict(list)
    for rank in ranks:
        groups[roles.of(rank.rank), state(rank)].append(rank)
    return sorted(groups.values(), key=lambda group: (roles.order([group[0].rank])[0], len(group)))


def _spread(readings: Iterable[float | None], scale: float, unit: str) -> Html:
    known = [reading * scale for reading in readings if reading is not None]
    if not known:
        return tag("span.muted", "not known")
    low, high = f"{min(known):.0f}", f"{max(known):.0f}"
    return tag("span.number", f"{low}{unit}" if low == high else f"{low} to {high}{unit}")


def status(rank: Rank) -> str:
    if ending := rank.exit:
        if ending.signal is not None:
            names = {member.value: member.name for member in signal.Signals}
            how = f"ended by {names.get(ending.signal, f'signal {ending.signal}')}"
        else:
            how = "ended" if ending.code is None else f"exited with code {ending.code}"
        how += ", out of memory" if ending.out_of_memory else ""
        return how + (", told to stop by its launcher" if ending.by_launcher else "")
    text = {"gil": "a thread holds the GIL"}.get(rank.status, rank.status)
    text += f"; {clip(rank.working, 120)}" if rank.working else ""
    return text + ("" if rank.recording else "; Flight Recorder is off")

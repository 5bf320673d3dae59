"""Tells one run's dumps from those that earlier runs left in the same folder.

PyTorch overwrites its dumps rank by rank, so a rank that wrote none still has its old one.
"""

from bisect import bisect_left
from collections.abc import Sequence

from fr_agent.sources.dump_files.rank_dump import RankDump
from fr_agent.text import unpack_ranks

_APART_NS = 3600 * 10**9  # more than clocks differ, or than a collective is waited for


def stated_world(dump: RankDump) -> int:
    """0 if the dump does not list the default group's members."""
    listed = [members for _, desc, members in dump.configs.values() if desc == "default_pg"]
    return max((len(unpack_ranks(members)) for members in listed), default=0)


def _time_ns(dump: RankDump) -> int:
    return dump.rank.last.created_ns if dump.rank.last else 0


def _took_part(dump: RankDump, others: Sequence[RankDump]) -> bool:
    """Whether another rank issued this one's last collective at about the same time."""
    last = dump.rank.last
    for other in others:
        if last and (progress := other.rank.progress.get(last.group)):
            history = progress.history
            at = bisect_left(history.seqs, last.seq)
            if history.seqs[at : at + 1] == [last.seq]:
                return abs(history.created_ns[at] - last.created_ns) < _APART_NS
    return False


def set_aside(dumps: Sequence[RankDump]) -> tuple[list[RankDump], dict[int, str]]:
    """The newest run's dumps, and for every other rank why its dump is not one of them."""
    ordered = sorted(dumps, key=_time_ns, reverse=True)
    world = next(filter(None, map(stated_world, ordered)), 0)
    reasons: dict[int, str] = {}
    recent: list[RankDump] = []
    for dump in ordered:
        number, time_ns = dump.rank.rank, _time_ns(dump)
        if (size := stated_world(dump)) not in (0, world):
            reasons[number] = f"it is from an earlier run, of {size} ranks and not {world}"
        elif not recent or not time_ns or _time_ns(recent[-1]) - time_ns < _APART_NS:
            recent += [dump] if time_ns else []
        elif not _took_part(dump, recent[:64]):
            reasons[number] = "over an hour older than the rest, so it is from an earlier run"
    return [dump for dump in dumps if dump.rank.rank not in reasons], reasons

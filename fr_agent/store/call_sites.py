"""Matches the hook's call sites to records, by time: a record is made just after its call."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter

from msgspec.structs import replace

from fr_agent.dumps.calls import make_call, op_of
from fr_agent.model import BACKWARD, CallSite, Progress, Splits
from fr_agent.store.recorder_log import HISTORY
from fr_agent.wire.call_sites import MAX_SPLITS
from fr_agent.wire.messages import Issued

MAX_SITES = 2048  # of one process
MAX_GROUPS = 1024
_LONGEST_ISSUE_NS = 250_000_000  # but a group's first collective may make the communicator first
_SPLITS_BEHIND, _SPLITS_KEPT = 4, 16  # positions before the last finished one, and in all
_TIME = itemgetter(0)


@lru_cache(maxsize=2048)
def _in_our_words(site: CallSite) -> CallSite:
    return replace(site, op=make_call(site.op, (), (), (), ()).op)


@dataclass
class _Unmatched:
    calls: list[Issued] = field(default_factory=list)
    splits: dict[int, Splits] = field(default_factory=dict)
    matched_until: dict[str, int] = field(default_factory=dict)  # by recorder


class CallSites:
    """Of one process."""

    def __init__(self) -> None:
        self.sites: dict[int, CallSite] = {}
        self._groups: dict[tuple[int, str], _Unmatched] = {}

    def groups(self) -> list[tuple[int, str]]:
        return [group for group, unmatched in self._groups.items() if unmatched.calls]

    def add(self, group: tuple[int, str], calls: list[Issued], splits: dict[int, Splits]) -> None:
        its = self._groups[group] = self._groups.pop(group, _Unmatched())
        its.calls = sorted(its.calls + calls, key=_TIME)[-2 * HISTORY :]
        its.splits = dict([*its.splits.items(), *splits.items()][-MAX_SPLITS:])
        if len(self._groups) > MAX_GROUPS:
            del self._groups[next(iter(self._groups))]
        for id, site in {call.id: call.site for call in calls}.items():
            self.sites[id] = self.sites.pop(id, _in_our_words(site))
        for id in list(self.sites)[:-MAX_SITES]:
            del self.sites[id]

    def _call_of(self, calls: Sequence[Issued], progress: Progress, index: int) -> Issued | None:
        history = progress.history
        created = history.created_ns[index]
        latest = bisect_right(calls, created, key=_TIME) - 1
        if latest < 0 or not (site := self.sites.get(calls[latest].id)):
            return None
        call, op = calls[latest], op_of(history.signatures[index])
        if site.op == BACKWARD:
            return call if op == "all_reduce" else None
        its_own = not index or call.at_ns > history.created_ns[index - 1]
        timely = created - call.at_ns < _LONGEST_ISSUE_NS or history.seqs[index] == 1
        return call if its_own and timely and site.op == op else None

    def match(self, group: tuple[int, str], recorder: str, progress: Progress) -> bool:
        """Fill in a group's new records, and return whether there were any."""
        its, history = self._groups[group], progress.history
        created = history.created_ns
        first = bisect_right(created, its.matched_until.get(recorder, 0))
        if first == len(created):
            return False
        history.sites, splits = history.sites or [0] * len(created), dict(progress.splits)
        for index in range(first, len(created)):
            if call := self._call_of(its.calls, progress, index):
                history.sites[index] = call.id
                if call.at_ns in its.splits:
                    splits[history.seqs[index]] = its.splits[call.at_ns]
        kept = [item for item in splits.items() if item[0] > progress.finished - _SPLITS_BEHIND]
        progress.splits = dict(kept[:_SPLITS_KEPT])
        its.matched_until[recorder] = created[-1]
        return True

    def trim(self, group: tuple[int, str]) -> None:
        """Drop what every recorder has passed. A forward pass stays for its later reductions."""
        its = self._groups[group]
        until = min(its.matched_until.values(), default=0)
        passed = bisect_right(its.calls, until, key=_TIME)
        del its.calls[: passed - (passed > 0 and its.calls[passed - 1].site.op == BACKWARD)]
        its.splits = {at: each for at, each in its.splits.items() if at > until}

"""A snapshot whose repeated parts are sent once, and decoded once for all the nodes of a job.

Nearly all ranks of a job have made the same calls, and stand under the same frames.
"""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import force_setattr, replace

from fr_agent.errors import ProtocolError
from fr_agent.model import Call, CallSite, History, Progress, Snapshot, Thread
from fr_agent.wire.packing import decode

T = TypeVar("T")


class Factored(Struct):
    snapshot: Snapshot  # without its sites, its ranks' threads, and all but the times of histories
    pieces: list[Raw]
    sites: int  # an index into `pieces`, as are the next
    ranks: list[list[int]]  # for each rank: its threads, then its history in each group


def factor(snapshot: Snapshot, timed: bool) -> Factored:
    pieces: dict[bytes, int] = {}

    def piece(value: object) -> int:
        return pieces.setdefault(msgspec.json.encode(value), len(pieces))

    def times(progress: Progress) -> Progress:
        kept = replace(progress.history, seqs=[], signatures=[], sites=[]) if timed else History()
        return replace(progress, history=kept)

    ranks, indices = {}, []
    for number, rank in snapshot.ranks.items():
        histories = (progress.history for progress in rank.progress.values())
        calls = (piece(History(h.seqs, h.signatures, sites=h.sites)) for h in histories)
        indices.append([piece(rank.threads), *calls])
        progress = {key: times(each) for key, each in rank.progress.items()}
        ranks[number] = replace(rank, threads=(), progress=progress)
    sites = piece(dict(sorted(snapshot.sites.items())))
    return Factored(replace(snapshot, ranks=ranks, sites={}), [*map(Raw, pieces)], sites, indices)


class Expander:
    """Its snapshots share their histories and stacks, which must therefore not be changed."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, object], Any] = {}
        self._calls: dict[Call, Call] = {}

    def _piece(self, data: bytes, kind: type[T]) -> T:
        if (data, kind) not in self._known:
            value = self._known[data, kind] = decode(data, kind)
            if isinstance(value, History):
                value.created_ns = value.elapsed_ns = [0] * len(value.seqs)
        found: T = self._known[data, kind]
        return found

    def expand(self, factored: Factored) -> Snapshot:
        snapshot, pieces = factored.snapshot, list(map(bytes, factored.pieces))
        try:
            snapshot.sites = dict(self._piece(pieces[factored.sites], _SITES))
            for rank, (threads, *rest) in zip(snapshot.ranks.values(), factored.ranks, strict=True):
                rank.threads = self._piece(pieces[threads], _THREADS)
                for record in filter(None, (*rank.pending, rank.last)):
                    force_setattr(record, "call", self._calls.setdefault(record.call, record.call))
                for progress, index in zip(rank.progress.values(), rest, strict=True):
                    calls, own = self._piece(pieces[index], History), progress.history
                    if own.created_ns:
                        own.seqs, own.signatures = calls.seqs, calls.signatures
                        own.sites = calls.sites
                    else:
                        progress.history = calls
        except (IndexError, ValueError) as error:
            raise ProtocolError("its answer is malformed") from error
        return snapshot


_SITES, _THREADS = dict[int, CallSite], tuple[Thread, ...]

"""Checks that what each rank sends in an all_to_all is what its peer expects."""

from collections.abc import Iterator
from typing import NamedTuple

from fr_agent.model import Splits

BySplit = dict[int, Splits]  # by group-local rank


class Unequal(NamedTuple):
    """Ranks are group-local."""

    sender: int
    receiver: int
    sent: int
    expected: int


def unequal(splits: BySplit) -> list[Unequal]:
    known = sorted(splits)
    if len(known) == len(splits[known[0]].sent):
        columns = zip(*(splits[sender].sent for sender in known), strict=True)
        if list(columns) == [splits[receiver].expected for receiver in known]:
            return []
    pairs = (
        Unequal(sender, receiver, splits[sender].sent[receiver], splits[receiver].expected[sender])
        for sender in known
        for receiver in known
    )
    return [pair for pair in pairs if pair.sent != pair.expected]


def _patterns(splits: BySplit, pair: Unequal, bad: set[tuple[int, int]]) -> Iterator[set[int]]:
    """The undisputed sizes from the same sender, and those to the same receiver."""
    sender, receiver = pair.sender, pair.receiver
    for line in ([(sender, n) for n in splits], [(n, receiver) for n in splits]):
        sizes = [splits[a].sent[b] for a, b in line if (a, b) not in bad]
        if len(sizes) >= 2:
            yield set(sizes)


def odd_one(splits: BySplit, pairs: list[Unequal]) -> int | None:
    """The only rank that is in every dispute, or else the side that breaks an even pattern."""
    common = set.intersection(*({pair.sender, pair.receiver} for pair in pairs))
    if len(common) == 2:
        bad = {(pair.sender, pair.receiver) for pair in pairs}
        common = {
            wrong
            for pair in pairs
            for sizes in _patterns(splits, pair, bad)
            for wrong, right in ((pair.sender, pair.expected), (pair.receiver, pair.sent))
            if sizes == {right}
        }
    return common.pop() if len(common) == 1 else None

"""Tells whether the files' numbers count from 0, as ranks do, or from 1.

PyTorch counts from 0, but scripts that collect dumps may not. A dump does not say whose it is, only
which groups it has used and, in most versions, who their members are.
"""

from collections.abc import Collection, Sequence
from functools import cache

from fr_agent.sources.dump_files.leftovers import stated_world
from fr_agent.sources.dump_files.rank_dump import RankDump
from fr_agent.text import unpack_ranks


def first_number(dumps: Sequence[RankDump], numbers: Collection[int]) -> int | None:
    """The number that rank 0's file has or would have, or None if the dumps fit both.

    `numbers` are those of the run's files, with the ones that could not be read.
    """
    if 0 in numbers or not dumps:
        return 0
    members = cache(lambda packed: frozenset(unpack_ranks(packed)))

    def fits(first: int) -> bool:
        return all(
            dump.rank.rank - first in members(packed)
            for dump in dumps
            for key, (_, desc, packed) in dump.configs.items()
            if packed and (desc == "default_pg" or key in dump.rank.progress)
        )

    if not fits(1):
        return 0
    if not fits(0) or max(map(stated_world, dumps)) in numbers:
        return 1
    return None

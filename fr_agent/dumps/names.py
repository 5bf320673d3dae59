"""The rank in a dump's path. The dump itself does not say whose it is."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from fr_agent.text import MAX_WORLD_SIZE

_RANK = re.compile(r"rank[-_=. ]?([0-9]+)")
_NUMBER = re.compile(r"([0-9]+)")
_EXTENSIONS = re.compile(r"(?:\.[a-z][a-z0-9]{0,7})+$")
_OTHER_NUMBERS = re.compile(
    r"(?<![a-z])(?:(?:local|node|group)[-_]?rank|node|host|step|iter|epoch|attempt|pid|of|v)"
    r"[-_=]?[0-9]+|\([0-9]+\)"
)
_LAST_WORD = re.compile(r"([a-z]*)[^a-z]*$")


class Named(NamedTuple):
    rank: int
    style: str  # the same for the files of one job: the text around the rank
    certain: bool  # the name says "rank"


def in_file_name(name: str) -> Named | None:
    """The number after `rank`, else the one that ends the name, else its only one."""
    name = _plain(name)
    found = _RANK.search(name)
    certain = found is not None
    if found is None:
        stem = _EXTENSIONS.sub("", name).rstrip("#-_ ")
        numbers = list(_NUMBER.finditer(stem))
        if not numbers or (len(numbers) > 1 and numbers[-1].end() < len(stem)):
            return None
        found = numbers[-1]
    if int(found[1]) >= MAX_WORLD_SIZE:
        return None
    before = _LAST_WORD.findall(name[: found.start(1)])[0]
    return Named(int(found[1]), f"{before}#{_NUMBER.sub('#', name[found.end() :])}", certain)


def in_folder_name(path: PurePath) -> Named | None:
    """The rank of the file's folder, or of the one above it, as in `rank7/trace`."""
    for folder in reversed(path.parts[-3:-1]):
        named = in_file_name(folder)
        if named and named.certain:
            return named._replace(style=_NUMBER.sub("#", path.name.removesuffix(".gz")))
    return None


def by_comparison(file_names: Sequence[str]) -> list[int] | None:
    """The ranks in names that are alike but for several numbers, as in `trace_0_48211.pkl`.

    A rank differs in every file, and is smaller than a pid or a time. None if no number fits;
    raises ValueError if two numbers could be it.
    """
    rows = [[int(n[:20]) for n in _NUMBER.findall(_plain(name))] for name in file_names]
    columns = {column for column in zip(*rows, strict=True) if len(set(column)) > 1}
    unique = [column for column in columns if len(set(column)) == len(column)]
    if not unique or min(map(max, unique)) >= MAX_WORLD_SIZE:
        return None
    best = [column for column in unique if max(column) == min(map(max, unique))]
    if len(best) > 1:
        raise ValueError("two of the numbers in their names could be the rank")
    return list(best[0])


def skeleton(file_name: str) -> str:
    return _NUMBER.sub("0", _plain(file_name))


def _plain(file_name: str) -> str:
    return _OTHER_NUMBERS.sub("#", file_name.lower().removesuffix(".gz"))

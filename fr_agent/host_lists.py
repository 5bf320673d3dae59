"""Slurm host lists, such as `gpu[001-016],head`."""

import re
from collections.abc import Iterator
from itertools import islice, product

MAX_HOSTS = 16_384
SPANS = r"\[\d[\d,-]*\]"


def entries(text: str) -> list[str]:
    return re.findall(r"(?:\[[^\]]*\]|[^\s,;])+", text)


def _numbers(spans: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", span)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not found or not 0 <= last - first < MAX_HOSTS - len(numbers):
            raise ValueError(f"[{spans[:40]}] is not a rising range of {MAX_HOSTS:,} at most")
        numbers += [str(number).zfill(len(found[1])) for number in range(first, last + 1)]
    return numbers


def expand(entry: str) -> Iterator[str]:
    """Raises ValueError."""
    parts = re.split(f"({SPANS})", entry)
    choices = [_numbers(p[1:-1]) if i % 2 else [p.strip("[]")] for i, p in enumerate(parts)]
    return map("".join, product(*choices))


def hosts(text: str) -> list[str]:
    """Empty for what is no list, or too long a one."""
    try:
        found = list(islice((h for entry in entries(text) for h in expand(entry)), MAX_HOSTS + 1))
    except ValueError:
        return []
    return found if len(found) <= MAX_HOSTS else []

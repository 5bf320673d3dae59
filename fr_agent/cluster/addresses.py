"""Turns --agents into addresses: a list, a Slurm host list, or a DNS name with many."""

import re
import socket
from itertools import product
from typing import NamedTuple

from fr_agent.errors import ConfigError

DEFAULT_PORT = 9479
MAX_AGENTS = 16_384

_SPANS = r"\[\d[\d,-]*\]"
_ENTRY = re.compile(
    rf"(?P<host>\[[0-9a-fA-F:.]*:[0-9a-fA-F:.]*\]|(?:[\w.-]|{_SPANS})+)(?::(?P<port>\d{{1,5}}))?"
)
_ADVICE = "Give names such as node1,node2:9479 or gpu[001-016], or unix:PATH."


class Name(NamedTuple):
    host: str  # or unix:PATH
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host and self.port else self.host
        return f"{host}:{self.port}" if self.port else host


def _numbers(spans: str) -> list[str]:
    numbers: list[str] = []
    for span in spans.split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", span)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not found or not 0 <= last - first < MAX_AGENTS - len(numbers):
            problem = f"[{spans[:40]}] in --agents is not a rising range of {MAX_AGENTS:,} at most"
            raise ConfigError(problem, _ADVICE)
        numbers += [str(number).zfill(len(found[1])) for number in range(first, last + 1)]
    return numbers


def parse(text: str) -> list[Name]:
    names: dict[Name, None] = {}
    for entry in re.findall(r"(?:\[[^\]]*\]|[^\s,;])+", text):
        if entry.startswith("unix:"):
            names[Name(entry, 0)] = None
            continue
        found = _ENTRY.fullmatch(entry)
        if not found or not 0 < int(found["port"] or DEFAULT_PORT) < 65536:
            raise ConfigError(f"{entry[:80]!r} in --agents is not a host or HOST:PORT", _ADVICE)
        parts = re.split(f"({_SPANS})", found["host"])
        choices = [_numbers(p[1:-1]) if i % 2 else [p.strip("[]")] for i, p in enumerate(parts)]
        for pieces in product(*choices):
            names[Name("".join(pieces), int(found["port"] or DEFAULT_PORT))] = None
            if len(names) > MAX_AGENTS:
                raise ConfigError(f"--agents names more than {MAX_AGENTS} hosts")
    if not names:
        raise ConfigError("--agents names no daemon", _ADVICE)
    return list(names)


def resolve(name: Name) -> list[Name]:
    """Every address of a name, of one family so that no daemon is asked twice. Raises OSError."""
    if not name.port:
        return [name]
    try:
        found = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError("not a host name") from error
    family = min(entry[0] for entry in found)
    return sorted({Name(str(entry[4][0]), name.port) for entry in found if entry[0] == family})

"""Writes the tables of docs/hook.md from the hook's own declarations. Run by `make docs`."""

import re
from collections.abc import Iterable
from pathlib import Path

from fr_agent.hook.core import loader, process

PAGE = Path(__file__).with_name("hook.md")


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in rows)])


def tables() -> dict[str, str]:
    adapters = loader.all_declared()
    changes = [("core", change) for change in (*loader.CHANGES, *process.CHANGES)]
    changes += [(each.name, change) for each in adapters for change in each.changes]
    return {
        "adapters": _table(
            ("Adapter", "What it does", "Has run on"),
            ((f"`{each.name}`", each.purpose, each.ran_on) for each in adapters),
        ),
        "changes": _table(
            ("Adapter", "What it replaces or adds", "Why"),
            ((f"`{name}`", change.what, change.purpose) for name, change in changes),
        ),
    }


def refreshed(page: str) -> str:
    """Each table follows a comment that names it."""
    found = tables()
    return re.sub(
        r"(<!-- make docs: (\w+) -->\n)(?:\|.*\n)*", lambda m: f"{m[1]}{found[m[2]]}\n", page
    )


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))

"""Sums up the hook's adapters that are not active, over many ranks."""

from collections.abc import Iterable
from typing import get_args

from fr_agent.model import Adapter, AdapterState

_MAX_REASONS = 3  # for one adapter in one state, since each rank may word its own
OTHER_REASONS = "other reasons"
_WORST_FIRST = get_args(AdapterState)


def join_adapters(adapters: Iterable[Adapter]) -> list[Adapter]:
    """One entry for all the ranks that have the same to say of an adapter. Failures come first."""
    found: dict[tuple[str, AdapterState], dict[tuple[str, str], set[int]]] = {}
    for adapter in adapters:
        texts = found.setdefault((adapter.name, adapter.state), {})
        text = adapter.reason, adapter.misses
        if text not in texts and len(texts) >= _MAX_REASONS:
            text = OTHER_REASONS, adapter.misses
        texts.setdefault(text, set()).update(adapter.ranks)
    joined = [
        Adapter(name, state, reason, misses, sorted(ranks))
        for (name, state), texts in found.items()
        for (reason, misses), ranks in texts.items()
    ]
    return sorted(joined, key=lambda each: (_WORST_FIRST.index(each.state), each.name))

"""Mutates and shrinks fuzz inputs, which are trees of lists, dicts and plain values."""

import copy
import math
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

Tree = list[Any]
Slot = tuple[Any, Any]  # a container, and a key or index in it

_NUMBERS = [
    *(-(1 << 63), -2, -1, 0, 0, 1, 1, 2, 3, 4, 7, 64, 2001),
    *((1 << bits) - less for bits in (20, 31, 32, 48, 63, 64) for less in (0, 1)),
]
_REALS = [0.0, -1.0, 1e-300, 0.5, 11.0, 700.0, 9e8, 1e12, 1e308, math.inf, math.nan]
_TEXTS = [
    *("", " ", "0", "1", "-1", "\n", "\x00\x1b[2J", "\ud800", "\u0663", "\xb2", "a/b", "{0}%s"),
    *("x" * 256, "9" * 500, "9" * 5000, "[]", "[0]", "[1, 0]", "[0, 0]", "[5, 9]", "default_pg"),
    *("send", "recv", "barrier", "all_to_all", "coalesced", "nccl:coalesced", "gloo:all_reduce"),
    *("nccl:send 0->9", "nccl:recv 1<-1", "nccl2:recv 0<-?", "started", "completed", "setup"),
    *("Connection closed by peer", "KeyboardInterrupt", "Timed out waiting 1ms for recv"),
]
_ANYTHING: list[Any] = [None, True, 0, -1, 1.5, "", "0", b"", [], {}, [[]], [None], {"": {}}]


def _slots(node: Any) -> Iterator[Slot]:

    if isinstance(node, list | dict):
        for key in reversed(list(node) if isinstance(node, dict) else range(len(node))):
            yield from _slots(node[key])
            yield node, key


def _changed(value: Any, rng: Random, mutate_bytes: Callable[[bytes], bytes]) -> Any:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice([value + 1, value - 1, rng.randrange(4), rng.choice(_NUMBERS)])
    if isinstance(value, float):
        return rng.choice(_REALS)
    if isinstance(value, str):
        garbled = mutate_bytes(value.encode(errors="replace")).decode(errors="replace")
        return garbled if rng.random() < 0.3 else rng.choice(_TEXTS)
    if isinstance(value, bytes):
        return mutate_bytes(value)
    return rng.choice(_NUMBERS) if value is None else type(value)()


def mutate(tree: Tree, rng: Random, mutate_bytes: Callable[[bytes], bytes]) -> None:
    """One change, in place. Most keep a value's type, so that they get past validation."""
    slots = list(_slots(tree))
    if not slots:
        return
    whole = tree, rng.randrange(len(tree))
    parent, key = whole if rng.random() < 0.2 else rng.choice(slots)
    value, roll = parent[key], rng.random()
    alike = [(p, k) for p, k in slots if k == key and type(p[k]) is type(value)]
    if roll < 0.15:
        del parent[key]
    elif roll < 0.2:
        parent[key] = copy.deepcopy(rng.choice(_ANYTHING))
    elif roll < 0.35:
        other, at = rng.choice(alike)
        parent[key] = copy.deepcopy(other[at])
    elif roll < 0.45 and isinstance(parent, list):
        parent.insert(rng.randint(0, len(parent)), copy.deepcopy(value))
    elif roll < 0.4 and isinstance(parent, dict):
        parent[rng.choice(_TEXTS)] = parent.pop(key)
    else:
        new = _changed(value, rng, mutate_bytes)
        # Changing every rank alike keeps them in one job and one group.
        same = [(p, k) for p, k in alike if p[k] == value] if roll > 0.8 else []
        for container, at in [(parent, key), *same]:
            container[at] = copy.copy(new)


def shrink(tree: Tree, still_fails: Callable[[Tree], bool]) -> None:
    """Delete, in place, every part that the failure does not need."""

    def prune(node: Any) -> bool:
        if not isinstance(node, list | dict):
            return False
        pruned = False
        for key in reversed(list(node) if isinstance(node, dict) else range(len(node))):
            value = node.pop(key)
            if still_fails(tree):
                pruned = True
                continue
            if isinstance(node, dict):
                node[key] = value
            else:
                node.insert(key, value)
            pruned |= prune(value)
        return pruned

    while prune(tree):
        pass

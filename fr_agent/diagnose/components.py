"""Connected parts of a graph, without recursion and in linear time."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

N = TypeVar("N", bound=Hashable)


class _Tarjan(Generic[N]):
    def __init__(self, successors: Callable[[N], Iterable[N]]) -> None:
        self._successors = successors
        self.order: dict[N, int] = {}
        self._low: dict[N, int] = {}
        self._placed: set[N] = set()  # in a component that is complete
        self._leaving: set[N] = set()  # with an edge to another component
        self._unplaced: list[N] = []
        self._path: list[tuple[N, Iterator[N]]] = []

    def _enter(self, node: N) -> None:
        self.order[node] = self._low[node] = len(self.order)
        self._unplaced.append(node)
        self._path.append((node, iter(self._successors(node))))

    def _descend(self, node: N, onward: Iterator[N]) -> bool:
        for other in onward:
            if other not in self.order:
                self._enter(other)
                return True
            if other in self._placed:
                self._leaving.add(node)
            elif self.order[other] < self._low[node]:
                self._low[node] = self.order[other]
        return False

    def search(self, start: N) -> Iterator[list[N]]:
        self._enter(start)
        path, low = self._path, self._low
        while path:
            node, onward = path[-1]
            if self._descend(node, onward):
                continue
            path.pop()
            if low[node] < self.order[node]:
                low[path[-1][0]] = min(low[path[-1][0]], low[node])
                continue
            component = [self._unplaced.pop()]
            while component[-1] != node:
                component.append(self._unplaced.pop())
            self._placed.update(component)
            if path:
                self._leaving.add(path[-1][0])
            if self._leaving.isdisjoint(component):
                yield component


def attracting(starts: Iterable[N], successors: Callable[[N], Iterable[N]]) -> Iterator[list[N]]:
    """The strongly connected components that `starts` lead to, and that nothing leads out of."""
    tarjan = _Tarjan(successors)
    for start in starts:
        if start not in tarjan.order:
            yield from tarjan.search(start)


def sharing(items: Iterable[N], keys: Callable[[N], Iterable[Hashable]]) -> list[list[N]]:
    """The items in groups, such that two with a key in common are in the same one."""
    leader = {item: item for item in items}

    def top(item: N) -> N:
        while leader[item] != item:
            leader[item] = leader[leader[item]]
            item = leader[item]
        return item

    first_with: dict[Hashable, N] = {}
    for item in leader:
        for key in keys(item):
            leader[top(item)] = top(first_with.setdefault(key, item))
    groups: dict[N, list[N]] = {}
    for item in leader:
        groups.setdefault(top(item), []).append(item)
    return list(groups.values())

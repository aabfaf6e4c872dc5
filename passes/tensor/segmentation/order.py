"""A graph of dependences that stays acyclic, and sorted, while nodes merge and edges are added."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)

SEARCH_LIMIT = 128
"""A search for a cycle that meets more nodes than this answers yes, which keeps time linear."""


class Order(Generic[Node]):
    """Each node has a position after those of its predecessors.

    A change moves only the nodes between its two ends that they reach (Pearce and Kelly, 2007).
    """

    def __init__(self) -> None:
        self.position: dict[Node, int] = {}
        self.before: dict[Node, dict[Node, None]] = {}
        self.after: dict[Node, dict[Node, None]] = {}
        self._count = 0

    def sorted(self) -> list[Node]:
        return sorted(self.position, key=self.position.__getitem__)

    def append(self, node: Node, predecessors: Iterable[Node]) -> None:
        self._count += 1
        self._insert(node, self._count, predecessors, ())

    def require(self, first: Node, second: Node) -> bool:
        """Puts `first` before `second` for good, unless that would close a cycle."""
        if self.position[first] > self.position[second]:
            if first in self.after[second] or not self.make_adjacent(second, first):
                return False
            position = self.position
            position[first], position[second] = position[second], position[first]
        self.after[first][second] = self.before[second][first] = None
        return True

    def make_adjacent(self, a: Node, b: Node) -> bool:
        """Moves every neighbour of `a` and `b` out from between them, unless a path joins them."""
        a, b = sorted((a, b), key=self.position.__getitem__)
        later = self._between(a, b, self.after)
        earlier = None if later is None else self._between(b, a, self.before)
        if later is None or earlier is None:
            return False
        nodes = [*earlier, a, b, *later]
        self.position.update(zip(nodes, sorted(self.position[n] for n in nodes), strict=True))
        return True

    def merge(self, old: Iterable[Node], new: Node) -> None:
        """Replaces adjacent nodes, or all nodes, by one."""
        gone = dict.fromkeys(old)
        position = max(self.position.pop(node) for node in gone)
        before = {p: None for node in gone for p in self.before.pop(node) if p not in gone}
        after = {s: None for node in gone for s in self.after.pop(node) if s not in gone}
        for edges in [self.after[p] for p in before] + [self.before[s] for s in after]:
            for node in gone:
                edges.pop(node, None)
        self._insert(new, position, before, after)

    def _insert(self, node: Node, at: int, before: Iterable[Node], after: Iterable[Node]) -> None:
        self.position[node] = at
        self.before[node], self.after[node] = dict.fromkeys(before), dict.fromkeys(after)
        for other in self.before[node]:
            self.after[other][node] = None
        for other in self.after[node]:
            self.before[other][node] = None

    def _between(
        self, start: Node, end: Node, edges: dict[Node, dict[Node, None]]
    ) -> list[Node] | None:
        """The nodes short of `end` that `start` reaches, in order; None if one leads to `end`."""
        low, high = sorted((self.position[start], self.position[end]))
        found: set[Node] = set()
        pending = [start]
        while pending:
            node = pending.pop()
            if (node is not start and end in edges[node]) or len(found) > SEARCH_LIMIT:
                return None
            fresh = [n for n in edges[node] if low < self.position[n] < high and n not in found]
            found.update(fresh)
            pending += fresh
        return sorted(found, key=self.position.__getitem__)

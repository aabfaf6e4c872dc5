"""Chooses when each fusable node runs.

The other calls, the anchors, keep their order. Slot k is the time just before anchor k, and the
fusable nodes that are connected within one slot become a region. No node's slot is before those of
its operands, so regions never form a cycle.

A node runs as late as it can, beside its consumers, which keeps recomputed activations short-lived.
Results and final reductions run as early as they can, which frees their operands. Then each
connected piece moves up to an earlier one whose data it reads, if its own operands are ready there.
"""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable

from torch.fx import Graph, Node

from fuser.torch_backend import aot
from fuser.torch_backend.nodes import elements, mutated, size_in_bytes, storage
from fuser.torch_backend.roles import Role, Roles
from fuser.torch_backend.rules import Kind, kind_of

MAJOR = 8
"""An operand is worth fusing for if no other is more than this many times as large."""
REACH = 8
"""Pieces that only read the same data are joined across at most this many anchors."""


class Slots:
    def __init__(self, graph: Graph, roles: Roles) -> None:
        self._roles = roles
        self.anchors = [
            n for n in graph.nodes if roles.of[n] in (Role.TORCH, Role.MATMUL, Role.WRITE)
        ]
        self._fused = [node for node in graph.nodes if roles.of[node] is Role.FUSED]
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.slot = {anchor: k for k, anchor in enumerate(self.anchors)}
        self.sources = {node: roles.sources(node) for node in (*self.anchors, *self._fused)}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node, sources in self.sources.items():
            for source in sources:
                self.readers[source].append(node)
        self.updates: dict[Hashable, list[Node]] = defaultdict(list)
        """The anchors that write to each storage. One whose effects are unknown writes to all."""
        for anchor in self.anchors:
            targets = graph.nodes if aot.has_unknown_effects(anchor) else mutated(anchor)
            for memory in dict.fromkeys(map(storage, targets)):
                self.updates[memory].append(anchor)
        self._earliest: dict[Node, int] = {}
        self._latest: dict[Node, int] = {}
        self._find_windows()
        self._place()
        for chain in roles.chains:
            nodes = [node for node in chain if node in self._earliest]
            slot = min(map(self.slot.__getitem__, nodes))
            if max(map(self._earliest.__getitem__, nodes)) <= slot:
                self._move_up(nodes, slot)
        self._pull_up()

    def is_constant(self, node: Node) -> bool:
        """Each region that needs such a node makes it anew."""
        return self._roles.of[node] is Role.FUSED and not self.sources[node]

    def groups(self) -> list[list[Node]]:
        """The fusable nodes that run together, in an order in which they can."""
        pieces = self._pieces()
        joined = _Partition(piece[0] for piece in pieces)
        first_reader: dict[tuple[int, Node], Node] = {}
        for piece in pieces:
            for source in self._major_sources(piece):
                if self._roles.options.covers(source.meta.get("val")):
                    key = (self.slot[piece[0]], source)
                    joined.join(first_reader.setdefault(key, piece[0]), piece[0])
        members = {piece[0]: piece for piece in pieces}
        return [[node for head in heads for node in members[head]] for heads in joined.parts()]

    def _find_windows(self) -> None:
        """A node reads memory between the same two updates as it does in the graph."""
        for node in self._fused:
            earliest, latest = 0, len(self.anchors)
            for source in self.sources[node]:
                ready = self._earliest.get(source, self.slot.get(source, -1) + 1)
                earliest = max(earliest, ready)
                updates = self.updates.get(storage(source), []) if self.updates else []
                past = bisect.bisect(updates, self.position[node], key=self.position.__getitem__)
                if past:
                    earliest = max(earliest, self.slot[updates[past - 1]] + 1)
                if past < len(updates):
                    latest = min(latest, self.slot[updates[past]])
            self._earliest[node], self._latest[node] = earliest, latest

    def _place(self) -> None:
        """A reduction is final unless it `grows`: a larger fusable result is computed from it."""
        grows: set[Node] = set()
        for node in reversed(self._fused):
            readers, count = self.readers[node], elements(node)
            fused = [reader for reader in readers if reader in self._earliest]
            if any(reader in grows or elements(reader) > count for reader in fused):
                grows.add(node)
            hurries = not readers or (kind_of(node) is Kind.REDUCTION and node not in grows)
            if hurries and not self.is_constant(node):
                self.slot[node] = self._earliest[node]
            else:
                self.slot[node] = min([self._latest[node], *map(self.slot.__getitem__, readers)])
        for node in self._fused:
            if node.target is operator.getitem:
                self.slot[node] = self.slot[self.sources[node][0]]

    def _pull_up(self) -> None:
        """Moves each piece up to the last slot where one of its major operands is made or read."""
        for piece in self._pieces():
            slot = max(map(self.slot.__getitem__, piece))
            earliest = max(map(self._earliest.__getitem__, piece))
            found = []
            for source in self._major_sources(piece) if earliest < slot else ():
                if source in self._earliest:
                    found.append(self.slot[source])
                siblings = (self.slot[x] for x in self.readers[source] if x in self._earliest)
                found += [other for other in siblings if other >= slot - REACH]
            if found := [other for other in found if earliest <= other < slot]:
                self._move_up(piece, max(found))

    def _move_up(self, nodes: list[Node], slot: int) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node in self._earliest and self.slot[node] > slot:
                self.slot[node] = slot
                pending += self.sources[node]
                pending += [x for x in self.readers[node] if x.target is operator.getitem]

    def _pieces(self) -> list[list[Node]]:
        """The connected nodes of each slot, earliest slot first."""
        pieces = _Partition(self._fused)
        for node in self._fused:
            for source in self.sources[node]:
                joins = source in self._earliest and not self.is_constant(source)
                if joins and self.slot[source] == self.slot[node]:
                    pieces.join(source, node)
        return sorted(pieces.parts(), key=lambda piece: self.slot[piece[0]])

    def _major_sources(self, piece: list[Node]) -> list[Node]:
        inside = set(piece)
        outside = [x for node in piece for x in self.sources[node] if x not in inside]
        sizes = {x: size_in_bytes(x) for x in outside if not self.is_constant(x)}
        largest = max([*sizes.values(), *map(elements, piece)])
        return [x for x, size in sizes.items() if size * MAJOR >= largest]


class _Partition:
    """Disjoint sets of nodes. Sets and their members keep the order in which they were given."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._parent = {node: node for node in nodes}

    def join(self, a: Node, b: Node) -> None:
        self._parent[self._find(b)] = self._find(a)

    def parts(self) -> list[list[Node]]:
        parts = defaultdict(list)
        for node in self._parent:
            parts[self._find(node)].append(node)
        return [*parts.values()]

    def _find(self, node: Node) -> Node:
        parent = self._parent
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

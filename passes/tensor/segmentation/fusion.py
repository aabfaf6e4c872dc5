"""Merges groups while that saves time and the schedulers can do the result."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.tensor.compute import MatmulOp, ProductOp
from fuser.dialects.tensor.views import ViewOp
from fuser.passes.tensor.factors import block_scaled
from fuser.passes.tensor.graph import size_in_bytes
from fuser.passes.tensor.segmentation.cost import ARRAY_SIZE, LAUNCH, MAX_SIZE, measure, time
from fuser.passes.tensor.segmentation.in_place import reads_in_step
from fuser.passes.tensor.segmentation.legality import Legality, is_pointwise, may_share_domain
from fuser.passes.tensor.segmentation.plan import Group, Plan

MAX_PARTNERS = 6
"""If no more groups than this read a value, every pair of them is tried."""


def fuse(plan: Plan, chains: bool) -> None:
    """Tries everything at once, then the pairs that share most data, then those that are small."""
    fusion = _Fusion(plan, chains)
    groups = plan.order.sorted()
    small = sum(len(group.ops) for group in groups) <= 4 * MAX_SIZE
    if len(groups) > 1 and not (small and fusion.merge(groups)):
        fusion.merge_neighbours()
        fusion.merge_crowds()
        fusion.merge_alike()
        fusion.merge_leftovers()


class _Fusion:
    def __init__(self, plan: Plan, chains: bool) -> None:
        self.plan = plan
        self._times: dict[Group, float] = {}
        self._legality = Legality(plan, chains)

    def merge_neighbours(self) -> None:
        """Tries producers, consumers and siblings, starting with those that share most bytes."""
        queue: list[tuple[float, int, Group, Group]] = []
        serial, alive = itertools.count(), self.plan.order.position
        offered: set[frozenset[Group]] = set()

        def offer(group: Group) -> None:
            for other in self._partners(group):
                if other is not group and (pair := frozenset((group, other))) not in offered:
                    offered.add(pair)
                    heapq.heappush(queue, (-self._saving(group, other), next(serial), group, other))

        for group in self.plan.order.sorted():
            offer(group)
        while queue:
            *_, a, b = heapq.heappop(queue)
            if a in alive and b in alive and (union := self.merge([a, b])):
                offer(union)

    def merge_crowds(self) -> None:
        """Where too many groups read one value to try all pairs, each tries the last few."""
        plan = self.plan
        for value, readers in list(plan.readers.items()):
            if len(readers) <= MAX_PARTNERS:
                continue
            recent: list[Group] = []
            for group in sorted(readers, key=plan.order.position.__getitem__):
                if value not in _shared_inputs(group):
                    continue
                for other in reversed(recent[-2:]):
                    if union := self.merge([other, group]):
                        recent.remove(other)
                        group = union
                        break
                recent.append(group)

    def merge_alike(self) -> None:
        """Pairs up equal groups that are over sooner than their launch, as in an optimiser."""
        waiting: dict[Hashable, Group] = {}
        for group in self.plan.order.sorted():
            union: Group | None = group
            while union is not None and self._time(union) < 2 * LAUNCH:
                key, latest = self.plan.key(union), union
                union = self.merge([waiting.pop(key), latest]) if key in waiting else None
                if union is None:
                    waiting[key] = latest

    def merge_leftovers(self) -> None:
        """Joins unrelated elementwise groups, unless other calls share their kernels."""
        groups = self.plan.order.sorted()
        keys = {
            g: self.plan.key(g) for g in groups if is_pointwise(g) and not self._stands_alone(g)
        }
        calls, last = Counter(keys.values()), None
        for group in (group for group, key in keys.items() if calls[key] == 1):
            is_short = last is not None and min(map(self._time, (last, group))) < 2 * LAUNCH
            last = (self.merge([last, group]) if last and is_short else None) or group

    def merge(self, groups: Sequence[Group]) -> Group | None:
        """Replaces two groups, or all, by one, if that is legal and faster."""
        plan = self.plan
        if any(map(self._stands_alone, groups)) or not may_share_domain(groups):
            return None
        if _feeds_matmul(groups):
            return None
        if len(groups) == 2 and not plan.order.make_adjacent(*groups):
            return None
        union = plan.union(sorted(groups, key=plan.order.position.__getitem__))
        if self._time(union) >= sum(map(self._time, groups)) or not self._legality.allows(union):
            return None
        plan.merge(groups, union)
        return union

    def _stands_alone(self, group: Group) -> bool:
        """Whether this is a scatter, or a copy that must stay one.

        An update in place drops the copy of its base, and a chain needs its rearranged biases.
        """
        first = group.stores[0]
        if first.value in self.plan.rearranged:
            return True
        return bool(first.indices) or self.plan.updates.get(first.target) is first.value

    def _partners(self, group: Group) -> Iterator[Group]:
        """Producers, consumers, and those that read the same data other than for a matmul."""
        plan, operands = self.plan, _matmul_inputs(group)
        inputs = [value for value in group.reads if value not in operands]
        yield from (plan.producer[value] for value in inputs if value in plan.producer)
        for store in group.stores:
            yield from itertools.islice(plan.readers.get(store.value, ()), MAX_PARTNERS)
        for value in _shared_inputs(group):
            if len(readers := plan.readers[value]) <= MAX_PARTNERS:
                yield from readers

    def _saving(self, a: Group, b: Group) -> int:
        """Roughly how many bytes a merge would spare, which orders the attempts."""
        saved = sum(size_in_bytes(value) for value in set(a.reads).intersection(b.reads))
        for producer, consumer in ((a, b), (b, a)):
            for value in producer.owned.intersection(consumer.reads):
                saved += size_in_bytes(value) * (2 if len(self.plan.readers[value]) == 1 else 1)
        return saved

    def _time(self, group: Group) -> float:
        if group not in self._times:
            plan = self.plan
            values = [value for store in group.stores for value in (store.value, *store.indices)]
            cost = measure(values, lambda v: v in plan.home and v not in group.owned)
            moved = cost.bytes_read + sum(size_in_bytes(store.value) for store in group.stores)
            total = LAUNCH + time(moved, cost.instructions)
            too_large = cost.size + ARRAY_SIZE * len(group.stores) > MAX_SIZE
            self._times[group] = math.inf if too_large else total + self._copying_back(group)
        return self._times[group]

    def _copying_back(self, group: Group) -> float:
        """The time of the copies for the updates that `group` cannot make in place."""
        updates = [(self.plan.updates.get(store.target), store.target) for store in group.stores]
        return sum(
            LAUNCH + 2 * size_in_bytes(argument)
            for argument, buffer in updates
            if argument is not None and not reads_in_step(group, argument, buffer)
        )


def _matmul_inputs(group: Group) -> set[SSAValue]:
    """The stored values that the matmuls of `group` read."""
    found = set()
    for op in group.ops:
        operands = [*op.operands] if isinstance(op, ProductOp) else []
        for factor in block_scaled(op) if isinstance(op, MatmulOp) else ():
            operands += [part.source for part in (factor.narrow, *factor.scales)]
        for value in operands:
            while value not in group.reads and isinstance(value.owner, ViewOp):
                value = value.owner.source
            found.add(value)
    return found


def _shared_inputs(group: Group) -> list[SSAValue]:
    """The large inputs of `group`, which a sibling could read with it."""
    largest, operands = max(map(size_in_bytes, group.reads), default=0), _matmul_inputs(group)
    return [v for v in group.reads if 8 * size_in_bytes(v) >= largest and v not in operands]


def _feeds_matmul(groups: Sequence[Group]) -> bool:
    """Whether one of the groups stores what a matmul among them has to read from memory."""
    operands = {value for group in groups for value in _matmul_inputs(group)}
    return any(not operands.isdisjoint(group.owned) for group in groups)

"""A plan says which values are stored, in which buffers, and by which groups of stores.

A group becomes a kernel. It computes all that its stores need, back to the arguments and the values
that other groups store. A buffer is an argument or the result of a `tensor.empty` not yet placed.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from fuser.dialects.navigation import users
from fuser.dialects.op import Op, ops_in
from fuser.dialects.target import DEFAULT_TARGET, target_of
from fuser.dialects.tensor.compute import ScatterOp
from fuser.dialects.tensor.host import EmptyOp, FuncOp, KernelOp, WriteOp
from fuser.dialects.types import Array, array_of
from fuser.passes.tensor.graph import is_empty, signature
from fuser.passes.tensor.segmentation.layout import Layouts
from fuser.passes.tensor.segmentation.order import Order


@dataclass(frozen=True, eq=False)
class Store:
    """What will be a `tensor.write` of `value` to the buffer `target`."""

    value: SSAValue
    target: SSAValue
    indices: tuple[SSAValue, ...] = ()
    combine: str = ""


@dataclass(eq=False)
class Group:
    """`ops` compute the `stores` from `reads`. `owned` are the cut values among their results.

    Both lists are in depth-first order, which does not depend on the rest of the function.
    """

    stores: list[Store]
    owned: frozenset[SSAValue]
    ops: list[Op]
    reads: list[SSAValue]


class Plan:
    """Starts with a group for each of the `cuts`, the values that are read back from memory.

    Those that are `rearranged` are stored row by row, whatever the order of their inputs.
    """

    def __init__(
        self, function: FuncOp, cuts: Collection[SSAValue], rearranged: Collection[SSAValue] = ()
    ) -> None:
        self.function, module = function, function.parent_op()
        self.rearranged = rearranged
        self.target = target_of(module) if isinstance(module, ModuleOp) else DEFAULT_TARGET
        self.order: Order[Group] = Order()
        self.home: dict[SSAValue, SSAValue] = {arg: arg for arg in function.body.args}
        """The buffer that holds each argument and each cut value."""
        self.readers: dict[SSAValue, dict[Group, None]] = {}
        self.producer: dict[SSAValue, Group] = {}
        self.moved: dict[SSAValue, SSAValue] = {}
        """Buffers that turned out to be arguments."""
        ops = ops_in(function.body)
        self._position = {op: i for i, op in enumerate(ops)}
        kinds: dict[Hashable, int] = {}
        self._kind = {op: kinds.setdefault(signature(op), len(kinds)) for op in ops}
        self._layouts = Layouts()

        returned = function.terminator
        self.results = [_buffer(returned.array(i)) for i in range(len(returned.values))]
        writes = [op for op in ops if isinstance(op, WriteOp)]
        self.updates = {_buffer(array_of(op.target)): op.target for op in writes}
        """For each argument that is overwritten, the buffer that gets its new contents."""
        values = [*returned.values, *(op.value for op in writes)]
        self.sinks = dict(zip([*self.results, *self.updates], values, strict=True))
        """The buffers that the caller needs, with their values."""
        targets: dict[SSAValue, list[SSAValue]] = {}
        for target, value in self.sinks.items():
            if not is_empty(value):
                targets.setdefault(value, []).append(target)

        for arg in function.body.args:
            self._layouts.fix(arg, array_of(arg))
            self._add_copies(arg, targets.get(arg, []))
        for op in ops:
            self._layouts.infer(op)
            self._add_stores(op, cuts, targets)

    def _add_stores(
        self, op: Op, cuts: Collection[SSAValue], targets: dict[SSAValue, list[SSAValue]]
    ) -> None:
        if isinstance(op, ScatterOp):
            self._add_scatter(op, targets)
            return
        stores: list[Store] = []
        owned = [result for result in op.results if result in cuts]
        for result in op.results:
            wanted = targets.get(result, [])
            if result in owned:
                layout = array_of if result in self.rearranged else self._layouts.array
                wanted = wanted or [_buffer(layout(result))]
                self._set_home(result, wanted[0])
            stores += [Store(result, target) for target in wanted]
        if stores:
            self.add(self.group(stores, owned))

    def _add_scatter(self, op: ScatterOp, targets: dict[SSAValue, list[SSAValue]]) -> None:
        """A chain of scatters shares one buffer, which a group of its own fills with the base."""
        if _continues(op):
            buffer, filler = self.home[op.base], self.producer[op.base]
        else:
            last = op
            while isinstance(step := users(last.result)[0], ScatterOp) and _continues(step, last):
                last = step
            wanted = targets.get(last.result)
            buffer = wanted.pop() if wanted else _buffer(self._layouts.array(op.base))
            filler = self.add(self.group([Store(op.base, buffer)]))
        self._set_home(op.result, buffer)
        store = Store(op.updates, buffer, op.indices, op.combine)
        self.producer[op.result] = self.add(self.group([store]), filler)
        self._add_copies(op.result, targets.get(op.result, []))

    def _add_copies(self, value: SSAValue, targets: Sequence[SSAValue]) -> None:
        if targets:
            self.add(self.group([Store(value, target) for target in targets]))

    def _set_home(self, value: SSAValue, buffer: SSAValue) -> None:
        self.home[value] = buffer
        self._layouts.fix(value, array_of(buffer))

    def group(self, stores: Sequence[Store], owned: Iterable[SSAValue] = ()) -> Group:
        """The group that does `stores`, and computes the cut values `owned` on the way."""
        own = frozenset(owned)
        ops: list[Op] = []
        seen: set[Op] = set()
        reads: dict[SSAValue, None] = {}
        pending: list[SSAValue | Op] = [v for s in stores for v in (s.value, *s.indices)]
        pending.reverse()
        while pending:
            item = pending.pop()
            if isinstance(item, Op):
                ops.append(item)
            elif item in self.home and item not in own:
                reads[item] = None
            elif isinstance(op := item.owner, Op) and op not in seen:
                seen.add(op)
                pending += [op, *reversed(op.operands)]
        return Group(list(stores), own, ops, list(reads))

    def add(self, group: Group, *predecessors: Group) -> Group:
        producers = [self.producer[value] for value in group.reads if value in self.producer]
        self.order.append(group, [*producers, *predecessors])
        self._register(group)
        return group

    def union(self, groups: Sequence[Group]) -> Group:
        """One group for the work of several, less the stores that only they would read."""
        owned = frozenset().union(*(group.owned for group in groups))
        members = set(groups)
        private = {self.home[v] for v in owned if members.issuperset(self.readers.get(v, ()))}
        stores = [store for group in groups for store in group.stores]
        needed = [s for s in stores if s.target in self.sinks or s.target not in private]
        return self.group(needed, owned)

    def merge(self, groups: Sequence[Group], union: Group) -> None:
        """Replaces `groups`, which are adjacent or are all groups, by their `union`."""
        for group in groups:
            for value in group.reads:
                del self.readers[value][group]
        self.order.merge(groups, union)
        self._register(union)

    def _register(self, group: Group) -> None:
        self.producer.update(dict.fromkeys(group.owned, group))
        for value in group.reads:
            self.readers.setdefault(value, {})[group] = None

    def resolve(self, buffer: SSAValue) -> SSAValue:
        return self.moved.get(buffer, buffer)

    def buffers(self, group: Group) -> list[SSAValue]:
        """What the kernel of `group` is called with: inputs as it needs them, then outputs."""
        used = [*(self.home[value] for value in group.reads), *(s.target for s in group.stores)]
        return list(dict.fromkeys(map(self.resolve, used)))

    def key(self, group: Group) -> Hashable:
        """Equal for groups whose kernels are the same but for names."""
        slot = {buffer: i for i, buffer in enumerate(self.buffers(group))}
        number = {value: slot[self.resolve(self.home[value])] for value in group.reads}
        parts: list[Hashable] = [tuple(map(array_of, slot))]
        for op in group.ops:
            parts.append((self._kind[op], *(number[operand] for operand in op.operands)))
            for result in op.results:
                number[result] = -len(number) - 1
        for s in group.stores:
            sources = (number[value] for value in (s.value, *s.indices))
            parts.append((slot[self.resolve(s.target)], s.combine, *sources))
        return tuple(parts)

    def outline(self, group: Group, name: str, buffers: Sequence[SSAValue]) -> KernelOp:
        """The kernel that does the work of `group` when it is called with `buffers`."""
        block = Block(arg_types=[buffer.type for buffer in buffers])
        inner = dict(zip(buffers, block.args, strict=True))
        for buffer, arg in inner.items():
            arg.name_hint = buffer.name_hint
        values: dict[SSAValue, SSAValue]
        values = {value: inner[self.resolve(self.home[value])] for value in group.reads}
        for op in sorted(group.ops, key=self._position.__getitem__):
            copy = op.clone_without_regions(values)
            copy.location = op.location
            block.add_op(copy)
        for store in group.stores:
            target, indices = inner[self.resolve(store.target)], [values[i] for i in store.indices]
            write = WriteOp(values[store.value], target, indices, store.combine)
            source = store.value.owner
            write.location = (source if isinstance(source, Op) else self.function).location
            block.add_op(write)
        kernel = KernelOp(name, block)
        kernel.location = self.function.location
        return kernel


def _buffer(array: Array) -> SSAValue:
    return EmptyOp(type=array.ir).result


def _continues(op: ScatterOp, previous: ScatterOp | None = None) -> bool:
    """Whether the base of `op` is a scatter (`previous`, if given) that nothing else uses."""
    source = op.base.owner
    return isinstance(source, ScatterOp) and previous in (None, source) and op.base.has_one_use()

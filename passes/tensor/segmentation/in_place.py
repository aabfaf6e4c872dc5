"""Updates of arguments. Each is planned into a temporary, and moves into place if that is safe."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.index import Expr
from fuser.dialects.navigation import users
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import ReduceOp, ScatterOp
from fuser.dialects.tensor.host import FuncOp, WriteOp
from fuser.dialects.tensor.views import ConcatOp, PadOp, ViewOp
from fuser.passes.tensor.graph import ELEMENTWISE, Index, any_index, is_empty
from fuser.passes.tensor.rewriting import erase
from fuser.passes.tensor.segmentation.classify import chain_objection
from fuser.passes.tensor.segmentation.legality import is_chain
from fuser.passes.tensor.segmentation.plan import Group, Plan, Store


def normalize_writes(function: FuncOp) -> None:
    """Leaves at most one write to each argument, without indices, just before the return."""
    contents: dict[SSAValue, SSAValue] = {}
    for op in ops_in(function.body):
        if isinstance(op, WriteOp):
            value = op.value
            if op.indices:
                value = _scattered(op, contents.get(op.target, op.target))
            contents[op.target] = value
            erase(op)
    for target, value in contents.items():
        if value is not target and not is_empty(target):
            Builder(function.terminator).write(value, target)


def _scattered(write: WriteOp, base: SSAValue) -> SSAValue:
    """What an argument that holds `base` holds after a write with indices.

    A function that appends to a cache and then reads it has that value already. If nothing needs
    the old contents, the readers can use the argument itself, and the cache is not copied.
    """
    match [user for user in users(base) if user is not write]:
        case [ScatterOp() as op] if op.combine == write.combine:
            if tuple(op.operands) == (base, write.value, *write.indices):
                return op.result
    return Builder(write).scatter(base, write.value, write.indices, write.combine)


def place_updates(plan: Plan, keeps_chains: bool) -> None:
    """Has each update written straight into its argument, or else copied there at the end.

    With `keeps_chains`, it is also copied where the update in place would break up a chain.
    """
    groups = plan.order.sorted()
    first_writer = {store.target: group for group in reversed(groups) for store in group.stores}
    for buffer, argument in plan.updates.items():
        writer = first_writer[buffer]
        stays = keeps_chains and _breaks_chain(plan, writer, buffer, argument)
        if stays or not _move(plan, writer, buffer, argument):
            plan.home[buffer] = buffer
    for buffer, argument in plan.updates.items():
        if buffer not in plan.moved:
            plan.add(plan.group([Store(buffer, argument)]))


def _breaks_chain(plan: Plan, writer: Group, buffer: SSAValue, argument: SSAValue) -> bool:
    """Whether the schedulers would refuse a chain that wrote `argument` in place of `buffer`."""
    if argument not in writer.reads or not is_chain(writer):
        return False
    plan.moved[buffer] = argument
    kernel = plan.outline(writer, "candidate", plan.buffers(writer))
    del plan.moved[buffer]
    return bool(chain_objection(kernel, plan.target))


def _move(plan: Plan, writer: Group, buffer: SSAValue, argument: SSAValue) -> bool:
    others = [group for group in plan.readers.get(argument, ()) if group is not writer]
    if not reads_in_step(writer, argument, buffer):
        return False
    if not all(plan.order.require(reader, writer) for reader in others):
        return False
    plan.moved[buffer] = argument
    writer.stores = [s for s in writer.stores if s.value is not argument or s.target is not buffer]
    return True


def reads_in_step(group: Group, argument: SSAValue, buffer: SSAValue) -> bool:
    """Whether each element of `argument` is read only where that element of `buffer` is made.

    That holds for any number of stores if only elementwise ops and reductions use the argument.
    With views it is proved only for a single store whose views cancel, as in `x[1:] += 1`. Should a
    schedule still move a read to another thread, `split-launches` adds a temporary.
    """
    reached, is_elementwise = {argument}, True
    for op in group.ops:
        if isinstance(op, ReduceOp) and is_elementwise:
            continue
        if not reached.isdisjoint(op.operands):
            is_elementwise &= isinstance(op, ELEMENTWISE)
            reached.update(op.results)
    stores = [s for s in group.stores if not reached.isdisjoint((s.value, *s.indices))]
    if is_elementwise:
        return True
    if len(stores) != 1 or stores[0].target is not buffer or stores[0].indices:
        return False
    at = any_index(shape_of(argument))
    needed: dict[SSAValue, set[Index]] = {stores[0].value: {at}}
    for op in reversed(group.ops):
        for index in [index for result in op.results for index in needed.get(result, ())]:
            if (sources := _operand_indices(op, index)) is None:
                return False
            for operand, source in zip(op.operands, sources, strict=True):
                if operand in reached:
                    needed.setdefault(operand, set()).add(tuple(source))
    return needed[argument] == {at}


def _operand_indices(op: Op, index: Index) -> list[Sequence[Expr]] | None:
    """The one element of each operand that element `index` of the result needs."""
    if isinstance(op, ViewOp):
        return [op.source_index(index)]
    if isinstance(op, PadOp):
        return [op.source_index(index)[0]]
    if isinstance(op, ConcatOp):
        return [source for source, _ in op.source_indices(index)]
    return [index] * len(op.operands) if isinstance(op, ELEMENTWISE) else None

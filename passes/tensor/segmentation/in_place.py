"""Updates of arguments. Each is planned into a temporary, and moves into place if that is safe."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.op import ops_in
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.host import FuncOp, WriteOp
from fuser.passes.tensor.graph import ELEMENTWISE, is_empty
from fuser.passes.tensor.rewriting import erase
from fuser.passes.tensor.segmentation.plan import Group, Plan, Store


def normalize_writes(function: FuncOp) -> None:
    """Leaves at most one write to each argument, without indices, just before the return."""
    contents: dict[SSAValue, SSAValue] = {}
    for op in ops_in(function.body):
        if isinstance(op, WriteOp):
            value = op.value
            if op.indices:
                base = contents.get(op.target, op.target)
                value = Builder(op).scatter(base, value, op.indices, op.combine)
            contents[op.target] = value
            erase(op)
    for target, value in contents.items():
        if value is not target and not is_empty(target):
            Builder(function.terminator).write(value, target)


def place_updates(plan: Plan) -> None:
    """Has each update written straight into its argument, or else copied there at the end."""
    groups = plan.order.sorted()
    first_writer = {store.target: group for group in reversed(groups) for store in group.stores}
    for buffer, argument in plan.updates.items():
        if not _move(plan, first_writer[buffer], buffer, argument):
            plan.home[buffer] = buffer
    for buffer, argument in plan.updates.items():
        if buffer not in plan.moved:
            plan.add(plan.group([Store(buffer, argument)]))


def _move(plan: Plan, writer: Group, buffer: SSAValue, argument: SSAValue) -> bool:
    others = [group for group in plan.readers.get(argument, ()) if group is not writer]
    if not reads_in_step(writer, argument):
        return False
    if not all(plan.order.require(reader, writer) for reader in others):
        return False
    plan.moved[buffer] = argument
    writer.stores = [s for s in writer.stores if s.value is not argument or s.target is not buffer]
    return True


def reads_in_step(group: Group, argument: SSAValue) -> bool:
    """Whether only elementwise ops lie between `argument` and the stores of `group`."""
    reached = {argument}
    for op in group.ops:
        if not reached.isdisjoint(op.operands):
            if not isinstance(op, ELEMENTWISE):
                return False
            reached.add(op.result)
    return True

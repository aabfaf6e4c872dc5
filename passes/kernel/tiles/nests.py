"""Loop nests, and the proof by enumeration that one does what an instruction does.

An index is separated, by algebra, into a base that is fixed for one instruction and an offset that
depends only on the variables that the instruction covers. Those have few values, so the offset is
computed for all of them and compared with the instruction's own pattern.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.index import ZERO, Const, Expr, Var, evaluate, substitute, unflatten
from fuser.dialects.kernel.control import ForOp, Launch, extent_of
from fuser.dialects.kernel.memory import AllocOp
from fuser.dialects.op import Op, Operand, ops_in

Table = NDArray[np.int64]


def ancestors(op: Operation) -> Iterator[Op]:
    """The ops around `op`, from the innermost out to its function."""
    while isinstance(parent := op.parent_op(), Op):
        yield parent
        op = parent


def ancestor_in(block: Block, op: Op) -> Op:
    """The op directly in `block` that is `op` or holds it."""
    return next(outer for outer in (op, *ancestors(op)) if outer.parent is block)


def block_of(op: Operation) -> Block:
    assert op.parent is not None
    return op.parent


def loops_of_kind(op: Op, kind: str) -> list[ForOp]:
    """The loops of one kind around `op`, outermost first."""
    return [loop for loop in ancestors(op) if isinstance(loop, ForOp) and loop.kind == kind][::-1]


def alloc_of(buffer: SSAValue) -> AllocOp | None:
    return buffer.owner if isinstance(buffer.owner, AllocOp) else None


def users(buffer: SSAValue) -> list[Op]:
    found = dict.fromkeys(use.operation for use in buffer.uses)
    return [op for op in found if isinstance(op, Op)]


def indices(op: Op, buffer: SSAValue) -> dict[str, Expr]:
    """Each index by which `op` addresses `buffer`, by the name of its field."""
    operands = [name for name, field in op.fields.items() if isinstance(field, Operand)]
    names = [f"{name}_index" for name in operands if getattr(op, name) is buffer]
    return {n: getattr(op, n) for n in (name if name in op.fields else "index" for name in names)}


def reindex(op: Op, buffer: SSAValue, change: Callable[[Expr], Expr]) -> None:
    for name, index in indices(op, buffer).items():
        setattr(op, name, change(index))


def replace(old: Op, new: Sequence[Op]) -> None:
    block = block_of(old)
    block.insert_ops_before(new, old)
    block.erase_op(old)


def detach_all(block: Block) -> list[Op]:
    """Empties a block, and gives its ops."""
    ops = ops_in(block)
    for op in ops:
        block.detach_op(op)
    return ops


def as_thread(launch: Launch, thread: Expr) -> dict[Var, Expr]:
    """The thread indices of the thread with this number."""
    tids = launch.tids[::-1]
    return dict(zip(tids, unflatten(thread, [extent_of(v) for v in tids]), strict=True))


def separate(
    e: Expr, first: Mapping[Var, Expr], covered: Collection[Var]
) -> tuple[Expr, Expr] | None:
    """`e` as its value at the point `first` plus an offset in `covered` alone, if it is that."""
    base = substitute(e, first)
    offset = e - base
    return (base, offset) if offset.vars.issubset(covered) else None


def zeros(variables: Collection[Var]) -> dict[Var, Expr]:
    return dict.fromkeys(variables, ZERO)


def are_fixed(variables: Collection[Var]) -> bool:
    """Whether each has a constant extent, so that their values can be enumerated."""
    return all(isinstance(v.extent, Const) for v in variables)


class Points:
    """All values of some variables. Each group is an axis of a table, its last one fastest."""

    def __init__(self, *groups: Sequence[Var]) -> None:
        self.values: dict[str, Table] = {}
        sizes = [[v.hi + 1 for v in group] for group in groups]
        self.shape = tuple(int(np.prod(extents)) for extents in sizes)
        self.axes = np.ogrid[tuple(slice(size) for size in self.shape)]
        for group, extents, axis in zip(groups, sizes, self.axes, strict=True):
            if group:
                indices = np.unravel_index(axis.ravel(), extents)
                for v, index in zip(group, indices, strict=True):
                    self.values[v.name] = index.reshape(axis.shape)

    def table(self, e: Expr) -> Table:
        return np.broadcast_to(np.asarray(evaluate(e, self.values), np.int64), self.shape)

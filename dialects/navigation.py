"""Finds an op's surroundings and a buffer's users, and makes small edits, in any dialect."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.index import Expr
from fuser.dialects.op import Op, Operand, ops_in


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


def users(value: SSAValue) -> list[Op]:
    """The ops that use `value`, each once."""
    found = dict.fromkeys(use.operation for use in value.uses)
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

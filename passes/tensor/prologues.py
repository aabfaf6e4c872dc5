"""Finds what a matmul's operand is computed from, so that the matmul's kernel can compute it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BF16, F16
from fuser.dialects.navigation import users
from fuser.dialects.op import Op
from fuser.dialects.tensor.compute import ConstantOp, GatherOp, IotaOp, MatmulOp, SizeOp
from fuser.dialects.tensor.views import ConcatOp, ViewOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain.schedulers.matmul.unpacking import MAX_PARTS
from fuser.passes.tensor.graph import ELEMENTWISE, below_views, elements, size_in_bytes

MAX_OPS = 96
"""The most ops by which a matmul's kernel computes one operand."""
SMALL_TABLE = 1024
"""A gather from no more elements than this is a lookup in a code book, which a cache serves."""
MANY_WEIGHTS = 1 << 20
"""The elements from which an operand counts as large."""


class Prologue(NamedTuple):
    """`ops` compute an operand from `sources`."""

    ops: list[Op]
    sources: list[SSAValue]


def prologue_of(operand: SSAValue, is_stored: Callable[[SSAValue], bool]) -> Prologue | None:
    """How `operand` is computed from stored values.

    There is no prologue if the operand is of no half type, is only a view, or takes too many ops.
    """
    found, pending = Prologue([], []), [operand]
    while pending and len(found.ops) <= MAX_OPS:
        op = (value := pending.pop()).owner
        if is_stored(value) or not isinstance(op, Op) or not _is_local(op):
            found.sources.extend({value}.difference(found.sources))
        elif op not in found.ops:
            found.ops.append(op)
            pending += op.operands
    computes = any(isinstance(op, (*ELEMENTWISE, GatherOp)) for op in found.ops)
    return found if computes and not pending and dtype_of(operand) in (F16, BF16) else None


def _is_local(op: Op) -> bool:
    """Whether a tile of the op's result needs only a tile of each operand."""
    if isinstance(op, GatherOp):
        return elements(op.source) <= SMALL_TABLE
    if isinstance(op, ConcatOp):
        return len(op.args) <= MAX_PARTS and len({arg.type for arg in op.args}) == 1
    return isinstance(op, (*ELEMENTWISE, ViewOp, ConstantOp, IotaOp, SizeOp))


def is_only_multiplied(operand: SSAValue) -> bool:
    """Whether nothing but products needs the operand, so that it does not have to be stored."""
    pending = [below_views(operand)]
    while pending:
        for user in users(pending.pop()):
            if isinstance(user, ViewOp):
                pending.append(user.result)
            elif not isinstance(user, MatmulOp):
                return False
    return True


def unpacks(op: MatmulOp) -> bool:
    """Whether a large operand is computed from less than a byte of memory for each element.

    Such weights arrive so quickly that only tensor cores keep up, even when there is a single row.
    """
    for operand in (x for x in op.operands if elements(x) >= MANY_WEIGHTS):
        found = prologue_of(operand, lambda value: False)
        if found and sum(map(size_in_bytes, found.sources)) < elements(operand):
            return True
    return False

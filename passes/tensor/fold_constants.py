"""Afterwards no op computes from constants alone, or has a simpler form with the same bits.

    %one = tensor.constant 1.0
    %y = tensor.map mul(%x, %one)    ->    %x

`x + 0.0` and `x * 0.0` stay for floats: they change -0.0, infinity and NaN. A check that always
holds is dropped from the function's `tensor.return`.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import BOOL, I64, DType, Number
from fuser.dialects.scalar_ops import compute, convert
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.compute import CastOp, IotaOp, MapOp, SizeOp, TensorOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.graph import (
    COMMUTATIVE,
    below_views,
    is_empty,
    literal,
    operands_of,
    programs,
)
from fuser.passes.tensor.rewriting import Replacement, erase_unused, rewrite

_NEUTRAL = {"add": -0.0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "and": -1, "or": 0, "xor": 0}
"""The right operand with which each of these ops gives its left one."""


@dataclass(frozen=True)
class FoldConstants(ModulePass):
    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, TensorOp, _fold)
        for function in programs(op):
            returned = function.terminator
            if proved := [x for x in returned.conditions if literal(x) or is_empty(x)]:
                returned.drop_checks(proved)
                erase_unused(function)


def _fold(b: Builder, op: TensorOp) -> Replacement:
    if isinstance(op, SizeOp) and op.size.lo == op.size.hi:
        return b.constant(op.size.lo, I64)
    if isinstance(op, ViewOp) and (number := literal(op.source)) is not None:
        return b.constant(number, op.array.dtype, op.array.shape)
    if not isinstance(op, MapOp | CastOp):
        return None
    if all(literal(x) is not None for x in op.operands):
        args = [np.asarray(literal(x), dtype_of(x).numpy) for x in op.operands]
        value = compute(op.op, *args) if isinstance(op, MapOp) else convert(args[0], op.dtype)
        return b.constant(value.item(), op.array.dtype, op.array.shape)
    if isinstance(op, CastOp):
        return _cast(b, op)
    if op.op == "where":
        condition, yes, no = op.args
        known = yes is no or literal(condition)
        return None if known is None else yes if known else no
    if op.op in ("neg", "not") and (inner := operands_of(op.args[0], op.op)):
        return inner[0]
    if len(op.args) == 2:
        left, right = op.args
        if op.op == "sub" and op.array.dtype.kind == "i" and literal(left) == 0:
            return b.map("neg", right)
        if (number := literal(right)) is not None:
            return _with_number(b, op, left, number)
        if (number := literal(left)) is not None and op.op in COMMUTATIVE:
            return _with_number(b, op, right, number)
    return None


def _with_number(b: Builder, op: MapOp, x: SSAValue, number: Number) -> Replacement:
    dtype, name = dtype_of(x), op.op
    if name in _NEUTRAL and repr(number) == repr(dtype.round(_NEUTRAL[name])):
        return x
    if name == "mul" and dtype.kind == "i" and number == -1:
        return b.map("neg", x)
    if name == "pow" and number == 2:
        return b.map("mul", x, x)
    if name == "div" and abs(math.frexp(number)[0]) == 0.5:
        exact = math.isfinite(1 / number) and dtype.round(1 / number) == 1 / number
        return b.map("mul", x, 1 / number) if exact else None
    if name in ("mul", "and") and dtype.kind != "f" and number == 0:
        return b.constant(0, dtype, op.array.shape)
    if name in ("lt", "le", "gt", "ge") and (count := _counts_to(x)) is not None:
        outcomes = {getattr(operator, name)(end, number) for end in (0, count - 1)}
        return b.constant(outcomes.pop(), BOOL, op.array.shape) if len(outcomes) == 1 else None
    return None


def _counts_to(value: SSAValue) -> int | None:
    """A number that all elements are below, if they come from an iota."""
    op = below_views(value).owner
    return op.extent.hi if isinstance(op, IotaOp) else None


def _cast(b: Builder, op: CastOp) -> Replacement:
    inner = op.source.owner
    if op.dtype is dtype_of(op.source):
        return op.source
    if isinstance(inner, CastOp) and _holds(inner.dtype, dtype_of(inner.source)):
        return b.cast(inner.source, op.dtype)
    return None


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if narrow is BOOL:
        return True
    if wide.kind != "f":
        (low, high), (lowest, highest) = narrow.limits, wide.limits
        return narrow.kind != "f" and lowest <= low and high <= highest
    if narrow.kind == "f":
        return wide.size > narrow.size
    odd = (1 << 8 * narrow.size) - 1
    return wide.round(odd) == odd

"""A division by a value that many elements share becomes one to three multiplications.

    %w = tensor.broadcast %d ...          %r = tensor.map reciprocal(%d)
    %y = tensor.map div(%x, %w)     ->    %y = %x * broadcast %r

That plain form is for divisors that are rounded themselves and cannot be huge or tiny: a square
root, or a softmax's total. Any other divisor is first scaled into range by a power of two s, and
its reciprocal is held as the sum of two floats: `y = fma(x * s, high, x * s * low)`. This is within
one unit in the last place, and exact where the quotient is, so `x / x.max()` reaches 1. A quotient
whose last bit matters, as under a floor, an integer cast or a comparison, stays a division.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import F32, DType, Number
from fuser.dialects.index import estimate, product
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.compute import MapOp, ReduceOp
from fuser.dialects.tensor.views import BroadcastOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.graph import below_views, literal, operands_of
from fuser.passes.tensor.rewriting import Replacement, rewrite
from fuser.passes.tensor.sensitivity import sensitive_values

MIN_RUN = 16
"""How many neighbouring elements must share a divisor to repay the two-word form."""


@dataclass(frozen=True)
class HoistReciprocals(ModulePass):
    name = "hoist-reciprocals"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, MapOp, functools.partial(_hoist, sensitive_values(op, relative=True)))


def _hoist(sensitive: set[SSAValue], b: Builder, op: MapOp) -> Replacement:
    if op.op != "div" or op.result in sensitive:
        return None
    dtype, shape, wide = op.array.dtype, op.array.shape, op.args[1].owner
    working = F32 if dtype.is_narrow_float else dtype
    if (number := literal(op.args[1])) is not None:
        if not 1 / _far(working) < abs(number) < _far(working):
            return None
        return _times(b, b.cast(op.args[0], working), *_words(number, working), dtype)
    if not isinstance(wide, BroadcastOp):
        return None
    divisor, axes = wide.source, wide.axes
    if _is_tame(divisor):
        root = operands_of(divisor, "sqrt")
        inverse = b.map("rsqrt", *root) if root else b.map("reciprocal", divisor)
        return b.map("mul", op.args[0], b.broadcast(inverse, shape, axes))
    if estimate(product(shape[max(axes, default=-1) + 1 :])) < MIN_RUN:
        return None
    parts = _reciprocal(b, b.cast(divisor, working))
    scale, high, low = (b.broadcast(part, shape, axes) for part in parts)
    return _times(b, b.map("mul", b.cast(op.args[0], working), scale), high, low, dtype)


def _times(
    b: Builder, x: SSAValue, high: SSAValue | float, low: SSAValue | float, dtype: DType
) -> SSAValue:
    return b.cast(b.map("fma", x, high, b.map("mul", x, low)), dtype)


def _far(dtype: DType) -> float:
    """Between this and its inverse, both words of a reciprocal are normal numbers."""
    return float(2.0 ** (np.finfo(dtype.numpy).maxexp // 2))


def _words(divisor: Number, dtype: DType) -> tuple[float, float]:
    """`high` and `low` as `_reciprocal` makes them, for a literal that needs no scaling."""
    high = dtype.round((1 - 4 * float(np.finfo(dtype.numpy).eps)) / divisor)
    return high, float(1 / Fraction(divisor) - Fraction(high))


def _reciprocal(b: Builder, divisor: SSAValue) -> tuple[SSAValue, SSAValue, SSAValue]:
    """s, high and low, with 1 / divisor = s * (high + low) to nearly twice the precision.

    `high` errs towards zero, so `low` has its sign and is not zero: an infinite dividend gives no
    NaN, and a zero keeps its sign. For a divisor of zero or infinity `fmax` drops the NaN excess.
    """
    dtype = dtype_of(divisor)
    far, eps = _far(dtype), float(np.finfo(dtype.numpy).eps)
    size = b.map("abs", divisor)
    up = b.map("where", b.map("lt", size, 1 / far), far, b.constant(1, dtype))
    scale = b.map("where", b.map("gt", size, far), 1 / far, up)
    scaled = b.map("mul", divisor, scale)
    rough = b.map("reciprocal", scaled)
    high = b.map("mul", rough, 1 - 4 * eps)
    excess = b.map("fma", b.map("neg", scaled), high, 1.0)
    return scale, high, b.map("mul", b.map("fmax", excess, eps * eps), rough)


def _is_tame(value: SSAValue) -> bool:
    """Whether each element and its reciprocal are normal numbers, or else zero, infinite or NaN."""
    value = below_views(value)
    if (choice := operands_of(value, "where")) and math.isnan(literal(choice[1]) or 0):
        value = choice[2]
    op = value.owner
    if isinstance(op, ReduceOp) and op.reducer == "max_sum_exp":
        return value is op.results[1] and literal(op.args[1]) == 1
    return bool(operands_of(value, "sqrt")) and not dtype_of(value).is_narrow_float

"""Rules for elementwise ops."""

from __future__ import annotations

import functools
from typing import Any

import torch
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, DType
from fuser.dialects.index import Expr
from fuser.dialects.types import array_of
from fuser.runtime.libraries.torch import FROM_TORCH, TO_TORCH
from fuser.torch_backend.nodes import aten, prims
from fuser.torch_backend.rules.site import Kind, Operand, Site, Unsupported, holds, rule, widened

_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh copysign cos cosh erf erfc erfinv exp exp2 expm1
    gcd hypot lgamma log log10 log1p log2 mul neg reciprocal rsqrt sigmoid sin sinh sqrt tan tanh
"""
_ARITHMETIC = {getattr(aten, name): name for name in _SAME_NAME.split()} | {
    aten.__lshift__: "shl",
    aten.__rshift__: "shr",
    aten.bitwise_and: "and",
    aten.bitwise_left_shift: "shl",
    aten.bitwise_not: "not",
    aten.bitwise_or: "or",
    aten.bitwise_right_shift: "shr",
    aten.bitwise_xor: "xor",
    aten.floor_divide: "floordiv",
    aten.fmax: "fmax",
    aten.fmin: "fmin",
    aten.maximum: "max",
    aten.minimum: "min",
    aten.true_divide: "div",
}
_ROUNDINGS = {
    aten.ceil: "ceil",
    aten.floor: "floor",
    aten.trunc: "trunc",
    aten.round.default: "rint",
}
_LOGICAL = {getattr(aten, f"logical_{name}"): name for name in ("and", "not", "or", "xor")}
_COMPARISONS = {getattr(aten, name): name for name in ("eq", "ge", "gt", "le", "lt", "ne")}
_DIVISIONS = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}

pointwise = functools.partial(rule, Kind.POINTWISE)


def _arithmetic(op: str, at: Site, *operands: Operand) -> SSAValue:
    return at.b.map(op, *map(at.wide, operands))


def _stepwise(op: str, at: Site, *operands: Operand) -> SSAValue:
    """For these ops PyTorch rounds a scalar to the half type, which can change the whole result."""
    return _arithmetic(op, at, *(at.convert(x, at.out.dtype) for x in operands))


def _rounding(op: str, at: Site, x: SSAValue) -> SSAValue:
    return at.b.map(op, x) if at.out.dtype.kind == "f" else x


def _logical(op: str, at: Site, *operands: Operand) -> SSAValue:
    return at.b.map(op, *(at.convert(x, BOOL) for x in operands))


def _comparison(op: str, at: Site, x: Operand, y: Operand) -> SSAValue:
    dtype = _promoted(x, y)
    return at.b.map(op, *(at.b.cast(at.convert(v, dtype), widened(dtype)) for v in (x, y)))


def _promoted(*operands: Operand) -> DType:
    def stand_in(x: Operand) -> Any:
        if not isinstance(x, SSAValue):
            return 1 if isinstance(x, Expr) else x
        array = array_of(x)
        return torch.empty([1] * array.rank, dtype=TO_TORCH[array.dtype], device="meta")

    return FROM_TORCH[torch.result_type(*map(stand_in, operands))]


def _float_test(op: str, at: Site, x: SSAValue) -> SSAValue:
    if array_of(x).dtype.kind == "f":
        return at.b.map(op, x)
    return at.b.map("lt", x, 0) if op == "signbit" else at.convert(False, BOOL)


for _table, _build in (
    (_ARITHMETIC, _arithmetic),
    ({aten.fmod: "fmod", aten.remainder: "mod"}, _stepwise),
    (_ROUNDINGS, _rounding),
    (_LOGICAL, _logical),
    (_COMPARISONS, _comparison),
    ({aten.isinf: "isinf", aten.isnan: "isnan", aten.signbit: "signbit"}, _float_test),
):
    for _op, _name in _table.items():
        pointwise(_op)(functools.partial(_build, _name))


@pointwise(aten.clone, aten.lift_fresh_copy, aten._to_copy, prims.convert_element_type)
def _same(at: Site, x: SSAValue, *_: Any, **__: Any) -> SSAValue:
    return at.b.cast(x, at.out.dtype)


def _scaled(at: Site, x: Operand, alpha: Operand) -> SSAValue:
    return at.wide(x) if alpha == 1 else _arithmetic("mul", at, x, alpha)


@pointwise(aten.add)
def _add(at: Site, x: Operand, y: Operand, alpha: Operand = 1) -> SSAValue:
    return at.b.map("add", at.wide(x), _scaled(at, y, alpha))


@pointwise(aten.sub)
def _sub(at: Site, x: Operand, y: Operand, alpha: Operand = 1) -> SSAValue:
    return at.b.map("sub", at.wide(x), _scaled(at, y, alpha))


@pointwise(aten.div)
def _div(at: Site, x: Operand, y: Operand, rounding_mode: str | None = None) -> SSAValue:
    if rounding_mode == "trunc" and at.out.dtype.is_narrow_float and isinstance(y, SSAValue):
        # PyTorch rounds the quotient of two tensors to the half type before it truncates it.
        quotient = at.b.cast(_stepwise("div", at, x, y), at.out.dtype)
        return _arithmetic("trunc", at, quotient)
    return _arithmetic(_DIVISIONS[rounding_mode], at, x, y)


@pointwise(prims.fma)
def _fma(at: Site, *operands: Operand) -> SSAValue:
    return _arithmetic("fma", at, *operands)


@pointwise(aten.pow)
def _pow(at: Site, x: Operand, y: Operand) -> SSAValue:
    """With the same shortcuts for constant exponents as PyTorch."""
    base = at.wide(x)
    if isinstance(y, int | float) and y in _ROOTS:
        return at.b.map(_ROOTS[y], base)
    if isinstance(y, int | float) and y in (-2, -1, 1, 2, 3):
        power = functools.reduce(functools.partial(at.b.map, "mul"), [base] * abs(int(y)))
        return power if y > 0 else at.b.map("reciprocal", power)
    return at.b.map("pow", base, at.wide(y))


@pointwise(aten.relu)
def _relu(at: Site, x: SSAValue) -> SSAValue:
    return _arithmetic("max", at, x, 0)


@pointwise(aten.sign)
def _sign(at: Site, x: SSAValue) -> SSAValue:
    """Of NaN it is 0."""
    above, below = (at.b.map(op, x, 0) for op in ("gt", "lt"))
    return at.b.map("where", below, at.wide(-1), at.wide(above))


@pointwise(aten.clamp)
def _clamp(
    at: Site, x: SSAValue, min: Operand | None = None, max: Operand | None = None
) -> SSAValue:
    x = at.wide(x)
    for op, limit in (("max", min), ("min", max)):
        if limit is not None:
            if at.out.dtype.kind in "iu" and not holds(at.out.dtype, limit):
                raise Unsupported(f"a limit may not fit {at.out.dtype.numpy}")
            x = at.b.map(op, x, at.wide(limit))
    return x


pointwise(aten.clamp_min)(_clamp)
pointwise(aten.clamp_max)(lambda at, x, limit: _clamp(at, x, None, limit))


@pointwise(aten.where.self)
def _where(at: Site, condition: SSAValue, x: Operand, y: Operand) -> SSAValue:
    return at.b.map("where", at.b.cast(condition, BOOL), at.wide(x), at.wide(y))

"""Ufuncs, and the other functions that work on each element alone."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, F64, I64, U64, DType, Number
from fuser.dialects.scalar_ops import compute
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.types import dtype_of
from fuser.tracing import session
from fuser.tracing.promotion import (
    as_operand,
    as_tracer,
    as_value,
    check_cast,
    common_dtype,
    dtype_from,
    is_number,
    is_weak,
    loop_dtypes,
    shape_of_operand,
    widen,
)
from fuser.tracing.session import broadcast, broadcast_shapes, builder
from fuser.tracing.stand_in import IMPLEMENTATIONS, UNKNOWN, ValuesNeededError, implements
from fuser.tracing.storage import Storage
from fuser.tracing.tracer import Tracer

_LONGEST_POWER = 8
"""A power with a literal integer exponent of up to this size is multiplied out."""


def _where_wraps() -> bool:
    """Whether this version of NumPy wraps an int that is too large for `np.where`, or raises."""
    try:
        return bool(np.where(True, 256, np.uint8(1)) == 0)
    except OverflowError:
        return False


_WHERE_WRAPS = _where_wraps()


def apply(op: str, *operands: SSAValue | Number) -> SSAValue:
    """Applies the scalar op of this name to each element, after broadcasting the operands."""
    shape = broadcast_shapes(*(shape_of(x) for x in operands if isinstance(x, SSAValue)))
    return builder().map(
        op, *(broadcast(x, shape) if isinstance(x, SSAValue) else x for x in operands)
    )


def _is_float(x: SSAValue) -> bool:
    return dtype_of(x).kind == "f"


def _of_floats(op: str, otherwise: Callable[[SSAValue], SSAValue]) -> Callable[..., SSAValue]:
    return lambda x: apply(op, x) if _is_float(x) else otherwise(x)


def _logical(op: str) -> Callable[..., SSAValue]:
    return lambda *operands: apply(op, *(builder().cast(x, BOOL) for x in operands))


def _ignoring_nan(op: str) -> Callable[..., SSAValue]:
    return lambda a, b: apply(f"f{op}" if _is_float(a) else op, a, b)


def _log_add_exp(exp: str, scale: float) -> Callable[..., SSAValue]:
    def combine(a: SSAValue, b: SSAValue) -> SSAValue:
        a, b = widen(a), widen(b)
        gap = apply("where", apply("eq", a, b), 0, apply("abs", apply("sub", a, b)))
        rest = apply("log1p", apply(exp, apply("neg", gap)))
        return apply("add", apply("max", a, b), apply("mul", rest, scale))

    return combine


def _heaviside(x: SSAValue, at_zero: SSAValue) -> SSAValue:
    return apply("where", apply("eq", x, 0), at_zero, apply("max", apply("sign", x), 0))


def _next_after(x: SSAValue, towards: SSAValue) -> SSAValue:
    """For a narrow float, a step of a little more than half the spacing rounds to the neighbour."""
    if not dtype_of(x).is_narrow_float:
        return apply("nextafter", x, towards)
    info = ml_dtypes.finfo(dtype_of(x).numpy)
    eps, least, top = float(info.eps), float(info.smallest_subnormal), float(info.max)
    x, towards = widen(x), widen(towards)
    step = apply("max", apply("mul", apply("abs", x), eps / 2 * (1 + eps)), least)
    moved = apply("add", x, apply("copysign", step, apply("sub", towards, x)))
    moved = apply("where", apply("isinf", x), apply("copysign", top, x), moved)
    differ = apply("or", apply("lt", x, towards), apply("gt", x, towards))
    return apply("where", differ, moved, apply("where", apply("isnan", x), x, towards))


def _lcm(a: SSAValue, b: SSAValue) -> SSAValue:
    return apply("mul", apply("truncdiv", apply("abs", a), apply("gcd", a, b)), apply("abs", b))


_SAME_NAME = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh hypot copysign "
    "rint sign signbit fmod gcd"
)
_UFUNCS: dict[np.ufunc, str | Callable[..., SSAValue]] = {
    **{getattr(np, name): name for name in _SAME_NAME.split()},
    np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.negative: "neg",
    np.floor_divide: "floordiv", np.remainder: "mod", np.power: "pow", np.float_power: "pow",
    np.absolute: "abs", np.fabs: "abs", np.maximum: "max", np.minimum: "min",
    np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le", np.greater: "gt",
    np.greater_equal: "ge", np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor",
    np.invert: "not", np.left_shift: "shl", np.right_shift: "shr",
    np.arcsin: "asin", np.arccos: "acos", np.arctan: "atan", np.arctan2: "atan2",
    np.arcsinh: "asinh", np.arccosh: "acosh", np.arctanh: "atanh",
    np.logical_and: _logical("and"),
    np.logical_or: _logical("or"),
    np.logical_xor: _logical("xor"),
    np.logical_not: _logical("not"),
    np.fmax: _ignoring_nan("max"),
    np.fmin: _ignoring_nan("min"),
    np.floor: _of_floats("floor", lambda x: x),
    np.ceil: _of_floats("ceil", lambda x: x),
    np.trunc: _of_floats("trunc", lambda x: x),
    np.isnan: _of_floats("isnan", lambda x: apply("ne", x, x)),
    np.isinf: _of_floats("isinf", lambda x: apply("ne", x, x)),
    np.isfinite: _of_floats("isfinite", lambda x: apply("eq", x, x)),
    np.reciprocal: _of_floats("reciprocal", lambda x: apply("truncdiv", 1, x)),
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.square: lambda x: apply("mul", x, x),
    np.deg2rad: lambda x: apply("mul", widen(x), math.pi / 180),
    np.radians: lambda x: apply("mul", widen(x), math.pi / 180),
    np.rad2deg: lambda x: apply("mul", widen(x), 180 / math.pi),
    np.degrees: lambda x: apply("mul", widen(x), 180 / math.pi),
    np.logaddexp: _log_add_exp("exp", 1),
    np.logaddexp2: _log_add_exp("exp2", 1 / math.log(2)),
    np.heaviside: _heaviside,
    np.nextafter: _next_after,
    np.lcm: _lcm,
}  # fmt: skip
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def _literal_power(x: SSAValue, exponent: float) -> SSAValue | None:
    """A cheaper spelling of `x ** exponent`, if there is one."""
    x = widen(x)
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent == -0.5:  # At -0 and -inf, a power is that of the magnitude.
        edge = apply("or", apply("eq", x, 0), apply("isinf", x))
        return apply("rsqrt", apply("where", edge, apply("abs", x), x))
    if not (abs(exponent) <= _LONGEST_POWER and exponent == int(exponent) != 0):
        return None
    result = base = x if exponent > 0 else apply("div", 1, x)
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = apply("mul", result, result)
        result = apply("mul", result, base) if bit == "1" else result
    return result


def _compare_integers(op: str, operands: list[Any], dtypes: list[DType]) -> SSAValue:
    """NumPy compares integers by value, also where neither's type can hold the other."""
    b = builder()
    for position, x in enumerate(operands):
        low, high = dtypes[position].limits
        if is_weak(x) and not (x >= low and x <= high):
            other, answer = operands[1 - position], [0, 0]
            if is_weak(other):
                return b.constant(bool(getattr(operator, op)(*operands)), BOOL)
            answer[position] = 1 if x > high else -1
            return b.constant(bool(compute(op, *answer)), BOOL, other.place.shape)
    left, right = (as_value(x, d) for x, d in zip(operands, dtypes, strict=True))
    if dtypes[0] is dtypes[1]:
        return apply(op, left, right)
    negative = apply("lt", left if dtypes[0] is I64 else right, 0)
    answer = [-1, 0] if dtypes[0] is I64 else [0, -1]
    unsigned = apply(op, b.cast(left, U64), b.cast(right, U64))
    return apply("where", negative, bool(compute(op, *answer)), unsigned)


def _evaluate(ufunc: np.ufunc, operands: list[Any], dtype: Any = None) -> SSAValue:
    if ufunc not in _UFUNCS:
        raise TypeError(f"it {UNKNOWN}")
    *dtypes, result = loop_dtypes(ufunc, operands, None if dtype is None else dtype_from(dtype))
    recipe = _UFUNCS[ufunc]
    if ufunc in _COMPARISONS and dtypes[0].kind in "iu":
        return _compare_integers(str(recipe), operands, dtypes)
    value = None
    if recipe == "pow" and is_weak(operands[1]) and dtypes[1].kind in "iu" and operands[1] < 0:
        raise ValueError("integers to negative integer powers are not allowed")
    if ufunc is np.power and is_number(operands[1]):
        value = _literal_power(as_value(operands[0], dtypes[0]), operands[1])
    if value is None:
        shape = broadcast_shapes(*map(shape_of_operand, operands))
        values = [as_value(x, d, shape) for x, d in zip(operands, dtypes, strict=True)]
        value = apply(recipe, *values) if isinstance(recipe, str) else recipe(*values)
    return builder().cast(value, result)


@implements("__call__")
def _call(
    ufunc: np.ufunc,
    *args: Any,
    out: tuple[Any, ...] | None = None,
    where: Any = True,
    casting: str = "same_kind",
    **options: Any,
) -> Any:
    if ufunc in IMPLEMENTATIONS:
        result = IMPLEMENTATIONS[ufunc](*args, **options)
    elif (special := f"scipy.special.{ufunc.__name__}") in IMPLEMENTATIONS:
        operands = [as_operand(x) for x in args]
        *dtypes, _ = loop_dtypes(ufunc, operands, None)
        values = [Tracer(as_value(x, d)) for x, d in zip(operands, dtypes, strict=True)]
        result = IMPLEMENTATIONS[special](*values, **options)
    else:
        result = Tracer(_evaluate(ufunc, [as_operand(x) for x in args], **options))
    if out is None:
        return result
    for target, part in zip(out, result if ufunc.nout > 1 else [result], strict=True):
        copyto(target, part, casting, where)
    return out if ufunc.nout > 1 else out[0]


@implements("outer")
def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **options)


def constant_updated() -> ValuesNeededError:
    """The error for a write into a plain array. A second trace may get a tracer in its place."""
    return ValuesNeededError(
        "the array that is written to is a constant; write `a = a + x`, pass it as an argument, or "
        "make it with np.zeros, np.array or fuser.ops.zeros",
        session.where(),
    )


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    if not isinstance(dst, Tracer):
        raise constant_updated()
    src, shape = as_operand(src), dst.place.shape
    check_cast(src, dst.place.dtype, casting)
    value = fit(src, dst.place.dtype, shape)
    if where is not True:
        value = apply("where", broadcast(as_value(where, BOOL), shape), value, dst.value)
    dst.assign(value)


def fit(source: Any, dtype: DType, shape: tuple[Any, ...]) -> SSAValue:
    """`source` as it is assigned to an array of this dtype and shape."""
    value = as_value(source, dtype)
    old = shape_of(value)
    extra = max(len(old) - len(shape), 0)
    if all(extent == 1 for extent in old[:extra]):
        value = builder().reshape(value, old[extra:])
    return broadcast(value, shape)


@implements(np.astype)
def _astype(x: Any, dtype: Any, copy: bool = True, casting: str = "unsafe") -> Tracer:
    x, target = as_tracer(x), dtype_from(dtype)
    if not copy and x.place.dtype is target:
        return as_tracer(x)
    check_cast(x, target, casting)
    result = Tracer(as_value(x, target))
    result.is_scalar = x.is_scalar
    if x.pin is not None:
        result.pin = lambda: np.asarray(x).astype(dtype)[()]
    return result


def _as_choice(x: Any, dtype: DType) -> SSAValue:
    return as_value(as_tracer(x) if dtype.kind in "iu" and _WHERE_WRAPS else x, dtype)


@implements(np.where)
def where(condition: Any, *choices: Any) -> Tracer:
    if len(choices) != 2:
        raise TypeError("its shape would depend on the data; use np.where(condition, a, b)")
    operands = [as_operand(x) for x in choices]
    dtype = common_dtype(*operands)
    values = [_as_choice(x, dtype) for x in operands]
    return Tracer(Storage(apply("where", as_value(condition, BOOL), *values)))


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    dtype = common_dtype(*map(as_operand, (*choicelist, default)))
    result = Tracer(_as_choice(default, dtype))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = as_tracer(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    bottom, top = x.place.dtype.limits
    if x.dtype.kind in "iu":
        low = None if is_weak(low) and isinstance(low, int) and low <= bottom else low
        high = None if is_weak(high) and isinstance(high, int) and high >= top else high
    dtype = common_dtype(x, *(as_operand(bound) for bound in (low, high) if bound is not None))
    value = as_value(x, dtype)
    for op, bound in (("max", low), ("min", high)):
        value = value if bound is None else apply(op, value, as_value(bound, dtype))
    return Tracer(value)


@implements(np.round, np.around)
def _round(a: Tracer, decimals: int = 0) -> Any:
    if a.place.dtype is BOOL and not decimals:
        return np.rint(a)
    if a.place.dtype.kind != "f" and decimals >= 0:
        return Tracer(a.value)
    x = widen(a.value) if a.place.dtype.kind == "f" else as_value(a, F64)
    there, back = ("mul", "div") if decimals > 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    x = apply(back, apply("rint", apply(there, x, scale)), scale) if decimals else apply("rint", x)
    return Tracer(builder().cast(x, a.place.dtype))


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.place.dtype.kind != "f":
        return x.copy()[()]
    top = float(ml_dtypes.finfo(x.dtype).max)
    result = where(np.isnan(x), nan, x)
    result = where(np.isposinf(x), top if posinf is None else posinf, result)
    result = where(np.isneginf(x), -top if neginf is None else neginf, result)
    return result.astype(x.dtype)[()]


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = as_operand(b) if isinstance(b, tuple | list) else b
    b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


IMPLEMENTATIONS.update(
    {
        np.divmod: lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
        np.fix: np.trunc,
        np.real: lambda x: x,
        np.imag: np.zeros_like,
        np.isposinf: lambda x: np.isinf(x) & (x > 0),
        np.isneginf: lambda x: np.isinf(x) & (x < 0),
        np.result_type: lambda *xs: (
            common_dtype(
                *(
                    dtype_from(x) if isinstance(x, np.dtype | type | str) else as_operand(x)
                    for x in xs
                )
            ).numpy
        ),
    }
)

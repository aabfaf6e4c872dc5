"""The elementwise ops of `fd.ops`, as functions of traced operands."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser import ops
from fuser.dialects.dtypes import BOOL, F32, F64, I64, DType
from fuser.nvfuser import dtypes
from fuser.nvfuser.dtypes import DataType, element, is_scalar, promote, widened
from fuser.tracing.elementwise import apply
from fuser.tracing.numbers import Size
from fuser.tracing.pairs import Pair
from fuser.tracing.tracer import Tracer

Function = Callable[..., Any]
Rule = Callable[[Sequence[Any]], DType]
"""Gives the dtype in which an op is computed."""


def _arithmetic(operands: Sequence[Any]) -> DType:
    return widened(promote(operands))


def _floating(operands: Sequence[Any]) -> DType:
    dtype = _arithmetic(operands)
    return dtype if dtype.kind == "f" else F64 if all(map(is_scalar, operands)) else F32


def _integral(operands: Sequence[Any]) -> DType:
    dtype = promote(operands)
    if dtype.kind == "f":
        raise TypeError(f"it takes integers or booleans, not {DataType(dtype)!r}")
    return dtype


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.place.dtype.kind == "f" else Tracer(apply("truncdiv", a.value, b.value))


def _divide_up(a: Any, b: Any) -> Any:
    """The quotient, rounded up. An unsigned integer would wrap around if it were negated."""
    return a // b + (a % b != 0) if a.dtype.kind == "u" else -(-a // b)


def _shift_in_zeros(a: Any, b: Any) -> Any:
    unsigned = f"u{a.itemsize}"
    return (a.astype(unsigned) >> b.astype(unsigned)).astype(a.dtype)


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """It steps from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    gap = end - start
    return np.where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


def _numpy(names: str) -> dict[str, Function]:
    return {name: getattr(np, name) for name in names.split()}


_FAMILIES: dict[tuple[int, Rule], dict[str, Function]] = {
    (1, _floating): {
        **_numpy("acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"),
        **_numpy("exp2 expm1 log log10 log1p log2 reciprocal sqrt"),
        **{f.__name__: f for f in (ops.erf, ops.erfc, ops.erfinv, ops.lgamma, ops.rsqrt)},
        "exp": np.exp,
        "erfcinv": lambda x: Tracer(apply("erfcinv", x.value)),
        "sigmoid": ops.sigmoid,
        "silu": lambda x: x * ops.sigmoid(x),
    },
    (1, _arithmetic): {
        **_numpy("abs ceil floor round trunc square"),
        "neg": np.negative,
        "frac": lambda x: x - np.trunc(x),
        "relu": lambda x: np.maximum(x, np.zeros_like(x)),
        "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0),
    },
    (1, promote): {
        **_numpy("isfinite isinf isnan isneginf isposinf logical_not signbit"),
        "real": np.copy,
        "set": np.copy,
        "segment_set": np.copy,
        "imag": np.zeros_like,
        "isreal": lambda x: np.ones_like(x, bool),
    },
    (1, _integral): {"bitwise_not": np.invert},
    (2, _floating): {**_numpy("atan2 copysign hypot nextafter"), "truediv": np.divide},
    (2, _arithmetic): {
        **_numpy("add fmax fmin fmod maximum minimum remainder"),
        "sub": np.subtract,
        "mul": np.multiply,
        "div": _divide,
    },
    (2, promote): {
        **_numpy("logical_and logical_or logical_xor"),
        **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    },
    (2, _integral): {
        **_numpy("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd"),
        "mod": np.fmod,
        "ceildiv": _divide_up,
        "logical_right_shift": _shift_in_zeros,
    },
    (3, _floating): {"lerp": _lerp},
    (3, _arithmetic): {
        "add_alpha": lambda a, b, alpha: a + b * alpha,
        "sub_alpha": lambda a, b, alpha: a - b * alpha,
    },
    (4, _arithmetic): {"addcmul": lambda a, b, c, alpha: a + b * c * alpha},
}
"""The ops, grouped by their number of operands and the rule that gives their dtype."""
_ON_SIZES: dict[str, Function] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "abs": abs, "maximum": max, "minimum": min, "set": lambda n: n,
}  # fmt: skip
_ON_POSITIVE_SIZES: dict[str, Function] = {
    "div": operator.floordiv,
    "ceildiv": lambda a, b: (a + b - 1) // b,
    **dict.fromkeys(("mod", "fmod", "remainder"), operator.mod),
}

KEEP_SIZES_SYMBOLIC = frozenset((*_ON_SIZES, *_ON_POSITIVE_SIZES, "cast"))
"""The ops whose result on integer scalars is still a Python number, or a stand-in for one."""


def _are_sizes(*operands: Any) -> bool:
    return all(type(x) in (int, Size) for x in operands)


def _define(name: str, arity: int, rule: Rule, function: Function) -> Function:
    """Arithmetic on integer scalars stays symbolic, so that its result can be part of a shape."""

    def op(*operands: Any) -> Any:
        if len(operands) != arity:
            raise TypeError(f"it takes {arity} operands, not {len(operands)}")
        if _are_sizes(*operands):
            if name in _ON_SIZES:
                return _ON_SIZES[name](*operands)
            if name in _ON_POSITIVE_SIZES and operands[0] >= 0 and operands[1] > 0:
                return _ON_POSITIVE_SIZES[name](*operands)
        return function(*map(functools.partial(dtypes.cast, dtype=rule(operands)), operands))

    return op


precise_exp = _define("exp", 1, _floating, lambda x: Tracer(apply("precise_exp", x.value)))
"""CUDA's `expf`, as in nvFuser. The passes that know softmax know only the quicker `exp`."""


def cast(arg: Any, dtype: DataType) -> Any:
    return arg if _are_sizes(arg) and element(dtype) is I64 else dtypes.cast(arg, element(dtype))


def power(base: Any, exponent: Any) -> Any:
    """A literal exponent stays one, since small powers are cheaper as products."""
    dtype = _arithmetic([base, exponent])
    is_literal = type(exponent) in (int, float) and dtype.kind == "f"
    return dtypes.cast(base, dtype) ** (exponent if is_literal else dtypes.cast(exponent, dtype))


def where(condition: Any, x: Any, y: Any) -> Any:
    if dtypes.dtype_of(condition) is not BOOL:
        raise TypeError("the condition must be of DataType.Bool")
    dtype = promote([x, y])
    return np.where(dtypes.cast(condition, BOOL), dtypes.cast(x, dtype), dtypes.cast(y, dtype))


def clamp(arg: Any, min: Any = None, max: Any = None) -> Any:
    dtype = promote([x for x in (arg, min, max) if x is not None])
    low, high = (x if x is None else dtypes.cast(x, dtype) for x in (min, max))
    return dtypes.cast(arg, dtype).clip(low, high)


def threshold(arg: Any, threshold: Any, value: Any) -> Any:
    dtype = dtypes.dtype_of(arg)
    return np.where(OPS["le"](arg, threshold), dtypes.cast(value, dtype), dtypes.cast(arg, dtype))


def complex_(real: Any, imag: Any) -> Pair:
    dtype = _floating([real, imag])
    return Pair(*np.broadcast_arrays(dtypes.cast(real, dtype), dtypes.cast(imag, dtype)))


OPS: dict[str, Function] = {
    name: _define(name, arity, rule, function)
    for (arity, rule), family in _FAMILIES.items()
    for name, function in family.items()
}
OPS |= {"cast": cast, "pow": power, "complex": complex_}
OPS |= {"where": where, "clamp": clamp, "threshold": threshold}

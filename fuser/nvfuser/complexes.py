"""The ops of `fd.ops` on complex numbers, each of which is traced as a pair of real ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.dialects.dtypes import BOOL, F32, F64, DType
from fuser.nvfuser import pointwise, tensors
from fuser.nvfuser.dtypes import PARTS, DataType, cast, dtype_of, is_scalar, promote
from fuser.tracing import leaves, map_leaves


@dataclass(frozen=True, eq=False)
class Pair:
    re: Any
    im: Any

    def map(self, function: Callable[[Any], Any]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Pair) -> Pair:
        a, b, c, d = self.re, self.im, other.re, other.im
        return Pair(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Pair) -> Pair:
        """The divisor is scaled first, so that its square does not overflow."""
        size = np.maximum(abs(other.re), abs(other.im))
        c, d = other.re / size, other.im / size
        product, norm = self * Pair(c, -d), (c * c + d * d) * size
        return _where(size == 0, self.map(lambda x: x / size), product.map(lambda x: x / norm))

    def plus(self, real: float) -> Pair:
        return Pair(self.re + real, self.im)

    def turned(self, times: int = 1) -> Pair:
        """Times i, or times -i."""
        return Pair(-self.im, self.re) if times > 0 else Pair(self.im, -self.re)


def _where(condition: Any, a: Pair, b: Pair) -> Pair:
    return Pair(np.where(condition, a.re, b.re), np.where(condition, a.im, b.im))


def _reciprocal(z: Pair) -> Pair:
    return Pair(np.ones_like(z.re), np.zeros_like(z.re)) / z


def _exp(z: Pair) -> Pair:
    size = np.exp(z.re)
    return Pair(size * np.cos(z.im), np.where(z.im == 0, z.im, size * np.sin(z.im)))


def _log(z: Pair, base: float = math.e) -> Pair:
    parts = Pair(np.log(np.hypot(z.re, z.im)), np.atan2(z.im, z.re))
    return parts.map(lambda x: x / math.log(base))


def _sqrt(z: Pair) -> Pair:
    large = np.sqrt(abs(z.re) / 2 + np.hypot(z.re, z.im) / 2)
    small = np.where(large == 0, large, abs(z.im) / (2 * large))
    root = _where(z.re >= 0, Pair(large, small), Pair(small, large))
    return Pair(root.re, np.copysign(root.im, z.im))


def _sinh(z: Pair) -> Pair:
    return Pair(np.sinh(z.re) * np.cos(z.im), np.cosh(z.re) * np.sin(z.im))


def _cosh(z: Pair) -> Pair:
    return Pair(np.cosh(z.re) * np.cos(z.im), np.sinh(z.re) * np.sin(z.im))


def _tanh(z: Pair) -> Pair:
    a, b = np.tanh(z.re), np.tan(z.im)
    return Pair(a, b) / Pair(np.ones_like(a), a * b)


# The inverse functions are in the forms of Kahan's "Branch cuts for complex elementary functions".


def _asin(z: Pair) -> Pair:
    a, b = _sqrt((-z).plus(1)), _sqrt(z.plus(1))
    return Pair(np.atan2(z.re, a.re * b.re - a.im * b.im), np.asinh(a.re * b.im - a.im * b.re))


def _acos(z: Pair) -> Pair:
    a, b = _sqrt((-z).plus(1)), _sqrt(z.plus(1))
    return Pair(2 * np.atan2(a.re, b.re), np.asinh(b.re * a.im - b.im * a.re))


def _acosh(z: Pair) -> Pair:
    a, b = _sqrt(z.plus(-1)), _sqrt(z.plus(1))
    return Pair(np.asinh(a.re * b.re + a.im * b.im), 2 * np.atan2(a.im, b.re))


def _atanh(z: Pair) -> Pair:
    return (_log(z.plus(1)) - _log((-z).plus(1))).map(lambda x: x / 2)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": Pair.__add__,
    "sub": Pair.__sub__,
    "mul": Pair.__mul__,
    "div": Pair.__truediv__,
    "truediv": Pair.__truediv__,
    "neg": Pair.__neg__,
    "square": lambda z: z * z,
    "reciprocal": _reciprocal,
    "abs": lambda z: np.hypot(z.re, z.im),
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "eq": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "ne": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "isfinite": lambda z: np.isfinite(z.re) & np.isfinite(z.im),
    "isinf": lambda z: np.isinf(z.re) | np.isinf(z.im),
    "isnan": lambda z: np.isnan(z.re) | np.isnan(z.im),
    "isreal": lambda z: z.im == 0,
    "exp": _exp,
    "log": _log,
    "log2": functools.partial(_log, base=2),
    "log10": functools.partial(_log, base=10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "sigmoid": lambda z: _reciprocal(_exp(-z).plus(1)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _sinh(z.turned()).turned(-1),
    "cos": lambda z: _cosh(z.turned()),
    "tan": lambda z: _tanh(z.turned()).turned(-1),
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _atanh(z.turned()).turned(-1),
    "asinh": lambda z: _asin(z.turned()).turned(-1),
    "acosh": _acosh,
    "atanh": _atanh,
}
_PART_BY_PART = (
    "broadcast", "broadcast_in_dim", "cat", "cumsum", "expand", "gather", "index_select", "permute",
    "reshape", "scatter", "segment_set", "select", "set", "slice", "squeeze", "stride_order", "sum",
    "take_along_axis", "triu",
)  # fmt: skip
_REAL = pointwise.OPS | tensors.OPS


def is_complex(x: Any) -> bool:
    return isinstance(x, Pair | complex) or (isinstance(x, DataType) and x in PARTS)


def _pair(x: Any, dtype: DType) -> Pair:
    if isinstance(x, Pair | complex):
        parts = x if isinstance(x, Pair) else Pair(x.real, x.imag)
        return parts.map(functools.partial(cast, dtype=dtype))
    return Pair(real := cast(x, dtype), np.zeros_like(real))


def _promoted(operands: tuple[Any, ...]) -> list[Pair]:
    """As with real numbers, a scalar does not widen a tensor."""
    reals = [
        x.re if isinstance(x, Pair) else 0.0 if isinstance(x, complex) else x for x in operands
    ]
    are_scalars = all(map(is_scalar, reals))
    wide = any(dtype_of(x) is not F32 for x in reals) if are_scalars else promote(reals) is F64
    return [_pair(x, F64 if wide else F32) for x in operands]


def _cast(arg: Any, dtype: DataType) -> Any:
    if dtype in PARTS:
        return _pair(arg, PARTS[dtype])
    (z,) = _promoted((arg,))
    return (z.re != 0) | (z.im != 0) if dtype.value is BOOL else pointwise.cast(z.re, dtype)


def _part(x: Any, name: str) -> Any:
    if isinstance(x, DataType):
        return DataType(PARTS[x]) if x in PARTS else x
    if isinstance(x, complex):
        return x.real if name == "re" else x.imag
    return getattr(x, name) if isinstance(x, Pair) else x


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Traces an op of which an operand, or the dtype, is complex."""

    def on(part: str) -> Any:
        given, named = map_leaves(functools.partial(_part, name=part), (args, kwargs))
        return _REAL[name](*given, **named)

    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*_promoted((*args, *kwargs.values())))
    if name == "cast":
        return _cast(*args, **kwargs)
    if name == "where" and not is_complex(args[0]) and dtype_of(args[0]) is BOOL:
        return _where(args[0], *_promoted(args[1:]))
    if name in ("size", "shape"):
        return on("re")
    if name == "var":
        return on("re") + on("im")
    if name == "var_mean":
        (re_var, re_mean), (im_var, im_mean) = on("re"), on("im")
        return re_var + im_var, Pair(re_mean, im_mean)
    data = leaves(args[0] if args else ()) + [*args[2:3]] * (name == "scatter")
    if name == "full" and not kwargs:
        return _pair(args[1], PARTS[args[2]]).map(
            lambda x: tensors.full(args[0], x, DataType(dtype_of(x)))
        )
    if name in _PART_BY_PART and data and all(map(is_complex, data)):
        return Pair(on("re"), on("im"))
    raise TypeError("it does not take complex numbers here; use it on their real and imag")

"""Complex arithmetic on pairs of real arrays, for the NumPy and the nvFuser front ends.

For infinite and NaN operands, `exp`, `log`, `sqrt` and the inverse functions follow Annex G of the
C standard. Products, `sin`, `cos`, `sinh` and `cosh` use the textbook formulas, so a part is NaN
where an infinite factor meets a zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_HUGE = 2.0**60
"""Beyond this, adding 1 to a square changes nothing, and the square itself may overflow."""


@dataclass(frozen=True, eq=False)
class Pair:
    """The real and the imaginary parts of a complex array."""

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
        quotient = choose(size == 0, self.map(lambda x: x / size), product.map(lambda x: x / norm))
        return choose(other.is_infinite, self.map(lambda x: x * 0), quotient)

    @property
    def is_infinite(self) -> Any:
        return np.isinf(self.re) | np.isinf(self.im)

    @property
    def is_huge(self) -> Any:
        return (abs(self.re) > _HUGE) | (abs(self.im) > _HUGE)

    def plus(self, real: float) -> Pair:
        return Pair(self.re + real, self.im)

    def turned(self, times: int = 1) -> Pair:
        """The product with i if `times` is positive, and else with -i."""
        return Pair(-self.im, self.re) if times > 0 else Pair(self.im, -self.re)


def choose(condition: Any, a: Pair, b: Pair) -> Pair:
    return Pair(np.where(condition, a.re, b.re), np.where(condition, a.im, b.im))


def _reciprocal(z: Pair) -> Pair:
    return Pair(np.ones_like(z.re), np.zeros_like(z.re)) / z


def exp(z: Pair, real_exp: Callable[[Any], Any] = np.exp) -> Pair:
    size, has_angle = real_exp(z.re), np.isfinite(z.im)
    re = np.where(has_angle | ~np.isinf(z.re), size * np.cos(z.im), size)
    im = np.where(has_angle | (z.re != -np.inf), size * np.sin(z.im), size)
    return Pair(re, np.where(z.im == 0, z.im, im))


def _log(z: Pair, base: float = math.e) -> Pair:
    parts = Pair(np.log(np.hypot(z.re, z.im)), np.atan2(z.im, z.re))
    return parts.map(lambda x: x / math.log(base))


def _sqrt(z: Pair) -> Pair:
    large = np.sqrt(abs(z.re) / 2 + np.hypot(z.re, z.im) / 2)
    small = np.where(large == 0, large, abs(z.im) / (2 * large))
    root = choose(z.re >= 0, Pair(large, small), Pair(small, large))
    root = choose(np.isinf(z.im), Pair(abs(z.im), z.im), root)
    return Pair(root.re, np.copysign(root.im, z.im))


def _sinh(z: Pair) -> Pair:
    return Pair(np.sinh(z.re) * np.cos(z.im), np.cosh(z.re) * np.sin(z.im))


def _cosh(z: Pair) -> Pair:
    return Pair(np.cosh(z.re) * np.cos(z.im), np.sinh(z.re) * np.sin(z.im))


def _tanh(z: Pair) -> Pair:
    a, b = np.tanh(z.re), np.tan(z.im)
    return Pair(a, b) / Pair(np.ones_like(a), a * b)


# The inverse functions are in the forms of Kahan's "Branch cuts for complex elementary functions".
# For a huge operand, each is a logarithm or a constant.


def _log_of_twice(z: Pair) -> Pair:
    return _log(z.map(lambda x: x / 2)).plus(math.log(4))


def _asin(z: Pair) -> Pair:
    a, b = _sqrt((-z).plus(1)), _sqrt(z.plus(1))
    near = Pair(np.atan2(z.re, a.re * b.re - a.im * b.im), np.asinh(a.re * b.im - a.im * b.re))
    far = Pair(np.atan2(z.re, abs(z.im)), np.copysign(_log_of_twice(z).re, z.im))
    return choose(z.is_huge, far, near)


def _acos(z: Pair) -> Pair:
    a, b, far = _sqrt((-z).plus(1)), _sqrt(z.plus(1)), _log_of_twice(z)
    near = Pair(2 * np.atan2(a.re, b.re), np.asinh(b.re * a.im - b.im * a.re))
    return choose(z.is_huge, Pair(abs(far.im), np.copysign(far.re, -z.im)), near)


def _acosh(z: Pair) -> Pair:
    a, b = _sqrt(z.plus(-1)), _sqrt(z.plus(1))
    near = Pair(np.asinh(a.re * b.re + a.im * b.im), 2 * np.atan2(a.im, b.re))
    return choose(z.is_huge, _log_of_twice(z), near)


def _atanh(z: Pair) -> Pair:
    near = (_log(z.plus(1)) - _log((-z).plus(1))).map(lambda x: x / 2)
    angle = np.where(np.isnan(z.im), z.im, np.copysign(np.full_like(z.im, math.pi / 2), z.im))
    return choose(z.is_huge, Pair(np.copysign(np.zeros_like(z.re), z.re), angle), near)


def _power(base: Pair, exponent: Pair) -> Pair:
    is_zero, zero = (base.re == 0) & (base.im == 0), np.zeros_like(base.re + exponent.re)
    is_one = (exponent.re == 0) & (exponent.im == 0)
    result = choose(is_zero & (exponent.re > 0), Pair(zero, zero), exp(exponent * _log(base)))
    return choose(is_one, Pair(zero + 1, zero), result)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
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
    "isinf": lambda z: z.is_infinite,
    "isnan": lambda z: np.isnan(z.re) | np.isnan(z.im),
    "isreal": lambda z: z.im == 0,
    "exp": exp,
    "pow": _power,
    "log": _log,
    "log2": functools.partial(_log, base=2),
    "log10": functools.partial(_log, base=10),
    "sqrt": _sqrt,
    "rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "sigmoid": lambda z: _reciprocal(exp(-z).plus(1)),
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

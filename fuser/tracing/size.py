"""A size that differs from call to call. It acts as an int, and records what it gives away."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.dialects.index import Const, Expr, expr, maximum, product
from fuser.tracing import session
from fuser.tracing.session import Shape, as_extent, is_equal, is_less
from fuser.tracing.stand_in import StandIn

_COMPARISONS: dict[object, Callable[[Expr, Expr], bool]] = {
    operator.eq: is_equal,
    operator.ne: lambda a, b: not is_equal(a, b),
    operator.lt: is_less,
    operator.le: lambda a, b: not is_less(b, a),
    operator.gt: lambda a, b: is_less(b, a),
    operator.ge: lambda a, b: not is_less(a, b),
}
_RING = (operator.add, operator.sub, operator.mul, operator.neg)
_DIVISIONS = (operator.floordiv, operator.mod)


class Size(StandIn):
    weak = True

    def __init__(self, size: Expr) -> None:
        self.expr = size
        self.pin = lambda: session.pin(size)

    def __repr__(self) -> str:
        return str(self.expr)

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return not is_equal(self.expr, 0)

    def operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        if any(isinstance(x, tuple | list | str | None) for x in operands):
            return python(*(int(x) if x is self else x for x in operands))
        if all(isinstance(x, int | Size) for x in operands):
            exprs = [as_expr(x) for x in operands]
            if python in _COMPARISONS:
                return _COMPARISONS[python](*exprs)
            if python in _RING or (python in _DIVISIONS and exprs[1].lo > 0):
                return size_of(python(*exprs))
            if python is operator.abs:
                return size_of(maximum(exprs[0], -exprs[0]))
            if python is operator.pow:
                power = session.pin(exprs[1])
                if power >= 0:
                    return size_of(product([exprs[0]] * power))
                operands = (operands[0], float(power))
        return super().operate(python, ufunc, *operands)


def size_of(size: Expr) -> int | Size:
    return int(size) if isinstance(size, Const) else Size(size)


def as_expr(size: Any) -> Expr:
    return size.expr if isinstance(size, Size) else expr(size)


def as_shape(shape: Any) -> Shape:
    """A shape as NumPy takes it: one size, or a sequence of them."""
    return tuple(map(as_expr, shape if np.iterable(shape) else [shape]))


def checked_shape(shape: Any) -> Shape:
    """As `as_shape`, for a new array."""
    sizes = as_shape(shape)
    if any(is_less(size, 0) for size in sizes):
        raise ValueError("a size cannot be negative")
    return tuple(map(as_extent, sizes))

"""Python numbers that differ from call to call: arguments, sizes, and what follows from them.

A stand-in does what the number would. Arithmetic gives another stand-in. Whatever needs the number
itself gets it, and the trace then holds only for calls in which it is the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, F64, I64, DType
from fuser.dialects.index import Const, Expr, estimate, expr, maximum, product
from fuser.tracing import session
from fuser.tracing.arithmetic import Call, Literal, Step, spelling
from fuser.tracing.session import ACTIVE, Shape, as_extent, is_equal, is_less
from fuser.tracing.stand_in import StandIn

DTYPES: dict[type, DType] = {bool: BOOL, int: I64, float: F64}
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
_LONGEST_POWER = 8
"""A size to a constant power of up to this is still an index expression."""
_LARGEST_SIZE = 1 << 62
"""An index expression is computed in 64 bits, so larger results are left to Python."""


class Number(StandIn):
    """A bool, an int or a float, which is `value` in this call and the result of `step` in any.

    One that outlives its trace, say in a cache, is just its value.
    """

    def __init__(self, step: Step, value: Any, argument: SSAValue | None = None) -> None:
        self.step, self.value, self.argument = step, value, argument
        self.session = session.current()
        self.kind: type = type(value) if type(value) in DTYPES else float
        self.pin = self._pin

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it would for the number."""
        return self.kind

    @property
    def is_live(self) -> bool:
        return self.session is ACTIVE.get()

    @property
    def position(self) -> int:
        """The number of its step in the arithmetic of the trace."""
        return self.session.arithmetic.add(self.step)

    def _pin(self) -> Any:
        if self.is_live:
            self.session.arithmetic.pins[self.position] = spelling(self.value)
        return self.value

    def in_program(self) -> SSAValue:
        """The number as an array of rank 0. An int keeps its lowest 64 bits."""
        if self.argument is None:
            self.argument = self.session.pass_number(self.position, DTYPES[self.kind])
        return self.argument

    def operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        if all(isinstance(x, Number) or type(x) in DTYPES for x in operands):
            result = compute(python, *operands)
            if python is operator.pow:  # Its operands decide if it is an int, a float or complex.
                compute(type, result)
            return result
        others = [x for x in operands if not isinstance(x, Number)]
        if any(isinstance(x, StandIn | np.generic) or hasattr(x, "__dlpack__") for x in others):
            return ufunc(*operands)
        return python(*(x.known() if isinstance(x, Number) else x for x in operands))

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return self.operate(operator.pow, np.power, self, exponent)
        return compute(pow, self, exponent, modulus)

    def __bool__(self) -> bool:
        return bool(self.known() if self.kind is bool else known(compute(bool, self)))

    def __int__(self) -> int:
        return int(self.known() if self.kind is int else known(compute(int, self)))

    def __round__(self, digits: int | None = None) -> Any:
        return compute(round, self) if digits is None else compute(round, self, digits)

    def __floor__(self) -> Any:
        return compute(math.floor, self)

    def __ceil__(self) -> Any:
        return compute(math.ceil, self)

    def __trunc__(self) -> Any:
        return compute(math.trunc, self)

    def __repr__(self) -> str:
        return repr(self.known())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(f"'{self.kind.__name__}' object has no attribute '{name}'")
        return getattr(self.known(), name)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (self.known(),)


class Size(Number):
    """An int that is an expression of the symbols, and so can be part of a shape."""

    def __init__(self, size: Expr) -> None:
        super().__init__(size, estimate(size))
        self.expr = size

    def _pin(self) -> Any:
        return session.pin(self.expr) if self.is_live else self.value

    def in_program(self) -> SSAValue:
        return self.session.builder.size(self.expr)

    def __bool__(self) -> bool:
        return not is_equal(self.expr, 0) if self.is_live else bool(self.value)

    def operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        if all(_is_size(x) for x in operands):
            exprs = [as_expr(x) for x in operands]
            if python in _COMPARISONS:
                return _COMPARISONS[python](*exprs)
            result = _as_expression(python, exprs)
            if result is not None and abs(estimate(result)) < _LARGEST_SIZE:
                is_less(result, _LARGEST_SIZE)
                is_less(-_LARGEST_SIZE, result)
                return size_of(result)
        return super().operate(python, ufunc, *operands)


def _is_size(x: Any) -> bool:
    return x.is_live if isinstance(x, Size) else type(x) is int and abs(x) < _LARGEST_SIZE


def _as_expression(python: Callable[..., Any], operands: list[Expr]) -> Expr | None:
    if python in _RING or (python in _DIVISIONS and operands[1].lo > 0):
        result: Expr = python(*operands)
        return result
    if python is operator.abs:
        return maximum(operands[0], -operands[0])
    if python is operator.pow and 0 <= operands[1].lo == operands[1].hi <= _LONGEST_POWER:
        return product([operands[0]] * operands[1].lo)
    return operands[0] if python is operator.pos else None


def known(x: Any) -> Any:
    """The number that `x` is or stands for, which the trace then relies on."""
    return x.known() if isinstance(x, Number) else x


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, as a step that later calls repeat if any operand may differ then."""
    live = [x for x in operands if isinstance(x, Number) and x.is_live]
    try:
        value = function(*(x.value if isinstance(x, Number) else x for x in operands))
    except Exception:  # The function may catch this, and go a way that suits only these numbers.
        for x in live:
            x.known()
        raise
    if not live:
        return value
    arithmetic = live[0].session.arithmetic
    steps = (
        x.position if any(x is y for y in live) else arithmetic.add(Literal.of(known(x)))
        for x in operands
    )
    call = Call(function, tuple(steps))
    position = arithmetic.add(call)
    if type(value) in DTYPES:
        return Number(call, value)
    arithmetic.pins[position] = spelling(value)
    return value


def size_of(size: Expr) -> int | Size:
    return int(size) if isinstance(size, Const) else Size(size)


def as_expr(size: Any) -> Expr:
    if isinstance(size, Expr):
        return size
    return size.expr if isinstance(size, Size) and size.is_live else expr(operator.index(size))


def as_shape(shape: Any) -> Shape:
    """A shape as NumPy takes it: one size, or a sequence of them."""
    return tuple(map(as_expr, shape if np.iterable(shape) else [shape]))


def checked_shape(shape: Any) -> Shape:
    """As `as_shape`, for a new array."""
    sizes = as_shape(shape)
    if any(is_less(size, 0) for size in sizes):
        raise ValueError("a size cannot be negative")
    return tuple(map(as_extent, sizes))

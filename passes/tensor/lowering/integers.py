"""The scalar ops on i64 that the index algebra can do."""

from __future__ import annotations

import operator
from collections.abc import Callable

from fuser.dialects.dtypes import I64
from fuser.dialects.index import Const, Expr, const, equal, less, maximum, minimum
from fuser.passes.iterdomain.values import Value

_LARGEST = 1 << 60
_LONGEST = 200
"""Characters in an expression. Without a limit, repeated squaring would grow one exponentially."""


def as_index(value: Value) -> Expr | None:
    """The expression that an i64 is, if it is one and is far from wrapping around."""
    if value.dtype is not I64 or value.op not in ("index", "constant"):
        return None
    e = value.index[0] if value.op == "index" else const(value.detail)
    return e if max(-e.lo, e.hi) < _LARGEST and len(e.text) < _LONGEST else None


def _power_of_two(count: Expr) -> Expr | None:
    return const(1 << count.lo) if isinstance(count, Const) and 0 <= count.lo < 60 else None


def _shift_right(a: Expr, count: Expr) -> Expr | None:
    divisor = _power_of_two(count)
    return None if divisor is None else a // divisor


def _low_bits(a: Expr, mask: Expr) -> Expr | None:
    is_low = isinstance(mask, Const) and mask.lo >= 0 and (mask.lo + 1).bit_count() == 1
    return a % (mask + 1) if is_low else None


ARITHMETIC: dict[str, Callable[..., Expr | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": minimum,
    "max": maximum,
    "floordiv": lambda a, b: a // b if b.lo > 0 else None,
    "mod": lambda a, b: a % b if b.lo > 0 else None,
    "shr": _shift_right,
    "and": _low_bits,
}
COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "lt": less,
    "le": lambda a, b: less(a, b + 1),
    "gt": lambda a, b: less(b, a),
    "ge": lambda a, b: less(b, a + 1),
    "eq": equal,
    "ne": equal,  # The caller negates it.
}

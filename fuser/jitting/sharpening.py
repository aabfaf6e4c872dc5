"""Turns what a trace found out about its symbols into simpler sizes, for tracing once more.

The compiler sees only sizes, not conditions. With `n == 128` or `n % 32 == 0` spelled as `128` or
`32 * m`, the loops of two arrays are seen to be alike, and a reshape to cut an axis evenly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from fuser.dialects.index import Const, Expr, Var, const, estimate, substitute, symbol
from fuser.dialects.types import Array


def sharper_sizes(conditions: Iterable[Expr]) -> dict[Var, Expr]:
    """For some symbols, the simpler expressions that `conditions` allow in their place.

    No expression mentions another of the symbols that are replaced, so all apply at once.
    """
    found: dict[Var, Expr] = {}
    taken: set[Var] = set()
    for zero in (condition.args[0] for condition in conditions if condition.op == "eq"):
        if taken.isdisjoint(zero.vars) and (solution := _solve(zero)):
            found.update([solution])
            taken |= zero.vars
    return found


def _solve(zero: Expr) -> tuple[Var, Expr] | None:
    """Solves `zero == 0` for one symbol: as a constant, a multiple of another, or of a number."""
    match sorted(zero.terms, key=lambda term: abs(term[1])):
        case [(Var() as v, _), (Const(), _)] | [(Const(), _), (Var() as v, _)]:
            return v, const(estimate(v))
        case [(Var() as v, a), (Var() as w, b)] if b % a == 0:
            return v, w * (-b // a)
        case [(Expr(op="mod", args=(Var() as v, Const(lo=step))), _)]:
            return v, step * symbol(v.name, 1, v.hi // step, estimate(v) // step)
    return None


def sharpened(array: Array, sizes: Mapping[Var, Expr]) -> Array:
    shape, strides = ([substitute(e, sizes) for e in es] for es in (array.shape, array.strides))
    return dataclasses.replace(array, shape=tuple(shape), strides=tuple(strides))

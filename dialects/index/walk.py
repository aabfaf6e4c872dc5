"""Walks over index expressions: substitution, evaluation and row-major addressing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fuser.dialects.index.algebra import cached, maximum, minimum, product, total, xor
from fuser.dialects.index.conditions import all_of, equal, less
from fuser.dialects.index.expr import ZERO, Expr, Var

_BUILD: dict[str, Callable[..., Expr]] = {
    "mul": lambda *atoms: product(atoms),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": minimum,
    "max": maximum,
    "xor": xor,
    "lt": lambda e: less(e, 0),
    "eq": lambda e: equal(e, 0),
    "and": lambda *parts: all_of(parts),
}
_COMPUTE: dict[str, Callable[..., Any]] = {
    "mul": lambda *atoms: functools.reduce(operator.mul, atoms),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: min(a, b) if type(a) is type(b) is int else np.minimum(a, b),
    "max": lambda a, b: max(a, b) if type(a) is type(b) is int else np.maximum(a, b),
    "xor": operator.xor,
    "lt": lambda e: e < 0,
    "eq": lambda e: e == 0,
    "and": lambda *parts: functools.reduce(operator.and_, parts),
}


def substitute(e: Expr, values: Mapping[Var, Expr]) -> Expr:
    """`e` with variables replaced, all at once, and simplified again."""
    if e.vars.isdisjoint(values):
        return e
    if isinstance(e, Var):
        return values[e]
    return map_parts(e, lambda part: substitute(part, values))


def map_parts(e: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`e`, which is no constant or variable, built again from its changed parts."""
    if e.op == "sum":
        return total(change(term) * c for term, c in e.args)
    return _BUILD[e.op](*map(change, e.args))


def evaluate(e: Expr, values: Mapping[str, Any]) -> Any:
    """The value of `e`, given an int or an int64 array for each variable's name."""
    if e.op == "const":
        return e.lo
    if e.op == "var":
        return values[e.text]
    if e.op == "sum":
        return sum(evaluate(term, values) * c for term, c in e.args)
    return _COMPUTE[e.op](*(evaluate(arg, values) for arg in e.args))


def is_size(e: Expr) -> bool:
    """Whether `e` depends only on symbols, so that the host knows it before a launch."""
    return all(v.hint is not None for v in e.vars)


def estimate(e: Expr) -> int:
    """A typical value of a size, for heuristics: each symbol counts as its hint."""
    return int(evaluate(e, {v.name: v.lo if v.hint is None else v.hint for v in e.vars}))


@cached
def stride_of(e: Expr, v: Var) -> Expr | None:
    """The s for which e = s * v + (something without v), if there is one."""
    if v not in e.vars:
        return ZERO
    stride = []
    for term, c in e.terms:
        if v in term.vars:
            rest = [atom for atom in term.atoms if atom is not v]
            if len(rest) != len(term.atoms) - 1 or any(v in atom.vars for atom in rest):
                return None
            stride.append(product(rest) * c)
    return total(stride)


def row_major(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    """The strides of a dense array whose last axis runs fastest."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return total(i * stride for i, stride in zip(index, row_major(shape), strict=True))


def unflatten(flat: Expr, shape: Sequence[Expr]) -> tuple[Expr, ...]:
    index = []
    for extent in reversed(shape[1:]):
        index.append(flat % extent)
        flat //= extent
    return (flat, *reversed(index)) if shape else ()

"""Conditions on indices. One that can be proved, or disproved, is built as TRUE or FALSE."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.dialects.index.algebra import bounds, cached, factor, is_negative
from fuser.dialects.index.expr import FALSE, ONE, TRUE, ZERO, Expr, Var, expr, node


@cached
def _negative(e: Expr) -> Expr:
    if is_negative(e):
        return TRUE
    if e.lo >= 0:
        return FALSE
    if factored := factor(e):  # g * h + l < 0 exactly if h < 0, given 0 <= l < g
        return _negative(factored[1])
    return node("lt", (e,), 0, 1)


def less(a: Expr | int, b: Expr | int) -> Expr:
    return _negative(expr(a) - b)


def equal(a: Expr | int, b: Expr | int) -> Expr:
    e = expr(a) - b
    if e is ZERO:
        return TRUE
    if e.lo > 0 or e.hi < 0:
        return FALSE
    _, leading = min((term.text, c) for term, c in e.terms if term is not ONE)
    return node("eq", (e if leading > 0 else -e,), 0, 1)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return () if condition is TRUE else condition.args if condition.op == "and" else (condition,)


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(part for c in conditions for part in conjuncts(c)))
    if FALSE in parts:
        return FALSE
    # Of e < 0 and e - c < 0, with c > 0, the first implies the second.
    signs = [part.args[0] for part in parts if part.op == "lt"]
    parts = [
        part
        for part in parts
        if part.op != "lt" or not any((other - part.args[0]).lo > 0 for other in signs)
    ]
    if len(parts) < 2:
        return parts[0] if parts else TRUE
    return node("and", tuple(sorted(parts, key=lambda part: part.text)), 0, 1)


def holds_for_all(condition: Expr, over: Iterable[Var]) -> Expr:
    """A condition without the variables `over` that implies `condition` for all their values.

    This is a proof over the whole range, not a test of the last value: under a remainder the last
    index is not the largest.
    """
    hidden = frozenset(over)
    return all_of(
        less(bounds(part.args[0], hidden, True)[1], 0)
        if part.op == "lt"
        else (FALSE if part.vars & hidden else part)
        for part in conjuncts(condition)
    )

"""Finds the conditions that hide terms of a chain, and the tiles in which any is shown."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser.dialects.dtypes import BOOL, F32, DType
from fuser.dialects.index import (
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    conjuncts,
    less,
    loop_var,
    maximum,
    minimum,
    stride_of,
    substitute,
)
from fuser.dialects.index.algebra import bounds
from fuser.dialects.kernel.control import extent_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedulers.scores import number, operands, scaled_like, scaling
from fuser.passes.iterdomain.values import Value, apply, constant

FAR_BELOW = -5e8
"""A score below this is hidden, in a row that shows some other."""
MILD = -1e3
"""A constant below this is probably meant to hide a score, but cannot be relied on to."""


class Finite(NamedTuple):
    """A condition of a finite mask. Where it fails a term is 0, unless `doubt` holds too.

    The doubt holds at least in each row that shows no key, where the mask only shifts the scores.
    """

    condition: Value
    doubt: Value


Need = Value | Finite


def condition_of(need: Need) -> Value:
    return need.condition if isinstance(need, Finite) else need


def parts_of(condition: Value, holds: bool = True) -> list[Value]:
    """Conditions that together say that `condition` holds, or that it does not."""
    if args := operands(condition, "not"):
        return parts_of(args[0], not holds)
    if args := operands(condition, "and" if holds else "or"):
        return [part for arg in args for part in parts_of(arg, holds)]
    if condition.op == "constant" and bool(condition.detail) == holds:
        return []
    if condition.op == "test" and holds:
        return [values.test(part, _binds(condition, part)) for part in conjuncts(condition.mask)]
    if condition.op == "test" and condition.mask.op == "lt":
        return [values.test(less(-1, condition.mask.args[0]), condition.binds)]
    return [condition if holds else apply("not", condition)]


def _binds(test: Value, part: Expr) -> list[Value]:
    return [bind for bind in test.binds if bind.detail in part.vars]


def select(conditions: Sequence[Value], chosen: Value, otherwise: Value) -> Value:
    """`chosen` where all conditions hold, and `otherwise` elsewhere.

    The tests of indices become one outer choice, which `unswitch` removes from whole tiles.
    """
    tests = [c for c in conditions if c.op == "test"]
    if data := [c for c in conditions if c.op != "test"]:
        chosen = apply("where", _all(data), chosen, otherwise)
    whole = all_of(test.mask for test in tests)
    binds = list(dict.fromkeys(bind for test in tests for bind in _binds(test, whole)))
    return chosen if whole is TRUE else apply("where", values.test(whole, binds), chosen, otherwise)


def unmasked(score: Value, row: Var, column: Var) -> tuple[Value, list[Value], list[Finite]]:
    """The score where it is shown, the conditions for that, and those of masks that stay in it.

    A finite mask such as -1e9 hides nothing in a row that it covers whole. So it is taken out only
    if one of a few likely keys, the `witnesses`, is known to be shown in every row. Otherwise the
    witnesses are tried when the program runs. One fails too if a bias may hide it, as an array that
    masks the padding does.
    """
    plain, conditions = _peeled(score, FAR_BELOW)
    conditions += [_is_moderate(x) for x in _biases(plain) if {row, column} & values.variables([x])]
    tests = [c.mask for c in conditions if c.op == "test" and not c.binds]
    rows, columns = extent_of(row), extent_of(column)
    witnesses = (ZERO, columns - 1, row + 0, row + columns - rows)
    shown = (
        all_of([less(-1, key), less(key, columns), *(substitute(t, {column: key}) for t in tests)])
        for key in witnesses
    )
    if len(tests) == len(conditions) and TRUE in shown:
        return plain, conditions, []
    plain, certain = _peeled(score, -math.inf)
    binds = (node for node in values.postorder(conditions) if node.op == "bind")
    if any(map(is_scored, conditions)) or column in values.variables(binds):
        return plain, certain, []

    def fails_at(key: Expr) -> Value:
        at = {column: minimum(maximum(key, 0), columns - 1)}
        there = values.rewrite(conditions, lambda node: values.substituted(node, at))
        return apply("not", _all(there))

    finite = [condition for condition in _peeled(score, FAR_BELOW)[1] if condition not in certain]
    return plain, certain, [Finite(c, _all([*map(fails_at, witnesses)])) for c in finite]


def _biases(score: Value) -> list[Value]:
    """The floats that a score takes from arguments, as they are just before they meet a product."""
    steps = [node for node in values.postorder([score]) if node.op != "read" and is_scored(node)]
    given = dict.fromkeys(x for node in steps for x in node.args if not is_scored(x))
    floats = (x for x in given if x.dtype.kind == "f")
    return [x for x in floats if any(node.op == "read" for node in values.postorder([x]))]


def _is_moderate(bias: Value) -> Value:
    return apply("lt", apply("abs", values.cast(bias, F32)), constant(-FAR_BELOW / 2, F32))


def is_scored(value: Value) -> bool:
    """Whether it depends on the result of a product or a reduction, and not just on arguments."""
    return any(node.op == "read" and not node.stage.array for node in values.postorder([value]))


def _all(conditions: Sequence[Value]) -> Value:
    return functools.reduce(functools.partial(apply, "and"), conditions)


def mild_mask(score: Value) -> float | None:
    """A very negative constant that the score chooses by some condition, if there is one."""
    choices = (x for node in values.postorder([score]) for x in operands(node, "where")[1:])
    return next((n for n in map(number, choices) if n is not None and -math.inf < n <= MILD), None)


def _peeled(score: Value, hidden: float) -> tuple[Value, list[Value]]:
    """The score without its choices of constants up to `hidden`, and when none is chosen."""

    def hides(value: Value) -> bool:
        known = number(value)
        return known is not None and known <= hidden

    score = _with_casts_inside(score)
    if score.op == "cast" and score.args[0].dtype is F32:
        plain, conditions = _peeled(score.args[0], hidden)
        return values.cast(plain, score.dtype), conditions
    if (args := operands(score, "where")) and any(map(hides, args[1:])):
        shown = hides(args[2])
        plain, conditions = _peeled(args[2 - shown], hidden)
        return plain, [*conditions, *parts_of(args[0], shown)]
    inner, scale = scaling(score)
    if inner is not score and scale > 0:
        plain, conditions = _peeled(inner, -math.inf)
        if conditions:
            return scaled_like(score, plain), conditions
    elif args := operands(score, "fma"):
        added, conditions = _peeled(args[2], hidden)
        if conditions and number(added) == 0:
            return apply("mul", *args[:2]), conditions
        if conditions:
            return apply("fma", *args[:2], added), conditions
    if args := operands(score, "add"):
        (a, first), (b, second) = (_peeled(arg, hidden) for arg in args)
        if first or second:
            plain = a if number(b) == 0 else b if number(a) == 0 else apply("add", a, b)
            return plain, first + second
    return score, []


def _with_casts_inside(value: Value) -> Value:
    """A choice that is then converted to a float, as a choice between converted values."""
    if value.op != "cast" or value.dtype.kind != "f":
        return value
    if args := operands(_with_casts_inside(value.args[0]), "where"):
        return apply("where", args[0], *(_converted(x, value.dtype) for x in args[1:]))
    return value


def _converted(value: Value, dtype: DType) -> Value:
    if value.op == "constant":
        return constant(value.detail, dtype)
    return _with_casts_inside(values.cast(value, dtype))


def needed_by(term: Value) -> list[Need]:
    """The conditions that `term` needs: where one of them fails, it is 0."""
    found: dict[Value, list[Need]] = {}
    own: Sequence[Need]
    for node in values.postorder([term]):
        name, args = node.detail if node.op == "apply" else node.op, node.args
        needs = [found[arg] for arg in args]
        if name == "cast" and args[0].dtype is BOOL:
            own = parts_of(args[0])
        elif name in ("cast", "div", "neg", "mul"):
            own = needs[0] + (needs[1] if name == "mul" else [])
        elif name == "where" and 0 in map(number, args[1:]):
            shown = number(args[2]) == 0
            own = [*parts_of(args[0], shown), *needs[2 - shown]]
        elif name in ("add", "sub", "fma"):
            own = [c for some in needs[:-1] for c in some if c in needs[-1]]
        elif name in ("exp", "exp2"):
            own = _needed_by_exponent(args[0])
        else:
            own = []
        found[node] = list(dict.fromkeys(own))
    return found[term]


def _needed_by_exponent(exponent: Value) -> list[Need]:
    """A finite mask counts in `exp(score - shift)`, where the shift is not itself that far down."""
    score, *shift = operands(exponent, "sub") or [exponent]
    certain = _peeled(score, -math.inf)[1]
    if not shift or shift[0].dtype.size < F32.size:
        return [*certain]
    doubt = apply("not", apply("gt", shift[0], constant(FAR_BELOW / 2, shift[0].dtype)))
    return [c if c in certain else Finite(c, doubt) for c in _peeled(score, FAR_BELOW)[1]]


def plainly(term: Value) -> Value:
    """`term`, with each of its masks spelled as `select` spells it."""

    def change(node: Value) -> Value:
        is_mask = node.op == "cast" and not is_scored(node)
        args = operands(_with_casts_inside(node) if is_mask else node, "where")
        if not args or all(arg.op != "constant" for arg in args[1:]):
            return node
        holds = args[2].op == "constant"
        return select(parts_of(args[0], holds), args[2 - holds], args[1 + holds])

    return values.rewrite([term], change)[0]


def live_tiles(
    tests: Sequence[Value], row: Var, column: Var, tile: tuple[int, int]
) -> tuple[Value, Value] | None:
    """The range of tiles of columns in which some row of a tile may pass all tests of indices.

    It is given as its first tile and the one after its last, or as None if it is all of them.
    """
    rows, columns = tile
    inside, step = loop_var("$row", rows), loop_var("$step", extent_of(column) // columns)
    lane = loop_var("$column", columns)
    first, end = ZERO, extent_of(step)
    binds: list[Value] = []
    for test in filter(functools.partial(is_bound, row=row, column=column), tests):
        at = {row: row // rows * rows + inside, column: step * columns + lane}
        least = bounds(substitute(test.mask.args[0], at), frozenset((inside, lane)), False)[0]
        slope = stride_of(least, step)
        if slope is not None and slope.lo == slope.hi != 0:
            rest, binds = least - slope * step, [*binds, *test.binds]
            if slope.lo > 0:
                end = minimum(end, (slope - 1 - rest) // slope)
            else:
                first = maximum(first, rest // -slope + 1)
    if first is ZERO and end is extent_of(step):
        return None
    used = [[b for b in dict.fromkeys(binds) if b.detail in e.vars] for e in (first, end)]
    return values.index(first, used[0]), values.index(end, used[1])


def shows_fewer_later(tests: Sequence[Value], row: Var, column: Var) -> bool:
    """Whether most tests of indices let fewer columns pass in a row than in the one before it."""
    bounding = (test for test in dict.fromkeys(tests) if is_bound(test, row, column))
    slopes = (stride_of(test.mask.args[0], row) for test in bounding)
    return sum((slope.lo > 0) - (slope.hi < 0) for slope in slopes if slope is not None) > 0


def is_bound(condition: Value, row: Var, column: Var) -> bool:
    """Whether a condition compares the column with something that a whole tile of rows knows."""
    if condition.op != "test" or condition.mask.op != "lt":
        return False
    slope = stride_of(condition.mask.args[0], column)
    fixed = values.variables(condition.binds).isdisjoint((row, column))
    return fixed and slope is not None and slope.lo == slope.hi

"""The index algebra against plain integer arithmetic, at every point of a small domain."""

import itertools
import operator
import random

import numpy as np
import pytest
from xdsl.parser import Parser

from fuser.dialects.fields import CONDITION, EXPR
from fuser.dialects.index import (
    FALSE,
    TRUE,
    all_of,
    bounded,
    ceildiv,
    const,
    divides,
    equal,
    evaluate,
    flatten,
    holds_for_all,
    less,
    loop_var,
    maximum,
    minimum,
    stride_of,
    substitute,
    symbol,
    unflatten,
    xor,
)
from fuser.dialects.index.algebra import bounds
from fuser.dialects.index.parse import declare
from fuser.dialects.module import context

n, m = symbol("n", 1, 3), symbol("m", 2, 3)
i, j, k = loop_var("i", 4), loop_var("j", n), loop_var("k", n * m)
t, x = loop_var("t", i + 1), bounded("x", -5, 6)
VARS = (n, m, i, j, k, t, x)
LOOPS = (i, j, k, t, x)


def _all_points():
    grid = np.meshgrid(*(np.arange(v.lo, v.hi + 1) for v in VARS), indexing="ij")
    p = {v.name: values.ravel() for v, values in zip(VARS, grid, strict=True)}
    inside = (p["j"] < p["n"]) & (p["k"] < p["n"] * p["m"]) & (p["t"] <= p["i"])
    return {name: values[inside] for name, values in p.items()}


POINTS = _all_points()
ZEROS = np.zeros_like(POINTS["i"])
ARITHMETIC = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, np.minimum),
    "max": (maximum, np.maximum),
    "xor": (xor, operator.xor),
}


def values(e):
    return evaluate(e, POINTS) + ZEROS


def assert_means(e, expected, story=""):
    """`e` has the expected value everywhere, within its range, and a multiple of its divisor."""
    assert np.array_equal(values(e), expected + ZEROS), f"{story} became {e}"
    assert e.lo <= np.min(expected) and np.max(expected) <= e.hi, f"the range of {e}"
    assert not np.any(expected % e.divisor if e.divisor else expected), f"the divisor of {e}"


class Sample:
    """An expression, beside its values computed without the algebra and its unsimplified text."""

    def __init__(self, e, numbers=None, story=None):
        self.e = const(e) if isinstance(e, int) else e
        self.numbers = values(self.e) if numbers is None else numbers
        self.story = story or str(e)

    def apply(self, op, other):
        build, compute = ARITHMETIC[op]
        story = f"({self.story} {op} {other.story})"
        result = Sample(build(self.e, other.e), compute(self.numbers, other.numbers), story)
        assert_means(result.e, result.numbers, story)
        return result


def draw_divisor(rng):
    return Sample(rng.choice([1, 2, 2, 3, 4, 4, 6, 8, 12, n, m, n * m, 2 * n, n + 1, i + 1, m * m]))


def draw(rng, depth):
    if depth == 0:
        return Sample(rng.choice([*LOOPS, *VARS, rng.randint(-9, 17)]))
    a = draw(rng, depth - 1)
    kind = rng.choice(["+", "-", "*", "//", "%", "min", "max", "xor", *["merge", "split"] * 2])
    if kind in ("//", "%"):
        return a.apply(kind, draw_divisor(rng))
    if kind == "*":
        return a.apply("*", rng.choice([draw(rng, 0), draw_divisor(rng)]))
    if kind == "merge":
        return a.apply("*", draw_divisor(rng)).apply("+", draw(rng, rng.randrange(depth)))
    if kind == "split":  # The parts of a split, put together again rightly or nearly so.
        b = draw_divisor(rng)
        high = a.apply("//", b)
        high = high.apply("%", draw_divisor(rng)) if rng.random() < 0.5 else high
        step = b if rng.random() < 0.7 else draw_divisor(rng)
        return high.apply("*", step).apply("+", a.apply("%", b))
    return a.apply(kind, draw(rng, rng.randrange(depth)))


def draw_condition(rng):
    a, b = draw(rng, rng.randint(0, 3)), draw(rng, rng.randint(0, 1))
    if rng.random() < 0.2:
        return equal(a.e, b.e), a.numbers == b.numbers
    return less(a.e, b.e), a.numbers < b.numbers


def reread(kind, e):
    parser = Parser(context(), kind.spell(e))
    for v in VARS:
        declare(parser, v)
    return kind.parse(parser)


@pytest.mark.parametrize(
    ("built", "simplified"),
    [
        (x // 4 * 4 + x % 4, x),
        (x // n * n + x % n, x),
        (k // 2 % 2 * 2 + k % 2, k % 4),
        ((x // m * m + x % m) * n, x * n),
        ((x * 4 + i) // 4, x),
        ((x * 4 + i) % 4, i),
        ((x * n + j) // n, x),
        ((x * n + j) % n, j),
        ((x * 4 + i) // 8, x // 2),
        ((x * 4 + i) % 8, x % 2 * 4 + i),
        ((x * 4 + i) // (4 * n), x // n),
        (k // 2 // 2, k // 4),
        (k % 6 // 2, k // 2 % 3),
        (x % 12 % 4, x % 4),
        ((x % 4 * 2 + i) % 8, (x * 2 + i) % 8),
        (k // (n * m), 0),
        (ceildiv(8 * n, 4), 2 * n),
        (minimum(j, n - 1), j),
        (maximum(k, n * m), n * m),
        (minimum(8 * n, 16 * m) * 2 % 16, 0),
        (maximum(8 * n, 16 * m) // 8, maximum(n, 2 * m)),
        (xor(xor(k, i), i), k),
        (xor(k, k), 0),
        (less(j, n), TRUE),
        (less(i, 0), FALSE),
        (less(x * 4 + i, 4 * n), less(x, n)),
        (equal(i, 4), FALSE),
        (equal(i, j), equal(j, i)),
        (all_of([less(x, 3), less(x, 5), TRUE]), less(x, 3)),
        (all_of([less(x, 3), FALSE]), FALSE),
    ],
    ids=str,
)
def test_each_rule_fires(built, simplified):
    assert built == simplified


@pytest.mark.parametrize(("extreme", "pick"), [(minimum, np.minimum), (maximum, np.maximum)])
def test_division_of_every_small_extreme(extreme, pick):
    for a, b, scale, divisor in itertools.product((2, 3, -4), (4, 6), (1, 2, -2), (2, 4, 8)):
        e = extreme(a * n, b * m) * scale
        want = pick(a * POINTS["n"], b * POINTS["m"]) * scale
        assert (evaluate(e // divisor, POINTS) == want // divisor).all()
        assert (evaluate(e % divisor, POINTS) == want % divisor).all()


def test_division_of_every_small_linear_form():
    forms = itertools.product((-4, -1, 2, 3, 8), (0, 1, -2), (-5, 0, 3))
    for (a, b, c), divisor in itertools.product(forms, (2, 3, 4, 8, n, 2 * n)):
        dividend = Sample(x * a + i * b + c, POINTS["x"] * a + POINTS["i"] * b + c)
        quotient, remainder = (dividend.apply(op, Sample(divisor)) for op in ("//", "%"))
        assert_means(quotient.e * divisor + remainder.e, dividend.numbers)


def test_random_expressions_keep_their_values_through_text(examples):
    for seed in examples(300):
        sample = draw(random.Random(seed), 1 + seed % 4)
        assert_means(reread(EXPR, sample.e), sample.numbers, f"the text `{sample.e}`")


def test_random_conditions_keep_their_truth_through_text(examples):
    for seed in examples(120):
        rng = random.Random(seed)
        parts = [draw_condition(rng) for _ in range(rng.randint(1, 3))]
        whole, truth = all_of(c for c, _ in parts), np.all([holds for _, holds in parts], axis=0)
        for condition, holds in [*parts, (whole, truth), (reread(CONDITION, whole), truth)]:
            assert np.array_equal(values(condition), holds), (seed, condition)


def test_bounds_enclose_every_value(examples):
    for seed in examples(150):
        rng = random.Random(seed)
        sample, over = draw(rng, 1 + seed % 3), frozenset(rng.sample(LOOPS, rng.randint(1, 4)))
        for tight in (False, True):
            low, high = bounds(sample.e, over, tight)
            assert not (low.vars | high.vars) & over, (seed, sample.e)
            inside = (values(low) <= sample.numbers) & (sample.numbers <= values(high))
            assert inside.all(), (seed, sample.e, low, high)


def test_a_hoisted_condition_implies_the_original(examples):
    for seed in examples(150):
        rng = random.Random(seed)
        (condition, holds), over = draw_condition(rng), rng.sample(LOOPS, rng.randint(1, 3))
        hoisted = holds_for_all(condition, over)
        assert hoisted.vars.isdisjoint(over), (seed, condition)
        assert holds[values(hoisted) == 1].all(), (seed, condition, hoisted)


def test_a_hoisted_condition_is_no_test_of_the_last_iteration():
    assert holds_for_all(less(x * 4 + i, k), [i]) is less(x * 4 + 3, k)
    wraps = holds_for_all(less((i + k) % 5, 4), [i])
    assert [bool(evaluate(wraps, {"k": start})) for start in range(5)] == [True] + [False] * 4


def test_substitution_agrees_with_evaluation(examples):
    for seed in examples(100):
        rng = random.Random(seed)
        sample, inner = draw(rng, 1 + seed % 3), draw(rng, 2).apply("%", Sample(12))
        replaced = substitute(sample.e, {x: inner.e - 5})
        assert_means(replaced, evaluate(sample.e, POINTS | {"x": inner.numbers - 5}), sample.story)


def test_strides_and_divisibility_are_true_where_claimed(examples):
    for seed in examples(100):
        rng = random.Random(seed)
        sample, divisor = draw(rng, 1 + seed % 3), draw_divisor(rng)
        if divides(divisor.e, sample.e):
            assert not np.any(sample.numbers % divisor.numbers), (seed, sample.e)
        if (stride := stride_of(sample.e, x)) is not None:
            at_zero = evaluate(sample.e, POINTS | {"x": 0})
            assert np.array_equal(at_zero + values(stride) * POINTS["x"], sample.numbers)


@pytest.mark.parametrize("shape", [(3, 4, 5), (n, 4), (2, n, m), (n, 3, m, 2), (8 * n, 1, 6)])
def test_flatten_undoes_unflatten(shape):
    shape = [const(1) * extent for extent in shape]
    flat = loop_var("flat", np.prod(shape))
    assert flatten(unflatten(flat, shape), shape) is flat


def test_a_long_chain_of_reshapes_stays_small():
    e = loop_var("flat", 720)
    for shape in [(6, 120), (8, 9, 10), (2, 3, 4, 30), (16, 45)] * 10:
        extents = [*map(const, shape)]
        e = flatten(unflatten(e, extents), extents)
    assert e.text == "flat"


def test_a_divisor_that_may_be_zero_survives_text():
    empty = symbol("n", 0, 4)
    parser = Parser(context(), str(x // empty))
    for v in (x, empty):
        declare(parser, v)
    assert EXPR.parse(parser) is x // empty


def test_misuse_raises():
    with pytest.raises(ZeroDivisionError):
        x // 0
    with pytest.raises(TypeError, match="no truth value"):
        bool(less(x, 3))

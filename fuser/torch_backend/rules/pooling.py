"""Rules for pooling over the last two axes, as elementwise work on shifted views."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import I8, I64
from fuser.dialects.index import Expr
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.types import dtype_of
from fuser.torch_backend.nodes import aten
from fuser.torch_backend.rules.site import Kind, Site, Unsupported, rule, widened

LARGEST_WINDOW = 25

pooling = functools.partial(rule, Kind.OTHER)


class Window(NamedTuple):
    """Along one axis, result i has the elements `i * stride - padding + dilation * range(size)`."""

    size: int
    stride: int
    padding: int
    dilation: int = 1


def windows(
    size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> list[Window]:
    given = (size, stride or size, padding, dilation)
    pairs = [(x, x) if isinstance(x, int) else (x[0], x[-1]) for x in given]
    if not all(isinstance(x, int) for pair in pairs for x in pair):
        raise Unsupported("its window changes from call to call")
    if math.prod(pairs[0]) > LARGEST_WINDOW:
        raise Unsupported(f"its window has more than {LARGEST_WINDOW} elements")
    return [Window(*parts) for parts in zip(*pairs, strict=True)]


def _place(b: Builder, shape: Sequence[Expr], side: int) -> SSAValue:
    """Each element's index along the rows (side 0) or the columns (side 1)."""
    return b.iota(shape, len(shape) - 2 + side)


def _at(b: Builder, x: SSAValue, places: Sequence[SSAValue]) -> SSAValue:
    """The elements of `x` at these rows and columns, and 0 where there are none."""
    shape = shape_of(places[0])
    return b.gather(x, [*(b.iota(shape, axis) for axis in range(len(shape) - 2)), *places])


def _inside(b: Builder, places: Sequence[SSAValue], shape: Sequence[Expr]) -> SSAValue:
    tests = (
        b.map("and", b.map("ge", place, 0), b.map("lt", place, b.size(extent)))
        for place, extent in zip(places, shape[-2:], strict=True)
    )
    return b.map("and", *tests)


def _members(b: Builder, shape: Sequence[Expr], both: Sequence[Window]) -> Iterator[list[SSAValue]]:
    """For each element of a window in turn, its row and column for each result."""
    for steps in itertools.product(*(range(w.size) for w in both)):
        yield [
            b.map(
                "add", b.map("mul", _place(b, shape, side), w.stride), step * w.dilation - w.padding
            )
            for side, (w, step) in enumerate(zip(both, steps, strict=True))
        ]


def _owners(
    b: Builder, shape: Sequence[Expr], both: Sequence[Window]
) -> Iterator[tuple[list[SSAValue], SSAValue]]:
    """For each element of `shape`, the windows that may hold it, and its number in each, or -1."""
    if any(w.dilation != 1 for w in both):
        raise Unsupported("its window has gaps")
    for counts in itertools.product(*(range(-(-w.size // w.stride))[::-1] for w in both)):
        places, steps = [], []
        for side, (w, back) in enumerate(zip(both, counts, strict=True)):
            padded = b.map("add", _place(b, shape, side), w.padding)
            places.append(b.map("sub", b.map("floordiv", padded, w.stride), back))
            steps.append(b.map("add", b.map("mod", padded, w.stride), back * w.stride))
        holds = b.map(
            "and", *(b.map("lt", step, w.size) for step, w in zip(steps, both, strict=True))
        )
        number = b.map("add", b.map("mul", steps[0], both[1].size), steps[1])
        yield places, b.map("where", holds, number, -1)


def pooled_maxima(x: torch.Tensor, *window: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in a graph for `max_pool2d_with_indices`. Only fuser can run it.

    It numbers each maximum within its window, which takes one byte.
    """
    raise NotImplementedError


@pooling(pooled_maxima)
def _pooled_maxima(at: Site, x: SSAValue, *window: Any) -> tuple[SSAValue, SSAValue]:
    """As in PyTorch, the first of equal elements wins, but the last NaN."""
    b, shape = at.b, at.out.shape
    if dtype_of(x).kind != "f":
        raise Unsupported("its elements are integers")
    wide, chosen = at.wide(x), b.constant(-1, I8, shape)
    best = b.constant(-math.inf, dtype_of(wide), shape)
    for number, places in enumerate(_members(b, shape, windows(*window))):
        element, is_first = _at(b, wide, places), b.map("lt", chosen, 0)
        wins = b.map(
            "or", b.map("or", b.map("gt", element, best), b.map("ne", element, element)), is_first
        )
        wins = b.map("and", wins, _inside(b, places, shape_of(x)))
        best, chosen = b.map("where", wins, element, best), b.map("where", wins, number, chosen)
    return best, chosen


@pooling(aten.max_pool2d_with_indices.default)
def _max_pool(at: Site, x: SSAValue, *window: Any) -> tuple[SSAValue, SSAValue]:
    b, both = at.b, windows(*window)
    best, chosen = _pooled_maxima(at, x, *window)
    steps = (b.map(op, b.cast(chosen, I64), both[1].size) for op in ("floordiv", "mod"))
    row, column = (
        b.map("add", start, b.map("mul", step, w.dilation))
        for start, step, w in zip(next(_members(b, at.out.shape, both)), steps, both, strict=True)
    )
    return best, b.map("add", b.map("mul", row, b.size(shape_of(x)[-1])), column)


def unpooled_maxima(gradient: torch.Tensor, numbers: torch.Tensor, *window: Any) -> torch.Tensor:
    """Stands in a graph for the gradient of `pooled_maxima`. Only fuser can run it."""
    raise NotImplementedError


@pooling(unpooled_maxima)
def _unpooled_maxima(at: Site, gradient: SSAValue, numbers: SSAValue, *window: Any) -> SSAValue:
    b, terms = at.b, []
    for places, number in _owners(b, at.out.shape, windows(*window)):
        is_chosen = b.map("eq", _at(b, numbers, places), b.cast(number, I8))
        terms.append(b.map("where", is_chosen, _at(b, at.wide(gradient), places), 0))
    return at.total(terms)


def _divisors(
    at: Site,
    pooled: Sequence[Expr],
    whole: Sequence[Expr],
    both: Sequence[Window],
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> SSAValue:
    """What each window's sum is divided by."""
    b, counts = at.b, []
    if at.out.dtype.kind != "f":
        raise Unsupported("its elements are integers")
    for side, w in enumerate(both):
        start = b.map("sub", b.map("mul", _place(b, pooled, side), w.stride), w.padding)
        spare = w.padding * count_include_pad
        end = b.map("min", b.map("add", start, w.size), b.size(whole[side - 2] + spare))
        counts.append(b.map("sub", end, b.map("max", start, -spare)))
    return at.convert(divisor_override or b.map("mul", *counts), widened(at.out.dtype))


@pooling(aten.avg_pool2d.default)
def _average_pool(at: Site, x: SSAValue, *window: Any) -> SSAValue:
    b, both = at.b, windows(*window[:3])
    terms = (_at(b, at.wide(x), places) for places in _members(b, at.out.shape, both))
    total = at.total(terms)
    return b.map("div", total, _divisors(at, at.out.shape, shape_of(x), both, *window[4:]))


@pooling(aten.avg_pool2d_backward.default)
def _average_unpool(at: Site, gradient: SSAValue, x: SSAValue, *window: Any) -> SSAValue:
    b, both = at.b, windows(*window[:3])
    divisors = _divisors(at, shape_of(gradient), at.out.shape, both, *window[4:])
    shares = b.map("div", at.wide(gradient), divisors)
    terms = (
        b.map("where", b.map("ge", number, 0), _at(b, shares, places), 0)
        for places, number in _owners(b, at.out.shape, both)
    )
    return at.total(terms)

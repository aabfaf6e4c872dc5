"""Sorting, top-k and scattered reductions, made of `tensor.sort` and `tensor.associative_scan`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import F32, I32, I64
from fuser.dialects.index import Expr
from fuser.dialects.reducers import REDUCERS, identity_of
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.ordered import AssociativeScanOp, SortOp, Step
from fuser.dialects.types import dtype_of

BLOCK = 64
"""Sorted rows are scanned in blocks of this many."""
MIN_CHUNK = 4
"""Top-k looks at the maxima of chunks first, if those can be this long."""


def _as_key(b: Builder, x: SSAValue) -> SSAValue:
    dtype = dtype_of(x)
    return x if dtype.size >= 4 else b.cast(x, F32 if dtype.kind == "f" else I32)


def _reversed(b: Builder, key: SSAValue) -> SSAValue:
    return b.map("neg" if dtype_of(key).kind == "f" else "not", key)


def sort_values(b: Builder, x: SSAValue, axis: int, descending: bool = False) -> SSAValue:
    """Zeros and NaNs of different signs come in any order."""
    keys = b.insert(SortOp([_as_key(b, x)], axis=axis)).result
    result, shape = b.cast(keys, dtype_of(x)), shape_of(x)
    if not descending:
        return result
    last = [(extent - 1) * (at == axis) for at, extent in enumerate(shape)]
    return b.slice(result, last, [-1 if at == axis else 1 for at in range(len(shape))], shape)


def argsort(
    b: Builder, x: SSAValue, axis: int, descending: bool = False, keep: int = 0
) -> SSAValue:
    """Stable, with NaN as the largest. The axis has a static length."""
    length = shape_of(x)[axis].hi
    chunk = 1 << math.isqrt(length // keep).bit_length() - 1 if keep else 0
    if not descending or chunk < MIN_CHUNK:
        return _order(b, x, b.iota(shape_of(x), axis), length, axis, descending, keep)
    # The largest k elements lie in the k chunks with the largest maxima.
    x, count = _as_key(b, x), -(-length // chunk)
    x = pad(b, x, axis, 0, count * chunk - length, identity_of("max", dtype_of(x)))
    (maxima,) = b.reduce("max", b.reshape(x, with_axis(x, axis, count, chunk)), [axis + 1])
    starts = repeat(b, b.map("mul", argsort(b, maxima, axis, True, keep), chunk), axis, chunk)
    places = b.map("add", starts, b.iota(shape_of(starts), axis + 1))
    places = b.reshape(places, with_axis(x, axis, keep * chunk))
    return _order(b, take(b, x, places, axis), places, count * chunk, axis, True, keep)


def _order(
    b: Builder, x: SSAValue, places: SSAValue, end: int, axis: int, descending: bool, keep: int
) -> SSAValue:
    """`places`, which are below `end`, in the order of `x`. A NaN is an infinity that is later."""
    key, shift = _as_key(b, x), 1 << end.bit_length()
    places = b.cast(places, I32 if shift < 1 << 30 else I64)
    if dtype_of(key).kind == "f":
        is_nan = b.map("ne", key, key)
        key = b.map("where", is_nan, math.inf, key)
        places = b.map(
            "where", is_nan, b.map("add", places, -shift if descending else shift), places
        )
    keys = [_reversed(b, key) if descending else key, places]
    ordered = b.insert(SortOp(keys, axis=axis, keep=keep)).results[1]
    return b.cast(b.map("and", ordered, shift - 1), I64)


def take(b: Builder, x: SSAValue, places: SSAValue, axis: int) -> SSAValue:
    shape = shape_of(places)
    return b.gather(x, [places if at == axis else b.iota(shape, at) for at in range(len(shape))])


def reduce_by_bin(
    b: Builder, reducer: str, rows: SSAValue, bins: SSAValue, count: Expr
) -> SSAValue:
    """For each of `count` bins, the reduction of its `rows`, in an order that never changes.

    Rows are sorted by their bin, and scanned afresh from the first of each bin. A bin that is out
    of range takes nothing. The number of rows is static.
    """
    shape, op = shape_of(rows), REDUCERS[reducer].folds[0]
    clamped = b.map("min", b.map("max", bins, -1), b.size(count))
    keys = [
        b.cast(x, I32) if max(count.hi, shape[0].hi) < 1 << 31 else x
        for x in (clamped, b.iota(shape[:1]))
    ]
    bins, order = (b.cast(x, I64) for x in b.insert(SortOp(keys, axis=0)).results)
    rows = take(b, rows, b.broadcast(order, shape, [0]), 0)
    running = _by_runs(b, op, rows, bins, BLOCK)
    ends = b.scatter(b.constant(-1, I64, [count]), b.iota(shape[:1]), [bins], "max")

    def at(x: SSAValue, places: SSAValue) -> SSAValue:
        return take(b, x, b.broadcast(places, [*shape_of(places), *shape[1:]], [0]), 0)

    def where(condition: SSAValue, x: SSAValue, otherwise: SSAValue | float) -> SSAValue:
        return b.map("where", b.broadcast(condition, shape_of(x), [0]), x, otherwise)

    total = at(running, ends)
    if shape[0].hi > BLOCK:  # A bin may have begun in an earlier block.
        lasts = b.map("add", b.map("mul", b.iota([shape[0] // BLOCK]), BLOCK), BLOCK - 1)
        carried = _by_runs(b, op, at(running, lasts), b.gather(bins, [lasts]), 0)
        previous = b.map("sub", b.map("floordiv", ends, BLOCK), 1)
        its_bin = b.gather(b.gather(bins, [lasts]), [previous])
        began = b.map("and", b.map("ge", previous, 0), b.map("eq", its_bin, b.iota([count])))
        earlier = at(carried, b.map("where", began, previous, -1))
        total = where(began, b.map(op, earlier, total), total)
    is_sum = op == "add" and dtype_of(rows).kind == "f"
    return where(b.map("ge", ends, 0), total, -0.0 if is_sum else identity_of(op, dtype_of(rows)))


def _by_runs(b: Builder, op: str, rows: SSAValue, bins: SSAValue, block: int) -> SSAValue:
    """A scan of rows that starts afresh wherever the bin changes."""
    previous = head(b, pad(b, bins, 0, 1, 0, -1), 0, shape_of(bins)[0])
    starts = b.broadcast(b.map("ne", bins, previous), shape_of(rows), [0])
    steps = (Step("or", (0, 2)), Step(op, (1, 3)), Step("where", (2, 3, 5)))
    scan = AssociativeScanOp([starts, rows], axis=0, steps=steps, gives=(4, 6), block=block)
    return b.insert(scan).results[1]


def with_axis(x: SSAValue, axis: int, *extents: Expr | int) -> Sequence[Expr | int]:
    """The shape of `x`, with these extents in place of one axis."""
    return [*shape_of(x)[:axis], *extents, *shape_of(x)[axis + 1 :]]


def pad(
    b: Builder, x: SSAValue, axis: int, before: int, after: Expr | int, value: float
) -> SSAValue:
    axes = range(len(shape_of(x)))
    widths = ([width if at == axis else 0 for at in axes] for width in (before, after))
    return b.pad(x, next(widths), next(widths), value)


def head(b: Builder, x: SSAValue, axis: int, length: Expr | int) -> SSAValue:
    """The first `length` elements along `axis`."""
    shape = with_axis(x, axis, length)
    return b.slice(x, [0] * len(shape), [1] * len(shape), shape)


def repeat(b: Builder, x: SSAValue, axis: int, times: int) -> SSAValue:
    """With a new axis after `axis`."""
    axes = [at + (at > axis) for at in range(len(shape_of(x)))]
    return b.broadcast(x, with_axis(x, axis, shape_of(x)[axis], times), axes)

"""Sorting and top-k, made of `tensor.sort`; and ways to reshape along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import F32, I32, I64
from fuser.dialects.index import Expr
from fuser.dialects.reducers import identity_of
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.ordered import SortOp
from fuser.dialects.types import dtype_of

MIN_CHUNK = 8
"""Top-k stores the maxima of chunks first, if k chunks of this length are half the axis at most."""


def _as_key(b: Builder, x: SSAValue) -> SSAValue:
    """`x` in at least 32 bits, as `tensor.sort` needs it."""
    dtype = dtype_of(x)
    return x if dtype.size >= 4 else b.cast(x, F32 if dtype.kind == "f" else I32)


def _reversed(b: Builder, key: SSAValue) -> SSAValue:
    """Keys in the opposite order. Unlike a negation, `not` cannot overflow an integer."""
    return b.map("neg" if dtype_of(key).kind == "f" else "not", key)


def sort_values(b: Builder, x: SSAValue, axis: int, descending: bool = False) -> SSAValue:
    """`x` sorted along an axis. Zeros and NaNs of different signs come in any order."""
    keys = b.insert(SortOp([_as_key(b, x)], axis=axis)).result
    result, shape = b.cast(keys, dtype_of(x)), shape_of(x)
    if not descending:
        return result
    last = [(extent - 1) * (at == axis) for at, extent in enumerate(shape)]
    return b.slice(result, last, [-1 if at == axis else 1 for at in range(len(shape))], shape)


def argsort(
    b: Builder, x: SSAValue, axis: int, descending: bool = False, keep: int = 0
) -> SSAValue:
    """The indices that sort an axis of static length, stably and with NaN as the largest.

    Unless `keep` is 0, only that many of the first are given.
    """
    length = shape_of(x)[axis].hi
    if not descending or not 0 < 2 * MIN_CHUNK * keep <= length:
        return _order(b, x, b.iota(shape_of(x), axis), length, axis, descending, keep)
    # The largest k elements lie in the k chunks with the largest maxima. The root makes the two
    # sorts about equally long.
    chunk = max(1 << math.isqrt(length // keep).bit_length() - 1, MIN_CHUNK)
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
    """Sorts `places`, which are below `end`, by the elements of `x` and then by themselves.

    A sort by two keys cannot take NaN. So a NaN becomes an infinity, and its place is moved by a
    power of two above `end`, which puts it beyond the true infinities. A mask undoes that move.
    """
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
    """As `np.take_along_axis`. A place that is out of range gives 0."""
    shape = shape_of(places)
    return b.gather(x, [places if at == axis else b.iota(shape, at) for at in range(len(shape))])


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
    """`x`, repeated along a new axis that follows `axis`."""
    axes = [at + (at > axis) for at in range(len(shape_of(x)))]
    return b.broadcast(x, with_axis(x, axis, shape_of(x)[axis], times), axes)

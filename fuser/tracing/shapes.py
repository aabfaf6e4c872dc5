"""Views, and the functions that only move elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuser.dialects.dtypes import I64
from fuser.dialects.index import ONE, ZERO, Const, Expr, estimate, product, row_major
from fuser.dialects.tensor.builder import shape_of
from fuser.tracing.numbers import as_shape, checked_shape, size_of
from fuser.tracing.promotion import (
    as_tracer,
    as_value,
    common_dtype,
    dtype_from,
    is_number,
)
from fuser.tracing.session import (
    as_extent,
    broadcast_shapes,
    builder,
    conform,
    is_equal,
    is_less,
    spell,
)
from fuser.tracing.stand_in import IMPLEMENTATIONS, implements
from fuser.tracing.storage import Storage, unknown_strides
from fuser.tracing.tracer import Tracer


def along(x: Any, axis: int, key: Any) -> Any:
    """`x` indexed on one axis."""
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), key)]


def with_axis(a: Any, axis: int | None) -> tuple[Tracer, int]:
    """The array and the axis, counted from 0, that a function works along. None flattens it."""
    x = as_tracer(a).ravel() if axis is None else as_tracer(a)
    return x, normalize_axis_index(axis or 0, x.ndim)


def _reshaped(x: Any, shape: Sequence[Expr]) -> Tracer:
    x = as_tracer(x)
    return Tracer((Storage(x.value) if x.is_scalar else x.place).reshape(tuple(shape)))


def _rely_on_even_cuts(old: Sequence[Expr], new: Sequence[Expr]) -> None:
    """Where constant extents cut a symbolic one evenly in this call, that becomes a fact."""
    pending, rest = list(old), ONE
    for extent in new:
        while pending and estimate(rest) == 1:
            rest = pending.pop(0)
        if extent is rest:
            rest = ONE
        elif isinstance(extent, Const) and extent.lo > 0 and estimate(rest) % extent.lo == 0:
            is_equal(rest % extent, 0)
            rest //= extent
        else:
            return


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    x, wanted = as_tracer(a).copy() if copy else as_tracer(a), as_shape(shape)
    if order == "F":
        return _reshape(x.T, [size_of(extent) for extent in reversed(wanted)]).T
    if order != "C":
        raise ValueError("the order must be 'C' or 'F'")
    size, known = product(x.place.shape), [n for n in wanted if not is_less(n, 0)]
    for step in (1, -1):
        _rely_on_even_cuts(x.place.shape[::step], wanted[::step])
    if len(known) == len(wanted) - 1 and not is_equal(product(known), 0):
        wanted = tuple(n if n in known else size // product(known) for n in wanted)
    if any(estimate(n) < 0 for n in wanted) or not is_equal(product(wanted), size):
        raise ValueError(f"shape {spell(x.place.shape)} cannot become {spell(as_shape(shape))}")
    return _reshaped(x, list(map(as_extent, wanted)))


@implements(np.ravel)
def _ravel(a: Tracer, order: str = "C") -> Any:
    return Tracer(_reshape(a, a.size, order).place.ravel())


@implements(np.copy)
def _copy(a: Tracer, order: str = "K") -> Tracer:
    layouts = {"C": row_major(a.place.shape), "F": unknown_strides(a.place.shape)}
    return Tracer(Storage(a.value, layouts.get(order)))


@implements(np.transpose)
def _transpose(a: Tracer, axes: Any = None) -> Tracer:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"it needs each of the {a.ndim} axes once")
    return Tracer(a.place.permute(list(order))) if a.ndim else a


@implements(np.swapaxes)
def _swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    i, j = (normalize_axis_index(axis, a.ndim) for axis in (axis1, axis2))
    return _transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.moveaxis)
def _moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    source, destination = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in source]
    for position, axis in sorted(zip(destination, source, strict=True)):
        order.insert(position, axis)
    return _transpose(a, order)


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Tracer:
    x = as_tracer(a)
    rank, old = x.ndim + np.size(axis), iter(x.place.shape)
    added = normalize_axis_tuple(axis, rank)
    return _reshaped(x, [ONE if i in added else next(old) for i in range(rank)])


@implements(np.squeeze)
def _squeeze(a: Tracer, axis: Any = None) -> Tracer:
    shape = a.place.shape
    asked = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    dropped = [i for i in asked if is_equal(shape[i], 1)]
    if axis is not None and len(dropped) < len(asked):
        raise ValueError(f"axis {axis} of shape {spell(shape)} does not have size 1")
    return _reshaped(a, [extent for i, extent in enumerate(shape) if i not in dropped])


def for_each(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """Extends a function of one array to several, for which it gives a tuple of results."""
    return lambda *arrays: function(*arrays) if len(arrays) == 1 else tuple(map(function, arrays))


def _at_least(rank: int, a: Any) -> Tracer:
    x = as_tracer(a)
    return _expand_dims(x, tuple(range(rank - x.ndim)))


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Tracer:
    return Tracer(as_tracer(array).place.broadcast(checked_shape(shape)))


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Tracer, ...]:
    places = [as_tracer(array).place for array in arrays]
    shape = broadcast_shapes(*(place.shape for place in places))
    return tuple(Tracer(p if p.shape == shape else p.broadcast(shape)) for p in places)


@implements(np.flip)
def _flip(m: Tracer, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


def _split(evenly: bool, ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if np.iterable(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        sections = int(indices_or_sections)
        if sections <= 0:
            raise ValueError("the number of sections must be positive")
        each, rest = divmod(ary.shape[axis], sections)
        if evenly and rest:
            raise ValueError(f"an axis of {int(ary.shape[axis])} has no {sections} equal parts")
        cuts = [i * each + min(i, int(rest)) for i in range(1, sections)]
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tracer:
    parts = [as_tracer(x).ravel() if axis is None else as_tracer(x) for x in arrays]
    common = common_dtype(*(x.place.dtype for x in parts)) if dtype is None else dtype_from(dtype)
    first, at = parts[0].place.shape, normalize_axis_index(axis or 0, parts[0].ndim)
    values = [
        conform(as_value(x, common), (*first[:at], *x.place.shape[at : at + 1], *first[at + 1 :]))
        for x in parts
    ]
    return Tracer(builder().concat(values, at))


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Tracer:
    return _concatenate([_expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any) -> Tracer:
    parts = [_at_least(1, x) for x in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1))


@implements(np.column_stack)
def _column_stack(tup: Any) -> Tracer:
    parts = [as_tracer(x) for x in tup]
    return _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in parts], 1)


def _pairs(values: Any, rank: int) -> list[tuple[Any, Any]]:
    """One value, one pair, or a pair for each axis, as a pair for each axis."""
    if isinstance(values, dict | set | str):
        raise TypeError(f"it takes numbers or sequences of them, not a {type(values).__name__}")
    if not np.iterable(values):
        return [(values, values)] * rank
    rows = [list(row) for row in values] if np.iterable(next(iter(values), 0)) else [list(values)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError(f"it needs a number, a pair, or a pair for each of {rank} axes")
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


@implements(np.pad)
def _pad(array: Tracer, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    b, x = builder(), array
    if isinstance(pad_width, dict):
        by_axis = {normalize_axis_index(at, x.ndim): width for at, width in pad_width.items()}
        pad_width = [_pairs(by_axis.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    widths = [checked_shape(pair) for pair in _pairs(pad_width, x.ndim)]
    if mode == "constant" and is_number(constant_values):
        before, after = ([pair[side] for pair in widths] for side in (0, 1))
        return Tracer(b.pad(x.value, before, after, constant_values))
    for axis, fills in enumerate(_pairs(constant_values, x.ndim)):
        if mode == "constant":
            head, tail = x.place.shape[:axis], x.place.shape[axis + 1 :]
            ends = [
                b.broadcast_to(as_value(as_tracer(fill), x.place.dtype), (*head, width, *tail))
                for fill, width in zip(fills, widths[axis], strict=True)
            ]
            x = Tracer(b.concat([ends[0], x.value, ends[1]], axis))
        elif widths[axis] != (ZERO, ZERO):
            x = along(x, axis, _padded_positions(mode, x.place.shape[axis], *widths[axis]))
    return Tracer(x.value)


def _padded_positions(mode: str, extent: Expr, before: Expr, after: Expr) -> Any:
    """For each position of a padded axis, the one that it copies."""
    n: Any = size_of(extent)
    i: Any = Tracer(builder().iota([before + extent + after]))
    i = i - size_of(before)
    if mode not in ("edge", "wrap", "reflect", "symmetric"):
        raise ValueError("the mode must be constant, edge, wrap, reflect or symmetric")
    if n == 0:
        raise ValueError("an empty axis can be padded only with a constant")
    if mode == "edge" or n == 1:
        return np.clip(i, 0, n - 1)
    if mode == "wrap":
        return i % n
    period = 2 * n - (2 if mode == "reflect" else 0)
    return np.minimum(i % period, period - (mode == "symmetric") - i % period)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    result = a.copy()
    for by, at in np.broadcast(shift, axis):
        n = result.shape[at]
        cut = -int(by) if abs(int(by)) <= n else n and -int(by) % n
        parts = [along(result, at, slice(cut, None)), along(result, at, slice(cut))]
        result = Tracer(conform(_concatenate(parts, at).value, a.place.shape))
    return result


def _stretch(x: Tracer, axis: int, count: Any, inner: bool) -> Tracer:
    """`count` copies of each element along `axis` if `inner`, else of the whole axis."""
    b, shape, (n,) = builder(), x.place.shape, checked_shape([count])
    at = axis + inner
    wide = b.broadcast(
        x.value, (*shape[:at], n, *shape[at:]), [i + (i >= at) for i in range(x.ndim)]
    )
    return Tracer(b.reshape(wide, (*shape[:axis], shape[axis] * n, *shape[axis + 1 :])))


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    x, at = with_axis(a, axis)
    if np.iterable(repeats):
        return along(x, at, np.repeat(np.arange(int(x.shape[at])), np.asarray(repeats)))
    return _stretch(x, at, repeats, inner=True)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Tracer:
    counts = as_shape(reps)
    x = _at_least(len(counts), A)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _stretch(x, axis, size_of(count), inner=False)
    return Tracer(x.value)


def _triangle(op: str, m: Tracer, k: Any = 0) -> Tracer:
    b = builder()
    x = m.value if m.ndim > 1 else b.broadcast_to(m.value, m.place.shape * 2)
    row, column = (b.iota(shape_of(x)[-2:], axis) for axis in (0, 1))
    return Tracer(b.map("where", b.map(op, column, b.map("add", row, as_value(k, I64))), x, 0))


@implements(np.diagonal)
def diagonal(
    a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1, *, writable: bool = False
) -> Any:
    x = _moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    rows, columns = x.place.shape[-2:]
    return Tracer(x.place.diagonal(rows if is_less(rows, columns + 1) else columns, writable))


IMPLEMENTATIONS.update(
    {
        np.shape: lambda a: as_tracer(a).shape,
        np.ndim: lambda a: as_tracer(a).ndim,
        np.size: lambda a, axis=None: as_tracer(a).size if axis is None else a.shape[axis],
        np.matrix_transpose: lambda x: _swapaxes(x, -1, -2),
        np.atleast_1d: for_each(functools.partial(_at_least, 1)),
        np.atleast_2d: for_each(functools.partial(_at_least, 2)),
        np.flipud: functools.partial(_flip, axis=0),
        np.fliplr: functools.partial(_flip, axis=1),
        np.split: functools.partial(_split, True),
        np.array_split: functools.partial(_split, False),
        np.vsplit: functools.partial(_split, True, axis=0),
        np.hsplit: lambda ary, sections: _split(True, ary, sections, min(ary.ndim - 1, 1)),
        np.vstack: lambda tup: _concatenate([_at_least(2, x) for x in tup]),
        np.append: lambda arr, values, axis=None: _concatenate([arr, values], axis),
        np.triu: functools.partial(_triangle, "ge"),
        np.tril: functools.partial(_triangle, "le"),
        np.trace: lambda a, *args, **options: diagonal(a, *args, **options).sum(-1),
    }
)

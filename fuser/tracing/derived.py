"""NumPy functions that are a few calls of others.

`np.where` gives an array of rank 0 where most functions give a scalar, so `[()]` converts its
result. The difference shows: `+=` updates only an array in place, and as an index only a scalar
gives a view.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuser.dialects.index import const
from fuser.tracing.creation import arange, full
from fuser.tracing.elementwise import apply
from fuser.tracing.numbers import as_expr
from fuser.tracing.promotion import as_float, as_operand, as_tracer
from fuser.tracing.session import current
from fuser.tracing.shapes import along, for_each
from fuser.tracing.stand_in import IMPLEMENTATIONS, implements
from fuser.tracing.tracer import Tracer


def _array(x: Any) -> Any:
    """`as_tracer`, typed so that the type checker lets NumPy's functions take the result."""
    return as_tracer(x)


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    angle = math.pi * (_array(x) * 1.0)
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]


@implements(np.modf)
def _modf(x: Any) -> Any:
    x = Tracer(as_float(x))
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole


@implements(np.ldexp)
def _ldexp(x: Any, exponent: Any) -> Any:
    """It scales in three steps, since the power of two may overflow where the product does not."""
    x, rest = Tracer(as_float(x)), np.clip(_array(exponent).astype(np.int64), -3000, 3000)
    result = x.astype(np.float64)
    for steps in (3, 2, 1):
        result, rest = result * np.exp2(rest // steps), rest - rest // steps
    return result.astype(x.dtype)


@implements(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    found = (_array(element)[..., None] == _array(test_elements).ravel()).any(-1)
    return ~found if invert else found


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """A binary search, which finds one bit of each result in each step. A NaN sorts last."""
    table, x = _array(a), _array(v)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError("it takes a sorted vector, and the side 'left' or 'right'")
    count: Any = full(x.shape, 0, np.int64)
    for bit in reversed(range(len(table).bit_length())):
        probe = count + (1 << bit)
        entry = table[np.minimum(probe, len(table)) - 1]
        if side == "left":
            passes = (entry < x) | (np.isnan(x) & ~np.isnan(entry))
        else:
            passes = (entry <= x) | np.isnan(x)
        count = np.where((probe <= len(table)) & passes, probe, count)
    return count[()]


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = _array(bins), "left" if right else "right"
    falling = len(edges) - _searchsorted(edges[::-1], x, side)
    return np.where(edges[0] > edges[-1], falling, _searchsorted(edges, x, side))[()]


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, xs, ys = (_array(v).astype(np.float64) for v in (x, xp, fp))
    i = np.clip(_searchsorted(xs, at, "right") - 1, 0, max(len(xs) - 2, 0))
    j = np.minimum(i + 1, len(xs) - 1)
    slope = (ys[j] - ys[i]) / (xs[j] - xs[i])
    inside = slope * (at - xs[i]) + ys[i]
    inside = np.where(np.isnan(inside), slope * (at - xs[j]) + ys[j], inside)  # An end is infinite.
    is_level = np.isnan(inside) & (ys[i] == ys[j]) & ~np.isnan(at)
    inside = np.where(is_level | (at == xs[i]), ys[i], inside)
    inside = np.where(at == xs[-1], ys[-1], inside)
    inside = np.where(at > xs[-1], ys[-1] if right is None else right, inside)
    return np.where(at < xs[0], ys[0] if left is None else left, inside)[()]


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = _array(a)
    edge = [1 if i == normalize_axis_index(axis, x.ndim) else m for i, m in enumerate(x.shape)]
    parts = [_array(part) for part in (prepend, x, append) if part is not None]
    x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x if n else a


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    x, taps = _array(a), _array(v)
    if x.ndim != 1 or taps.ndim != 1 or mode not in ("full", "same", "valid"):
        raise ValueError("it takes two vectors, and the mode full, same or valid")
    x, taps = (taps, x) if taps.size > x.size else (x, taps)
    n = len(taps)
    widths: Any = {"full": n - 1, "same": (n // 2, (n - 1) // 2), "valid": 0}[mode]
    windows = _sliding_windows(np.pad(x, widths), n)
    if mode == "valid" or taps.place.dtype.kind != "f":
        return windows @ taps[::-1]
    is_inside = _sliding_windows(np.pad(np.ones_like(x, bool), widths), n)  # No padding meets inf.
    dtype = np.result_type(x, taps)
    wide = np.float32 if dtype.itemsize < 4 else dtype
    terms = np.where(is_inside, windows.astype(wide) * taps[::-1].astype(wide), 0)
    return terms.sum(-1).astype(dtype)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    """NumPy slides the shorter vector, which decides where "same" is cut."""
    x, taps = _array(a), _array(v)
    if taps.size > x.size:
        return _correlate(taps, x, mode)[::-1]
    return _convolve(x, np.flip(taps), mode)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights, widths = np.moveaxis(_array(y), axis, -1), dx
    if x is not None:
        places = _array(x)
        widths = np.diff(places if places.ndim == 1 else np.moveaxis(places, axis, -1))
    elif np.ndim(dx):
        raise ValueError("dx is one number; give uneven places as x")
    return (widths * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    flat, extents = _array(indices), shape if isinstance(shape, tuple | list) else [shape]
    if flat.dtype.kind not in "iub":
        raise TypeError("the indices must be integers")
    flat = flat.astype(np.int64)
    current().check_index(flat.value, as_expr(math.prod(extents)), wraps=False)
    return tuple(flat // math.prod(extents[at + 1 :]) % n for at, n in enumerate(extents))


def _centred(direction: int, x: Any, axes: Any = None) -> Any:
    """Rolls each axis by half of its length."""
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim, None, True)
    return np.roll(x, [direction * (int(x.shape[axis]) // 2) for axis in axes], axes)


def _indices_from(function: Any, arr: Any, *args: Any, **options: Any) -> Any:
    """These need only the shape, so NumPy computes them on a constant of that shape."""
    return function(np.broadcast_to(0, tuple(map(int, arr.shape))), *args, **options)


@implements(np.cross)
def _cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    x, y = (np.moveaxis(_array(v), axis, -1) for v in (a, b))
    if x.shape[-1] != 3 or y.shape[-1] != 3:
        raise ValueError("it takes vectors of 3 elements")
    turns = (1, 2), (2, 0), (0, 1)
    return np.stack([x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in turns], axis)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda y, c: y * x + c, _array(p), np.zeros_like(_array(x)))


@implements(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    index, choices = _array(a), list(choices)
    current().check_index(index.value, const(len(choices)), wraps=False)
    return np.select([index == i for i in range(len(choices))], choices, False)[()]


@implements(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    source = as_operand(values)
    if isinstance(source, Tracer) and source.ndim and source.shape != a.shape:
        raise ValueError("the values must be one number, or have the array's shape")
    casting: Any = "same_kind" if isinstance(source, Tracer) else "unsafe"
    np.copyto(a, source, casting, where=_array(mask).reshape(a.shape))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise ValueError("only a matrix's diagonal can be filled")
    source, square = _array(val), a[: a.shape[1]]
    if source.ndim:  # The values repeat as often as they are needed.
        source = source.ravel()[arange(len(square)) % source.size][:, None]
    np.copyto(square, source, "unsafe", where=arange(len(square))[:, None] == arange(a.shape[1]))


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("it takes a vector or a matrix")
    if v.ndim == 2:
        return v.diagonal(k)
    i = arange(v.shape[0])
    square = np.where(i[:, None] == i, v, v.dtype.type(0))
    return np.pad(square, ((max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))))


@implements(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, second), first, second)
    return m


def _atleast_3d(a: Any) -> Any:
    x = np.atleast_2d(_array(a))
    return x[..., None] if x.ndim == 2 else x


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("the indexing must be 'xy' or 'ij'")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        _array(x).reshape([-1 if i == axis else 1 for i in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    return tuple(x.copy() for x in (lines if sparse else np.broadcast_arrays(*lines)))


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    place = x.place
    for at, width in zip(axes, np.atleast_1d(window_shape).tolist(), strict=True):
        if not 0 < width <= Tracer(place).shape[at]:
            raise ValueError(f"a window of {width} does not fit axis {at}")
        place = place.windows(at, width)
    return Tracer(place)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(_array(a).ndim, _array(b).ndim)
    x, y = (v.reshape((1,) * (rank - v.ndim) + v.shape) for v in map(_array, (a, b)))
    pairs = np.expand_dims(x, tuple(range(1, 2 * rank, 2)))
    pairs = pairs * np.expand_dims(y, tuple(range(0, 2 * rank, 2)))
    return pairs.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])[()]


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    if axis is None and x.ndim > 1:
        raise ValueError("an array of several axes needs `axis=`")
    result = ufunc.accumulate(np.atleast_1d(x), axis or 0, dtype)
    at = normalize_axis_index(axis or 0, result.ndim)
    widths = [(int(include_initial and i == at), 0) for i in range(result.ndim)]
    return np.pad(result, widths, constant_values=ufunc.identity)


def _replacing_nan(name: str, filler: float, a: Any, *args: Any, **options: Any) -> Any:
    x = np.where(np.isnan(a), filler, a) if a.place.dtype.kind == "f" else a
    return getattr(x, name)(*args, **options)


def _skipping_nan(name: str, a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
    return getattr(a, name)(*args, where=~np.isnan(a) & where, **options)


IMPLEMENTATIONS.update(
    {
        np.allclose: lambda *args, **options: np.isclose(*args, **options).all(),
        np.array_equal: lambda a, b: np.shape(a) == np.shape(b) and np.equal(a, b).all(),
        np.iscomplexobj: lambda x: False,
        np.isrealobj: lambda x: True,
        np.fft.fftshift: functools.partial(_centred, 1),
        np.fft.ifftshift: functools.partial(_centred, -1),
        np.diag_indices_from: functools.partial(_indices_from, np.diag_indices_from),
        np.tril_indices_from: functools.partial(_indices_from, np.tril_indices_from),
        np.triu_indices_from: functools.partial(_indices_from, np.triu_indices_from),
        np.atleast_3d: for_each(_atleast_3d),
        np.dstack: lambda tup: np.concatenate([_atleast_3d(x) for x in tup], 2),
        np.unstack: lambda x, *, axis=0: tuple(along(x, axis, i) for i in range(x.shape[axis])),
        np.cumulative_sum: functools.partial(_cumulative, np.add),
        np.cumulative_prod: functools.partial(_cumulative, np.multiply),
        np.nansum: functools.partial(_replacing_nan, "sum", 0),
        np.nanprod: functools.partial(_replacing_nan, "prod", 1),
        np.nancumsum: functools.partial(_replacing_nan, "cumsum", 0),
        np.nancumprod: functools.partial(_replacing_nan, "cumprod", 1),
        np.nanargmax: functools.partial(_replacing_nan, "argmax", -math.inf),
        np.nanargmin: functools.partial(_replacing_nan, "argmin", math.inf),
        np.nanmean: functools.partial(_skipping_nan, "mean"),
        np.nanvar: functools.partial(_skipping_nan, "var"),
        np.nanstd: functools.partial(_skipping_nan, "std"),
        np.nanmax: lambda a, axis=None, **options: np.fmax.reduce(a, axis, **options),
        np.nanmin: lambda a, axis=None, **options: np.fmin.reduce(a, axis, **options),
        np.ptp: lambda a, axis=None, **options: a.max(axis, **options) - a.min(axis, **options),
        np.count_nonzero: lambda a, axis=None, **options: a.astype(bool).sum(axis, **options),
    }
)


def _special(op: str, x: Any) -> Any:
    return Tracer(apply(op, x.value))


@implements("scipy.special.xlogy")
def _xlogy(x: Any, y: Any) -> Any:
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))[()]


@implements("scipy.special.ndtr")
def _ndtr(x: Any) -> Any:
    return _special("erfc", x * -math.sqrt(0.5)) / 2


# SciPy's ufuncs are known by their names, so that it need not be installed.
_SPECIAL = {
    "erf": "erf",
    "erfc": "erfc",
    "erfinv": "erfinv",
    "expit": "sigmoid",
    "gammaln": "lgamma",
}
for _name, _op in _SPECIAL.items():
    IMPLEMENTATIONS[f"scipy.special.{_name}"] = functools.partial(_special, _op)

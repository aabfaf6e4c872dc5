"""Quantiles, covariances, differences and histograms, in terms of other NumPy functions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuser.tracing.numbers import known
from fuser.tracing.ordering import count_into
from fuser.tracing.promotion import as_tracer
from fuser.tracing.shapes import along
from fuser.tracing.stand_in import implements
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves, map_leaves


def _floats(x: Any, dtype: Any = None) -> Any:
    array: Any = as_tracer(x)
    return array.astype(dtype or (array.dtype if array.place.dtype.kind == "f" else np.float64))


def _sorted(x: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """The array with the given axes merged into its first and sorted, and those axes."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    rest = [extent for at, extent in enumerate(x.shape) if at not in axes]
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*rest, -1)
    return np.moveaxis(np.sort(rows), -1, 0), axes


def _or_nan(result: Any, ordered: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    """`result`, or NaN where the sorted elements hold one, which then comes last."""
    result = np.where(np.isnan(ordered[-1]), ordered[-1], result)
    added = [axis + result.ndim - ordered.ndim + 1 for axis in axes]
    return np.expand_dims(result, added) if keepdims else result[()]


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    ordered, axes = _sorted(_floats(a), axis)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    return _or_nan(middle.mean(0), ordered, axes, keepdims)


def _known_fractions(q: Any) -> Any:
    if any(isinstance(x, Tracer) and x.pin is None for x in leaves(q)):
        raise TypeError("the fractions must be known while tracing; pass them as Python numbers")
    return map_leaves(known, q)


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """It interpolates linearly, at fractions that must be known while tracing."""
    (ordered, axes), fractions = _sorted(as_tracer(a), axis), np.asarray(q := _known_fractions(q))
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError("a quantile is from 0 to 1")
    places = np.asarray(fractions * (len(ordered) - 1))
    if places.dtype.kind != "f":  # An integer picks an element, which keeps its dtype.
        return _or_nan(ordered[places], ordered, axes, keepdims)
    below = np.floor(places).astype(np.int64)
    low, high = ordered[below], ordered[np.minimum(below + 1, len(ordered) - 1)]
    weight: Any = (places - np.floor(places))[(..., *[None] * (ordered.ndim - 1))]
    weight = weight.item() if type(q) is float else weight
    gap = high - low
    between = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
    return _or_nan(between, ordered, axes, keepdims)


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    fractions = q / 100 if type(q := _known_fractions(q)) in (int, float) else np.divide(q, 100)
    return _quantile(a, fractions, axis, keepdims=keepdims)


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    parts = [_floats(x, np.float64) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("an operand has more than two axes")
    x = np.concatenate([np.atleast_2d(x if rowvar else x.T) for x in parts])
    centred, lost = x - x.mean(1, keepdims=True), (not bias) if ddof is None else ddof
    return np.squeeze(centred @ centred.T / max(x.shape[1] - lost, 0))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = _cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diag(c))
    return np.clip(c / deviations[:, None] / deviations, -1, 1)


@implements(np.gradient)
def _gradient(f: Any, *spacing: Any, axis: Any = None) -> Any:
    x = _floats(f)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    steps = spacing * len(axes) if len(spacing) == 1 else spacing or (1.0,) * len(axes)
    if len(steps) != len(axes) or any(map(np.ndim, steps)) or any(x.shape[a] < 2 for a in axes):
        raise ValueError("it needs one spacing for each axis, and two elements along it")

    def slope(at: int, later: slice, earlier: slice, distance: Any) -> Any:
        return (along(x, at, later) - along(x, at, earlier)) / distance

    results = [
        np.concatenate([
            slope(at, slice(1, 2), slice(1), step),
            slope(at, slice(2, None), slice(-2), 2 * step),
            slope(at, slice(-1, None), slice(-2, -1), step),
        ], at).astype(x.dtype)
        for at, step in zip(axes, steps, strict=True)
    ]  # fmt: skip
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x: Any = as_tracer(a).ravel()
    if isinstance(bins, str):
        raise TypeError(f"the number of bins by '{bins}' would depend on the data; give a number")
    edges: Any = as_tracer(bins) if np.ndim(bins) else _even_edges(x, operator.index(bins), range)
    count = len(edges) - 1
    places = np.where(x == edges[-1], count, np.searchsorted(edges, x, "right"))
    amounts = None if weights is None else as_tracer(weights).ravel()
    totals = count_into(places, amounts, count + 2)[1:-1]  # The outer two take what lies outside.
    totals = totals if amounts is None else totals.astype(amounts.dtype)
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals, edges


def _even_edges(x: Any, count: int, limits: Any) -> Any:
    """An element on an edge must land where NumPy puts it, so NumPy computes the edges it can."""
    if limits is not None and not any(isinstance(end, Tracer) for end in limits):
        sample = np.zeros(0, x.dtype if x.dtype.kind in "iuf" else np.float32)
        return as_tracer(np.histogram_bin_edges(sample, count, tuple(map(known, limits))))
    dtype = _floats(x).dtype
    low, high = (_floats(end, dtype) for end in ((x.min(), x.max()) if limits is None else limits))
    low, high = np.where(low == high, low - 0.5, low), np.where(low == high, high + 0.5, high)
    return np.append(np.arange(count, dtype=dtype) * ((high - low) / count) + low, high)

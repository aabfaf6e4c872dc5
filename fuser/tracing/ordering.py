"""Sorting, top-k, scans by any combiner, and counting into bins."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from xdsl.ir import SSAValue

from fuser.dialects.index import const
from fuser.dialects.tensor import combiners, selection
from fuser.dialects.tensor.builder import shape_of
from fuser.tracing import creation
from fuser.tracing.numbers import known
from fuser.tracing.promotion import as_tracer
from fuser.tracing.session import broadcast, broadcast_shapes, builder, conform, current, pin
from fuser.tracing.shapes import with_axis
from fuser.tracing.stand_in import implements
from fuser.tracing.tracer import Tracer

_KINDS = {None: False, "quicksort": False, "heapsort": False, "mergesort": True, "stable": True}
"""Whether each `kind` of NumPy's sorts is stable."""
_NO_BIN = (
    "np.bincount met a value that is negative, or not below minlength; raise minlength, or pass "
    "check_indices=False to jit to leave such values out"
)


def sortable(a: Any, axis: int | None) -> tuple[SSAValue, int]:
    """The value to sort and its axis. That axis's length becomes a constant of the trace.

    A sorting network is made for one length.
    """
    x, at = with_axis(a, axis)
    shape = list(x.place.shape)
    shape[at] = const(pin(shape[at]))
    return conform(x.value, shape), at


def _is_stable(kind: str | None, stable: bool | None) -> bool:
    if kind not in _KINDS or (kind is not None and stable is not None):
        raise ValueError("give `stable`, or a `kind` of quicksort, heapsort, mergesort or stable")
    return bool(stable) or _KINDS[kind]


@implements(np.sort)
def _sort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tracer:
    b, (x, at) = builder(), sortable(a, axis)
    if _is_stable(kind, stable) and as_tracer(a).place.dtype.kind == "f":
        return Tracer(selection.take(b, x, selection.argsort(b, x, at), at))
    return Tracer(selection.sort_values(b, x, at))


@implements(np.argsort)
def _argsort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> Tracer:
    _is_stable(kind, stable)
    return Tracer(selection.argsort(builder(), *sortable(a, axis if np.ndim(a) else None)))


def top_k(x: Any, k: Any, axis: int = -1, largest: bool = True) -> tuple[Tracer, Tracer]:
    b, (value, axis), count = builder(), sortable(x, axis), operator.index(known(k))
    if count not in range((length := shape_of(value)[axis].hi) + 1):
        raise ValueError(f"k is {count}, and the axis has {length} elements")
    places = selection.head(b, selection.argsort(b, value, axis, largest, count), axis, count)
    return Tracer(selection.take(b, value, places, axis)), Tracer(places)


def associative_scan(combine: Callable[[Any, Any], Any], elements: Any, axis: int) -> Any:
    if not callable(combine):
        raise TypeError("its first argument is the function that combines two elements")
    if isinstance(elements, dict):
        raise TypeError("the elements are an array or a tuple of arrays, not a dict")
    is_tuple = isinstance(elements, tuple | list)
    parts = [as_tracer(x).value for x in (elements if is_tuple else [elements])]
    if not parts:
        raise ValueError("it needs at least one array")
    shape = broadcast_shapes(*map(shape_of, parts))

    def packed(values: Sequence[SSAValue]) -> Any:
        pack = getattr(elements, "_make", tuple) if is_tuple else next  # Named tuples stay so.
        return pack(map(Tracer, values))

    def on_values(earlier: Sequence[SSAValue], later: Sequence[SSAValue]) -> list[SSAValue]:
        result = combine(packed(earlier), packed(later))
        given = result if isinstance(result, tuple | list) else [] if result is None else [result]
        if len(given) != len(parts):
            raise TypeError(f"the combiner must return {len(parts)} array(s), not {len(given)}")
        return [as_tracer(x).value for x in given]

    at = normalize_axis_index(operator.index(known(axis)), len(shape))
    spread = [broadcast(x, shape) for x in parts]
    return packed(combiners.associative_scan(builder(), on_values, spread, at))


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """NumPy's result would grow to hold the largest value. This one cannot, so each call checks."""
    bins = as_tracer(x)
    if bins.ndim != 1 or bins.dtype.kind not in "iub":
        raise TypeError("it counts a vector of integers")
    if not minlength > 0:
        raise ValueError(
            "its length would depend on the data; give the number of bins as minlength"
        )
    if weights is not None and np.shape(weights) != bins.shape:
        raise ValueError(f"the weights have shape {np.shape(weights)}, and the values {bins.shape}")
    low, high = bins.place.dtype.limits
    may_miss = low < 0 or high >= minlength
    bins = bins.astype(np.int64)
    if may_miss and current().checks_indices is not False:
        current().require(((bins >= 0) & (bins < minlength)).value, _NO_BIN)
    return count_into(np.where(bins < 0, minlength, bins), weights, minlength)


def count_into(bins: Any, weights: Any, length: Any) -> Any:
    """The total weight of each of `length` bins. An index from `length` up counts for none."""
    counts = creation.full(length, 0, np.int64 if weights is None else np.float64)
    np.add.at(counts, bins, 1 if weights is None else weights)
    return counts

"""New arrays. NumPy hands these calls over when they name a traced array, or have `like=` one."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from fuser.dialects.dtypes import F64, I64
from fuser.dialects.index import ceildiv
from fuser.tracing.elementwise import fit
from fuser.tracing.numbers import as_expr, checked_shape
from fuser.tracing.promotion import as_operand, as_tracer, as_value, dtype_from
from fuser.tracing.session import as_extent, builder
from fuser.tracing.stand_in import IMPLEMENTATIONS, implements
from fuser.tracing.storage import Storage
from fuser.tracing.tracer import Tracer

_COPY_MODES = {"ALWAYS": True, "IF_NEEDED": None, "NEVER": False}
"""What the members of NumPy's enumeration for `copy=` mean. SciPy passes those."""


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None
) -> Any:
    target = as_tracer(fill_value).place.dtype if dtype is None else dtype_from(dtype)
    if isinstance(fill_value, float) and target.kind in "iu":
        fill_value = as_tracer(fill_value)
    return Tracer(Storage(fit(fill_value, target, checked_shape(shape)))).copy(order)


@implements(np.full_like)
def _full_like(
    a: Tracer, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Any:
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype).copy(order)


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Any:
    return full(shape, value, F64.numpy if dtype is None else dtype, order)


def _filled_like(value: int, a: Tracer, *args: Any, **options: Any) -> Any:
    return _full_like(a, value, *args, **options)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(x, int | np.integer) for x in (start, stop, step)):
        return as_tracer(np.arange(float(start), float(stop), float(step), dtype=dtype))
    by, span = int(step), as_expr(stop) - as_expr(start)
    if by == 0:
        raise ValueError("the step cannot be zero")
    values: Any = Tracer(builder().iota([as_extent(ceildiv(span if by > 0 else -span, abs(by)))]))
    values = values if by == 1 else values * by
    values = values if as_expr(start) == 0 else values + start
    return values.astype(I64.numpy if dtype is None else dtype)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> Any:
    """This is reached only if an end is data. Otherwise NumPy computes the samples itself."""
    start, stop, count = as_operand(start), as_operand(stop), operator.index(num)
    if count < 0:
        raise ValueError("the number of samples cannot be negative")
    dtype = np.result_type(start, stop, 1.0)
    ends: list[Any] = [Tracer(as_value(end, dtype_from(dtype))) for end in (start, stop)]
    first, last = ends
    step = (last - first) / max(count - endpoint, 1)
    places = arange(count).reshape((count,) + (1,) * step.ndim)
    samples = places.astype(dtype) * step + first
    return np.where(places == count - 1, last, samples) if endpoint and count > 1 else samples


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    x = as_tracer(a)
    copy = _COPY_MODES.get(getattr(copy, "name", ""), copy)
    result = x.astype(x.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    if copy is False and result is not x:
        raise ValueError("it needs a copy, which copy=False forbids")
    return result


@implements(np.array)
def _array(
    a: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    x = _asarray(a, dtype, order, copy=copy)
    x = x.copy() if x.is_scalar else x
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


IMPLEMENTATIONS.update(
    {
        np.ascontiguousarray: lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1),
        np.zeros: functools.partial(_filled, 0),
        np.empty: functools.partial(_filled, 0),
        np.ones: functools.partial(_filled, 1),
        np.zeros_like: functools.partial(_filled_like, 0),
        np.empty_like: functools.partial(_filled_like, 0),
        np.ones_like: functools.partial(_filled_like, 1),
    }
)

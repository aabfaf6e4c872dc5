"""Reductions and scans. Narrow floats accumulate in float32 and are rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, F64, I64, U64, DType
from fuser.dialects.index import Const, Expr, product
from fuser.dialects.reducers import REDUCERS, identity_of
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.types import dtype_of
from fuser.tracing.elementwise import apply, copyto
from fuser.tracing.ordering import associative_scan
from fuser.tracing.promotion import (
    as_tracer,
    as_value,
    common_dtype,
    dtype_from,
    loop_dtypes,
    widen,
)
from fuser.tracing.session import broadcast, builder, is_equal
from fuser.tracing.shapes import with_axis
from fuser.tracing.stand_in import IMPLEMENTATIONS, implements
from fuser.tracing.tracer import Tracer

_REDUCERS: dict[np.ufunc, str] = {
    np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min",
    np.logical_or: "max", np.logical_and: "min",
}  # fmt: skip
_ASSOCIATIVE = (
    np.logaddexp, np.logaddexp2, np.fmax, np.fmin, np.logical_xor,
    np.bitwise_and, np.bitwise_or, np.bitwise_xor,
)  # fmt: skip
"""These have no reducer, but can be the combiner of a scan."""


def _axes(x: Tracer, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _count(x: Tracer, axes: Sequence[int]) -> Expr:
    return product(x.place.shape[axis] for axis in axes)


def _chosen(x: Tracer, axes: Sequence[int], where: Any, dtype: DType) -> SSAValue:
    """How many elements a reduction takes."""
    if where is not True:
        mask = Tracer(broadcast(as_value(where, BOOL), x.place.shape))
        return as_value(_reduce(np.add, mask, axes), dtype)
    b, size = builder(), _count(x, axes)
    return b.constant(int(size), dtype) if isinstance(size, Const) else b.cast(b.size(size), dtype)


def _finish(value: SSAValue, dtype: DType, x: Tracer, axes: Sequence[int], keep: bool) -> Tracer:
    b = builder()
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.place.shape)]
    return Tracer(b.reshape(b.cast(value, dtype), kept if keep else shape_of(value)))


def _accumulator(ufunc: np.ufunc, x: Tracer, dtype: Any) -> tuple[str, DType]:
    """The reducer that `ufunc` stands for, and the dtype of its result."""
    if ufunc not in _REDUCERS:
        names = ", ".join(known.__name__ for known in _REDUCERS)
        raise TypeError(f"in this form, only these ufuncs can be traced: {names}")
    natural = x.place.dtype
    if ufunc in (np.logical_or, np.logical_and):
        natural = BOOL
    elif ufunc in (np.add, np.multiply):
        natural = {"b": I64, "i": I64, "u": U64}.get(natural.kind, natural)
    return _REDUCERS[ufunc], natural if dtype is None else dtype_from(dtype)


def _dtype_for(out: Any, x: Tracer) -> Any:
    """A sum or a product that is given `out` is computed in a type that holds both."""
    target = out[0] if isinstance(out, tuple) else out
    return None if target is None else common_dtype(as_tracer(target), x).numpy


def _store(result: Tracer, out: Any) -> Any:
    target = out[0] if isinstance(out, tuple) else out
    if target is None:
        return result
    copyto(target, result, "unsafe")
    return target


def _extreme_of_numbers(ufunc: np.ufunc, x: Any, axis: Any, keepdims: bool) -> Any:
    """The maximum or minimum that skips NaN. It is NaN only where all elements are."""
    if x.place.dtype.kind != "f":
        return ufunc.reduce(x, axis, keepdims=keepdims)
    worst = identity_of(_REDUCERS[ufunc], x.place.dtype)
    best = ufunc.reduce(np.where(np.isnan(x), worst, x), axis, keepdims=keepdims)
    return np.where(np.isnan(x).all(axis, keepdims=keepdims), math.nan, best)[()]


def _log_sum_exp(x: Tracer, axis: Any, keepdims: bool) -> Tracer:
    result, axes = loop_dtypes(np.exp, [x], None)[0], _axes(x, axis)
    top, total = builder().reduce("max_sum_exp", _floats(x, result), axes)
    value = apply("where", apply("isinf", top), top, apply("add", top, apply("log", total)))
    return _finish(value, result, x, axes, keepdims)


_COMPOSED: dict[np.ufunc, Callable[[Any, Any, bool], Any]] = {
    np.fmax: functools.partial(_extreme_of_numbers, np.maximum),
    np.fmin: functools.partial(_extreme_of_numbers, np.minimum),
    np.logaddexp: _log_sum_exp,
    np.logical_xor: lambda x, axis, keep: np.count_nonzero(x, axis, keepdims=keep) % 2 == 1,
}


@implements("reduce")
def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = as_tracer(a)
    if dtype is None and ufunc in (np.add, np.multiply):
        dtype = _dtype_for(out, x)
    if ufunc in _COMPOSED and dtype is None and initial is None and where is True:
        return _store(_COMPOSED[ufunc](x, axis, keepdims), out)
    (reducer, result), axes = _accumulator(ufunc, x, dtype), _axes(x, axis)
    op, value = REDUCERS[reducer].folds[0], widen(as_value(x, result))
    lacks_identity = ufunc.identity is None and initial is None
    if lacks_identity and (where is not True or is_equal(_count(x, axes), 0)):
        raise ValueError("it has no identity, and may get no elements; give it `initial=`")
    if where is not True:
        mask = broadcast(as_value(where, BOOL), x.place.shape)
        value = apply("where", mask, value, identity_of(op, dtype_of(value)))
    if axes:
        value = builder().reduce(reducer, value, axes)[0]
    if initial is not None:
        value = apply(op, value, widen(as_value(initial, result)))
    return _store(_finish(value, result, x, axes, keepdims), out)


@implements("accumulate")
def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    x, at = with_axis(a, axis)
    if ufunc in _ASSOCIATIVE:
        return _store(_scan_by(ufunc, x if dtype is None else x.astype(dtype), at), out)
    dtype = _dtype_for(out, x) if dtype is None and ufunc in (np.add, np.multiply) else dtype
    b, (reducer, result) = builder(), _accumulator(ufunc, x, dtype)
    value = b.scan(reducer, widen(as_value(x, result)), at)
    return _store(Tracer(b.cast(value, result)), out)


def _scan_by(ufunc: np.ufunc, x: Tracer, axis: int) -> Tracer:
    result = BOOL if ufunc is np.logical_xor else loop_dtypes(ufunc, [x, x], None)[0]
    running = associative_scan(ufunc, Tracer(widen(as_value(x, result))), axis)
    return Tracer(as_value(running, result))


def _total(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return _reduce(ufunc, a, axis, *args, **options)


def _extreme(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    """As `_total`, for the functions that have no `dtype` parameter."""
    return _reduce(ufunc, a, axis, None, *args, **options)


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _accumulate(ufunc, a, axis, dtype, out)


def _float_dtype(x: Tracer, dtype: Any) -> DType:
    natural = x.place.dtype if x.place.dtype.kind == "f" else F64
    return natural if dtype is None else dtype_from(dtype)


def _floats(x: Tracer, result: DType) -> SSAValue:
    value = widen(as_value(x, result))
    return value if result.kind == "f" else builder().cast(value, F64)


@implements(np.mean)
def _mean(
    a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Tracer:
    result, axes = _float_dtype(a, dtype), _axes(a, axis)
    total = _reduce(np.add, Tracer(_floats(a, result)), axes, where=where).value
    count = _chosen(a, axes, where, dtype_of(total))
    return _finish(apply("div", total, count), result, a, axes, keepdims)


def _spread(
    root: bool,
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
    where: Any = True,
) -> Tracer:
    result, axes = _float_dtype(a, dtype), _axes(a, axis)
    x: Any = Tracer(_floats(a, result))
    if where is True:
        squares = builder().reduce("mean_var", x.value, axes)[2]
    else:
        squares = np.square(x - x.mean(axes, keepdims=True, where=where))
        squares = _reduce(np.add, squares, axes, where=where).value
    wide, lost = dtype_of(squares), ddof if correction is None else correction
    freedom = apply("max", apply("sub", _chosen(a, axes, where, wide), as_value(lost, wide)), 0)
    variance = apply("div", squares, freedom)
    return _finish(apply("sqrt", variance) if root else variance, result, a, axes, keepdims)


def _position(reducer: str, a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Any:
    axes = _axes(a, axis)
    if is_equal(_count(a, axes), 0):
        raise ValueError("an empty sequence has no extreme")
    return _finish(builder().reduce(reducer, widen(a.value), axes)[1], I64, a, axes, keepdims)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x: Any = as_tracer(a)
    if weights is None:
        average: Any = _mean(x, axis, keepdims=keepdims)
        scale = Tracer(_chosen(x, _axes(x, axis), True, average.place.dtype))
    else:
        w: Any = as_tracer(weights)
        if w.shape != x.shape:
            axes = normalize_axis_tuple(axis, x.ndim)
            w = w.transpose(np.argsort(axes).tolist())
            w = w.reshape([n if at in axes else 1 for at, n in enumerate(x.shape)])
        dtype = common_dtype(x, w, *[F64] * (x.place.dtype.kind != "f")).numpy
        x, w = x.astype(dtype), w.astype(dtype)
        scale = w.sum(axis, keepdims=keepdims)
        average = (x * w).sum(axis, keepdims=keepdims) / scale
    return (average, np.broadcast_to(scale, average.shape).copy()) if returned else average


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if len(_axes(x, axis)) != 1 and ord not in (None, "fro"):
        raise ValueError("of the matrix norms, only Frobenius's can be traced")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    result = _float_dtype(x, None)
    size: Any = Tracer(apply("abs", _floats(x, result)))
    if math.isinf(ord):
        norm = (size.max if ord > 0 else size.min)(axis, keepdims=keepdims)
    elif ord == 0:
        norm = (size != 0).sum(axis, keepdims=keepdims)
    else:
        norm = (size**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return norm.astype(result.numpy)


IMPLEMENTATIONS.update(
    {
        np.sum: functools.partial(_total, np.add),
        np.prod: functools.partial(_total, np.multiply),
        np.max: functools.partial(_extreme, np.maximum),
        np.amax: functools.partial(_extreme, np.maximum),
        np.min: functools.partial(_extreme, np.minimum),
        np.amin: functools.partial(_extreme, np.minimum),
        np.any: functools.partial(_extreme, np.logical_or),
        np.all: functools.partial(_extreme, np.logical_and),
        np.cumsum: functools.partial(_running, np.add),
        np.cumprod: functools.partial(_running, np.multiply),
        np.var: functools.partial(_spread, False),
        np.std: functools.partial(_spread, True),
        np.argmax: functools.partial(_position, "argmax"),
        np.argmin: functools.partial(_position, "argmin"),
    }
)

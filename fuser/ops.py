"""What NumPy lacks, or cannot hand over to a trace. All of it works on NumPy arrays too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from fuser.dialects.dtypes import I64, U64
from fuser.dialects.index import estimate
from fuser.dialects.tensor import composite
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.interpreter import interpret
from fuser.tracing import creation, indexing, ordering, trace
from fuser.tracing.elementwise import apply
from fuser.tracing.masked import Masked
from fuser.tracing.numbers import Number, as_shape, checked_shape
from fuser.tracing.promotion import (
    as_float,
    as_tracer,
    as_value,
    as_word,
    common_dtype,
    dtype_from,
)
from fuser.tracing.session import ACTIVE, builder, conform, spell
from fuser.tracing.stand_in import call, implements
from fuser.tracing.tracer import Tracer

__all__ = [
    "arange", "associative_scan", "erf", "erfc", "erfinv", "full", "grouped_matmul", "lgamma",
    "normal", "rsqrt", "sigmoid", "tag", "take", "take_along_axis", "top_k", "uniform", "zeros",
]  # fmt: skip

_Parameters = ParamSpec("_Parameters")


def _op(build: Callable[_Parameters, Any]) -> Callable[_Parameters, Any]:
    """Outside a trace, the op is traced alone and interpreted: both ways have one definition."""
    implements(build)(build)

    @functools.wraps(build)
    def op(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        def traced_call() -> tuple[Any, bool]:
            result = call(build, f"fuser.ops.{build.__name__}", args, kwargs)
            return result, isinstance(result, Tracer) and result.is_scalar

        if ACTIVE.get() is not None:
            return traced_call()[0]
        traced = trace(traced_call)
        result, is_scalar = traced.rebuild(interpret(traced.module, traced.constants), ())
        return result[()] if is_scalar else result

    return op


def _of_floats(op: str, x: Any) -> Any:
    if isinstance(x, Masked):
        return Masked(_of_floats(op, x.whole), x.mask)
    return Tracer(apply(op, as_float(x)))


@_op
def erf(x: Any) -> Any:
    """The error function."""
    return _of_floats("erf", x)


@_op
def erfc(x: Any) -> Any:
    """`1 - erf(x)`, accurate for large x."""
    return _of_floats("erfc", x)


@_op
def erfinv(x: Any) -> Any:
    """The inverse of `erf`."""
    return _of_floats("erfinv", x)


@_op
def lgamma(x: Any) -> Any:
    """The logarithm of the gamma function's magnitude."""
    return _of_floats("lgamma", x)


@_op
def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return _of_floats("rsqrt", x)


@_op
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _of_floats("sigmoid", x)


def _random(draw: Callable[..., Any], shape: Any, seed: Any, offset: Any, dtype: Any) -> Tracer:
    b, result = builder(), dtype_from(dtype)
    if result.kind != "f":
        raise TypeError(f"it makes floats, not {result.numpy}")
    state = []
    for x in (seed, offset):
        word = as_word(x)
        if word.place.dtype.kind not in "iu":
            raise TypeError(f"a seed and an offset are integers, not {word.dtype}")
        state.append(b.reshape(conform(as_value(word, I64), as_shape([1] * word.ndim)), []))
    return Tracer(draw(b, checked_shape(shape), result, *state))


@_op
def uniform(shape: Any, seed: Any, offset: Any = 0, dtype: Any = np.float32) -> Any:
    """Random floats in [0, 1), which depend only on `seed`, `offset` and their row-major index.

    Each pair of `seed` and `offset` gives an independent array. Either may be an integer array of
    one element, so that a new value needs no new compilation.
    """
    return _random(composite.uniform, shape, seed, offset, dtype)


@_op
def normal(shape: Any, seed: Any, offset: Any = 0, dtype: Any = np.float32) -> Any:
    """Standard normal floats; see `uniform`, whose bits they share."""
    return _random(composite.normal, shape, seed, offset, dtype)


@_op
def take(table: Any, indices: Any, axis: int | None = None) -> Any:
    """`np.take`, also from a closed-over `table`. An index out of range gives 0."""
    return indexing.take(table, as_tracer(indices), axis)


@_op
def take_along_axis(table: Any, indices: Any, axis: int | None = -1) -> Any:
    """`np.take_along_axis`, also from a closed-over `table`. An index out of range gives 0."""
    return indexing.take_along_axis(table, as_tracer(indices), axis)


@_op
def grouped_matmul(x: Any, w: Any, ends: Any) -> Any:
    """For x [M, K] and w [G, K, N]: `x[ends[g - 1] : ends[g]] @ w[g]` for each group g.

    Rows past the last end give 0. Each new number of groups is compiled for.
    """
    left, right, last = map(as_tracer, (x, w, ends))
    if last.place.dtype is U64:  # Kernels read the ends as int64.
        last = as_tracer(np.minimum(last, I64.limits[1]))
    dtype = common_dtype(left, right)
    operands = [as_value(left, dtype), as_value(right, dtype), last.value]
    rows, matrices, groups = shapes = [shape_of(operand) for operand in operands]
    sizes = [tuple(map(estimate, shape)) for shape in shapes]
    if [*map(len, sizes)] != [2, 3, 1] or sizes[1][:2] != (*sizes[2], sizes[0][1]):
        raise ValueError(
            f"it needs shapes [M, K], [G, K, N] and [G], not {', '.join(map(spell, shapes))}"
        )
    if last.dtype.kind not in "iu" or dtype.kind == "b":
        raise TypeError(f"it needs numbers and integer ends, not {dtype.numpy} and {last.dtype}")
    operands[1] = conform(operands[1], (*groups, rows[1], matrices[2]))
    return Tracer(builder().cast(builder().grouped_matmul(*operands), dtype))


@_op
def top_k(x: Any, k: Any) -> Any:
    """The k largest elements along the last axis, largest first, and their indices.

    Of equal elements the first comes first, and NaN is the largest.
    """
    return ordering.top_k(x, k)


@_op
def associative_scan(combine: Callable[[Any, Any], Any], elements: Any, axis: int = 0) -> Any:
    """Element i along `axis` combines the elements 0 to i, by `combine(earlier, later)`.

    `elements` is an array or a tuple of arrays. The combiner is associative and elementwise.
    """
    return ordering.associative_scan(combine, elements, axis)


@_op
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """`np.arange`, which needs no new compilation when a size changes."""
    return creation.arange(start, stop, step, dtype)


@_op
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    """`np.full`, which needs no new compilation when a size changes."""
    return creation.full(shape, fill_value, dtype)


def zeros(shape: Any, dtype: Any = np.float64) -> Any:
    """`np.zeros`, which needs no new compilation when a size changes."""
    return full(shape, 0, np.float64 if dtype is None else dtype)


def tag(value: Any, name: str) -> Any:
    """`value` itself. A manual schedule finds it as the stage `name`."""
    return value if ACTIVE.get() is None else call(tag, "fuser.tag", (value, name), {})


@implements(tag)
def _tag(value: Any, name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"a name is a string, not {name!r}")
    if isinstance(value, Number):  # It is computed on the host, and so is no stage.
        return value
    x = as_tracer(value)
    tagged = Tracer(x.place.tag(name))
    tagged.is_scalar = x.is_scalar
    return tagged

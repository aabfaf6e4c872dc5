"""The ops of `fd.ops` that move, make or reduce elements, as functions of traced operands.

Each function's name, less a trailing underscore, and its parameters' names are nvFuser's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from xdsl.ir import SSAValue

from fuser import ops
from fuser.dialects.dtypes import F32, I64
from fuser.dialects.tensor import selection
from fuser.nvfuser.dtypes import DataType, cast, dtype_of, element, is_scalar, widened
from fuser.tracing import ordering
from fuser.tracing.session import builder, conform
from fuser.tracing.shapes import along
from fuser.tracing.tracer import Tracer

Ints = Sequence[Any]
OPS: dict[str, Callable[..., Any]] = {}


def op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function part of `fd.ops`."""
    OPS[function.__name__.removesuffix("_")] = function
    return function


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def _one_per_axis(arg: Any, **lists: Ints) -> None:
    for name, values in lists.items():
        require(len(values) == arg.ndim, f"{name} has {len(values)} entries for {arg.ndim} axes")


@op
def size(arg: Any, dim: int) -> Any:
    return arg.shape[normalize_axis_index(dim, arg.ndim)]


@op
def shape(arg: Any) -> Any:
    return list(arg.shape)


@op
def reshape(arg: Any, new_shape: Ints) -> Any:
    return np.reshape(arg, tuple(new_shape))


@op
def permute(arg: Any, dims: Ints) -> Any:
    _one_per_axis(arg, dims=dims)
    return np.transpose(arg, dims)


@op
def stride_order(arg: Any, stride_order: Ints) -> Any:
    """The order matters only if this is an output, where the definition applies it."""
    axes_by_stride(stride_order, arg.ndim)
    return arg.copy()


def axes_by_stride(order: Ints, rank: int) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    ranks = normalize_axis_tuple(order or range(rank)[::-1], rank, "stride_order")
    require(len(ranks) == rank, f"stride_order has {len(ranks)} entries for {rank} axes")
    return sorted(range(rank), key=lambda axis: -ranks[axis])


@op
def broadcast(arg: Any, is_broadcast_dim: Sequence[bool]) -> Any:
    added = [axis for axis, is_new in enumerate(is_broadcast_dim) if is_new]
    kept = len(is_broadcast_dim) - len(added)
    require(kept == arg.ndim, f"is_broadcast_dim keeps {kept} axes, and there are {arg.ndim}")
    return np.expand_dims(arg, added)


@op
def expand(arg: Any, shape: Ints) -> Any:
    _one_per_axis(arg, shape=shape)
    extents = [old if new == -1 else new for old, new in zip(arg.shape, shape, strict=True)]
    return np.broadcast_to(arg, extents)


@op
def broadcast_in_dim(arg: Any, shape: Ints, broadcast_dims: Ints) -> Any:
    _one_per_axis(arg, broadcast_dims=broadcast_dims)
    kept = normalize_axis_tuple(broadcast_dims, len(shape), "broadcast_dims")
    require(list(kept) == sorted(kept), "broadcast_dims must increase")
    return expand(broadcast(arg, [axis not in kept for axis in range(len(shape))]), shape)


@op
def squeeze(arg: Any, dims: Ints, squeeze_expanded: bool = False) -> Any:
    for axis in normalize_axis_tuple(dims, arg.ndim) if squeeze_expanded else ():
        arg = along(arg, axis, slice(1))
    return np.squeeze(arg, tuple(dims))


@op
def slice_(
    arg: Any,
    start_indices: Ints,
    end_indices: Ints,
    strides: Ints | None = None,
    manual_normalization: bool = False,
) -> Any:
    """Bounds are always normalised, which changes nothing if the caller has done so."""
    steps = [1] * arg.ndim if strides is None else strides
    _one_per_axis(arg, start_indices=start_indices, end_indices=end_indices, strides=steps)
    require(all(step > 0 for step in steps), "strides must be positive")
    return arg[*map(slice, start_indices, end_indices, steps), ...]


@op
def pad(arg: Any, pad_widths: Ints, value: Any = None) -> Any:
    """Widths come in pairs, for the innermost axis first. A negative one crops."""
    fits = len(pad_widths) % 2 == 0 and len(pad_widths) <= 2 * arg.ndim
    require(fits, f"pad_widths has {len(pad_widths)} entries, which are not pairs for its axes")
    flat = [*pad_widths, *[0] * (2 * arg.ndim - len(pad_widths))]
    pairs = list(zip(flat[-2::-2], flat[::-2], strict=True))
    for extent, (before, after) in zip(arg.shape, pairs, strict=True):
        is_cropped = before < 0 or after < 0
        require(not is_cropped or extent + before + after >= 0, "it crops more than there is")
    widths = [[max(width, 0) for width in pair] for pair in pairs]
    padded = np.pad(arg, widths, constant_values=0 if value is None else value) if pairs else arg
    crops = [slice(-a if a < 0 else None, b if b < 0 else None) for a, b in pairs]
    return padded[*crops, ...]


@op
def cat(tensors: Sequence[Any], dim: int = 0, manual_padding: bool = False) -> Any:
    """With `manual_padding`, each part has been padded with zeros to the size of the whole."""
    require(tensors and not any(map(is_scalar, tensors)), "it takes one or more tensors")
    require(len({x.dtype for x in tensors}) == 1, "the tensors differ in dtype")
    return functools.reduce(np.add, tensors) if manual_padding else np.concatenate(tensors, dim)


@op
def triu(arg: Any, diagonal: Any = 0) -> Any:
    require(arg.ndim >= 2, f"it takes a tensor of rank 2 or more, not {arg.ndim}")
    return np.triu(arg, diagonal)


@op
def full(shape: Ints, fill_value: Any, dtype: DataType) -> Any:
    return ops.full(shape, cast(fill_value, element(dtype)))


@op
def iota(length: Any, start: Any = None, step: Any = None, dtype: DataType = DataType.Int) -> Any:
    result = element(dtype)
    require(dtype_of(length).kind == "i" and length >= 0, "the length is an integer from 0 up")
    values = cast(ops.arange(length), widened(result))
    values = values if step is None else values * cast(step, widened(result))
    return cast(values if start is None else values + cast(start, widened(result)), result)


@op
def uniform(
    minval: Any, maxval: Any, shape: Ints, *,
    rng_seed: Any = None, rng_offset: Any = None, dtype: DataType = DataType.Float,
) -> Any:  # fmt: skip
    result = element(dtype)
    low, high = cast(minval, widened(result)), cast(maxval, widened(result))
    draws = ops.uniform(shape, rng_seed, rng_offset, widened(result).numpy)
    values = cast(low + (high - low) * draws, result)
    return np.where(values == cast(high, result), cast(low, result), values)


@op
def normal(
    mean: Any, std: Any, shape: Ints, *,
    rng_seed: Any = None, rng_offset: Any = None, dtype: DataType = DataType.Float,
) -> Any:  # fmt: skip
    wide = widened(element(dtype))
    draws = ops.normal(shape, rng_seed, rng_offset, wide.numpy)
    return cast(cast(mean, wide) + cast(std, wide) * draws, element(dtype))


@op
def rand_like(arg: Any, *, rng_seed: Any = None, rng_offset: Any = None) -> Any:
    return ops.uniform(arg.shape, rng_seed, rng_offset, arg.dtype)


@op
def randn_like(arg: Any, *, rng_seed: Any = None, rng_offset: Any = None) -> Any:
    return ops.normal(arg.shape, rng_seed, rng_offset, arg.dtype)


def _axes(arg: Any, dims: Any) -> tuple[int, ...]:
    """The axes that `dims` names. If it names none, that means every axis."""
    everything = dims is None or dims in ([], ())
    return normalize_axis_tuple(range(arg.ndim) if everything else dims, arg.ndim)


REDUCTIONS = ("sum", "prod", "max", "min", "var", "var_mean", "welford")


def reduced_axes(arg: Any, dims: Any = None, dim: Any = None, **others: Any) -> tuple[int, ...]:
    """The axes that a reduction with these arguments reduces. A dtype may stand in for `dims`."""
    return _axes(arg, None if isinstance(dims, DataType) else dims if dim is None else dim)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        arg: Any, dims: Any = None, keepdim: bool = False, dtype: DataType = DataType.Null,
        *, dim: int | None = None,
    ) -> Any:  # fmt: skip
        axes, dtype = reduced_axes(arg, dims, dim), dims if isinstance(dims, DataType) else dtype
        if dtype is DataType.Null:
            return function(arg, axes, keepdims=keepdim)
        return cast(function(cast(arg, element(dtype)), axes, keepdims=keepdim), element(dtype))

    return reduce


def _scan(ufunc: np.ufunc) -> Callable[..., Any]:
    def scan(arg: Any, dim: int, init: Any = None) -> Any:
        require(init is None, "`init` is not supported; combine it with the result")
        return ufunc.accumulate(arg, dim)

    return scan


OPS |= {name: _reduction(getattr(np, name)) for name in ("sum", "prod", "max", "min")}
OPS |= {"cumsum": _scan(np.add), "cumprod": _scan(np.multiply)}
OPS |= {"cummax": _scan(np.maximum), "cummin": _scan(np.minimum)}


def floats(arg: Any) -> Any:
    """`arg` as float32, unless it is float64."""
    return cast(arg, widened(dtype_of(arg)) if dtype_of(arg).kind == "f" else F32)


@op
def var(arg: Any, dims: Ints, correction: int = 1, keepdim: bool = False) -> Any:
    return np.var(floats(arg), _axes(arg, dims), ddof=correction, keepdims=keepdim)


@op
def var_mean(arg: Any, dims: Ints, correction: int = 1, keepdim: bool = False) -> Any:
    mean = np.mean(floats(arg), _axes(arg, dims), keepdims=keepdim)
    return var(arg, dims, correction, keepdim), mean


@op
def welford(arg: Any, dims: Ints) -> Any:
    """The mean, the sum of squared deviations from it, and the count."""
    axes = _axes(arg, dims)
    _, mean, squares = map(Tracer, builder().reduce("mean_var", floats(arg).value, axes))
    count = math.prod(arg.shape[axis] for axis in axes)
    return mean, squares, ops.full(mean.shape, cast(count, I64))


def _index(index: Any) -> Any:
    require(dtype_of(index).kind in "iu", f"an index is an integer, not {dtype_of(index).numpy}")
    return index


@op
def select(arg: Any, index: Any, dim: int) -> Any:
    require(is_scalar(index), "the index is a scalar")
    return along(arg, normalize_axis_index(dim, arg.ndim), _index(index))


@op
def index_select(arg: Any, index: Any, dim: int) -> Any:
    return ops.take(arg, np.ravel(_index(index)), dim)


@op
def take_along_axis(arg: Any, index: Any, dim: int) -> Any:
    return ops.take_along_axis(arg, _index(index), dim)


def _positions(arg: Any, index: Any, dim: int) -> list[SSAValue]:
    """The coordinates in `arg` that each element of `index` refers to.

    Along axis `dim` the coordinate is the element's value, and along the others its own position.
    """
    require(not is_scalar(index) and index.ndim == arg.ndim, "the index needs the tensor's rank")
    at, extents = normalize_axis_index(dim, arg.ndim), index.place.shape
    for axis in range(arg.ndim):
        fits = axis == at or index.shape[axis] <= arg.shape[axis]
        require(fits, f"the index is longer than the tensor along axis {axis}")
    value = cast(_index(index), I64).value
    return [value if axis == at else builder().iota(extents, axis) for axis in range(arg.ndim)]


@op
def gather(arg: Any, index: Any, dim: int) -> Any:
    return Tracer(builder().gather(arg.value, _positions(arg, index, dim)))


@op
def scatter(arg: Any, index: Any, src: Any, dim: int) -> Any:
    positions = _positions(arg, index, dim)
    if not is_scalar(src):
        require(src.ndim == arg.ndim and src.dtype == arg.dtype, "src needs its rank and dtype")
        src = src[*map(slice, index.shape)]
        src = Tracer(conform(src.value, index.place.shape))
    return Tracer(builder().scatter(arg.value, cast(src, dtype_of(arg)).value, positions))


@op
def embedding_fwd(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, norm_type: Any = None,
    scale_grad_by_freq: Any = None, sparse: Any = None,
) -> Any:  # fmt: skip
    """`padding_idx` and the last two concern only the gradient."""
    require(weight.ndim == 2, f"the weight has rank 2, not {weight.ndim}")
    rows = ops.take(weight, _index(input), 0)
    if max_norm is None:
        return rows
    wide, order = floats(rows), 2 if norm_type is None else float(norm_type)
    norm = np.linalg.vector_norm(wide, axis=-1, keepdims=True, ord=order)
    limit = cast(max_norm, dtype_of(wide))
    return cast(wide * np.where(norm > limit, limit / (norm + 1e-7), 1), dtype_of(weight))


@op
def argsort(arg: Any, dim: int, descending: bool = False, stable: bool = False) -> Any:
    """The sort is stable, whatever `stable` says."""
    if not arg.ndim:
        return argsort(arg[None], dim)[0]
    return Tracer(selection.argsort(builder(), *ordering.sortable(arg, dim), descending))


@op
def topk(arg: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = False) -> Any:
    """The elements come in order, whatever `sorted` says."""
    return ordering.top_k(arg, k, dim, largest)

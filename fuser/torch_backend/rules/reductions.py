"""Rules for reductions and scans. Half types accumulate in float32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL
from fuser.dialects.index import ZERO, product
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.types import array_of
from fuser.torch_backend.nodes import aten, prims
from fuser.torch_backend.rules.site import Kind, Operand, Site, Unsupported, axis_of, rule, widened

Dims = Sequence[int] | int | None

reduction = functools.partial(rule, Kind.REDUCTION)


def _axes(x: SSAValue, dims: Dims) -> list[int]:
    """No dims at all means every axis."""
    chosen = {axis_of(x, dim) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    return [axis for axis in range(array_of(x).rank) if axis in chosen or not chosen]


def _reduce(at: Site, reducer: str, x: SSAValue, dims: Dims) -> list[SSAValue]:
    x = at.b.reshape(x, shape_of(x) or [1])
    return [at.b.reshape(part, at.out.shape) for part in at.b.reduce(reducer, x, _axes(x, dims))]


def _count(at: Site, x: SSAValue, dims: Dims) -> SSAValue:
    return at.wide(product(shape_of(x)[axis] for axis in _axes(x, dims)))


def _plain(reducer: str, at: Site, x: SSAValue, dims: Dims = None, *_: Any, **__: Any) -> SSAValue:
    """The result's type is the one that PyTorch accumulates in, or its half form."""
    return _reduce(at, reducer, at.wide(x), dims)[0]


def _position(reducer: str, at: Site, x: SSAValue, dim: Dims = None, *_: Any) -> SSAValue:
    return _reduce(at, reducer, at.b.cast(x, widened(array_of(x).dtype)), dim)[1]


def _scan(reducer: str, at: Site, x: SSAValue, dim: int, **_: Any) -> SSAValue:
    return at.b.scan(reducer, at.wide(x), axis_of(x, dim)) if at.out.rank else x


for _build, _reducer, _ops in (
    (_plain, "sum", (aten.sum.default, aten.sum.dim_IntList)),
    (_plain, "prod", (aten.prod.default, aten.prod.dim_int)),
    (_plain, "max", (aten.amax.default, aten.max.default)),
    (_plain, "min", (aten.amin.default, aten.min.default)),
    (_position, "argmax", (aten.argmax.default,)),
    (_position, "argmin", (aten.argmin.default,)),
    (_scan, "sum", (aten.cumsum.default,)),
    (_scan, "prod", (aten.cumprod.default,)),
):
    reduction(*_ops)(functools.partial(_build, _reducer))


@reduction(aten.any.default, aten.any.dim, aten.any.dims)
def _any(at: Site, x: SSAValue, dims: Dims = None, keepdim: bool = False) -> SSAValue:
    """Here an empty list of dims means none."""
    truth = at.b.cast(x, BOOL)
    return truth if dims == () else _reduce(at, "max", truth, dims)[0]


@reduction(aten.mean.default, aten.mean.dim)
def _mean(at: Site, x: SSAValue, dims: Dims = None, *_: Any, **__: Any) -> SSAValue:
    return at.b.map("div", _plain("sum", at, x, dims), _count(at, x, dims))


@reduction(aten.var_mean.correction)
def _var_mean(
    at: Site, x: SSAValue, dims: Dims = None, correction: Operand | None = None, **_: Any
) -> tuple[SSAValue, SSAValue]:
    if ZERO in shape_of(x):
        raise Unsupported("the mean of nothing")
    __, mean, squares = _reduce(at, "mean_var", at.wide(x), dims)
    freedom = at.b.map("sub", _count(at, x, dims), at.wide(1 if correction is None else correction))
    return at.b.map("div", squares, at.b.map("max", freedom, 0)), mean


@reduction(aten.var.correction, prims.var.default)
def _var(at: Site, x: SSAValue, *args: Any, **kwargs: Any) -> SSAValue:
    return _var_mean(at, x, *args, **kwargs)[0]


@rule(Kind.OTHER, operator.getitem)
def _part(at: Site, parts: Sequence[SSAValue] | SSAValue, position: int) -> SSAValue:
    return parts if isinstance(parts, SSAValue) else parts[position]

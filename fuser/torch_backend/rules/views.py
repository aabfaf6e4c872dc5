"""Rules for ops that only move elements, to places that are known without reading data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import Number
from fuser.dialects.index import ZERO, Expr, expr, maximum, minimum
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import ConstantOp
from fuser.dialects.tensor.views import BroadcastOp
from fuser.torch_backend.nodes import aten, prims
from fuser.torch_backend.rules.site import (
    Kind,
    Site,
    Size,
    Unsupported,
    axis_of,
    check_number,
    from_end,
    rule,
)

view = functools.partial(rule, Kind.VIEW)

RESHAPES = (
    aten._unsafe_view, aten.alias, aten.detach, aten.squeeze, aten.unsqueeze, aten.view.default,
    prims.collapse_view, prims.split_dim, prims.squeeze, prims.view_of,
)  # fmt: skip


@view(*RESHAPES)
def _reshape(at: Site, x: SSAValue, *_: Any) -> SSAValue:
    return at.b.reshape(x, at.out.shape)


@view(aten.expand.default)
def _expand(at: Site, x: SSAValue, *_: Any, **__: Any) -> SSAValue:
    return x


@view(prims.broadcast_in_dim.default)
def _broadcast(at: Site, x: SSAValue, shape: object, axes: Sequence[int]) -> SSAValue:
    return at.b.broadcast(x, at.out.shape, axes)


@view(aten.permute.default, prims.transpose.default)
def _permute(at: Site, x: SSAValue, dims: Sequence[int]) -> SSAValue:
    return at.b.permute(x, [axis_of(x, dim) for dim in dims])


@view(aten.transpose.int, aten.t.default)
def _transpose(at: Site, x: SSAValue, dim0: int = 0, dim1: int = -1) -> SSAValue:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return at.b.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(at.out.rank)])


def _along(at: Site, x: SSAValue, axis: int, start: Size, count: Size, step: int = 1) -> SSAValue:
    parts: list[tuple[Size, int, Size]] = [(0, 1, extent) for extent in shape_of(x)]
    parts[axis] = (start, step, count)
    return at.b.slice(x, *zip(*parts, strict=True))


def first_of_slice(start: Size | None, extent: Expr) -> Expr:
    if start is None or expr(start) is ZERO:
        return ZERO
    return minimum(maximum(from_end(start, extent), 0), extent)


@view(aten.slice.Tensor)
def _slice(
    at: Site, x: SSAValue, dim: int = 0, start: Size | None = 0, end: object = None, step: Size = 1
) -> SSAValue:
    if not isinstance(step, int):
        raise Unsupported("a symbolic step")
    axis = axis_of(x, dim)
    return _along(at, x, axis, first_of_slice(start, shape_of(x)[axis]), at.out.shape[axis], step)


@view(aten.select.int)
def _select(at: Site, x: SSAValue, dim: int, index: Size) -> SSAValue:
    axis = axis_of(x, dim)
    return _reshape(at, _along(at, x, axis, from_end(index, shape_of(x)[axis]), 1))


@rule(Kind.OTHER, aten.flip.default, prims.rev.default)
def _flip(at: Site, x: SSAValue, dims: Sequence[int]) -> SSAValue:
    for axis, extent in enumerate(at.out.shape):
        if axis in [axis_of(x, dim) for dim in dims]:
            x = _along(at, x, axis, extent - 1, extent, -1)
    return x


@rule(Kind.OTHER, aten.cat.default)
def _cat(at: Site, parts: Sequence[SSAValue], dim: int = 0) -> SSAValue:
    filled = [at.b.cast(x, at.out.dtype) for x in parts if ZERO not in shape_of(x)]
    return at.b.concat(filled, dim % at.out.rank)


@rule(Kind.OTHER, aten.constant_pad_nd.default)
def _pad(at: Site, x: SSAValue, widths: Sequence[Size], fill: object = 0) -> SSAValue:
    """The widths start at the last axis. A negative one cuts."""
    if not isinstance(fill, int | float):
        raise Unsupported("the padding is no constant")
    check_number(fill, at.out.dtype)
    pairs = [*map(expr, widths), *[ZERO] * (2 * at.out.rank - len(widths))]
    before, after = pairs[::2][::-1], pairs[1::2][::-1]
    for axis, (head, tail) in enumerate(zip(before, after, strict=True)):
        if min(head.lo, tail.lo) < 0:
            head, tail = maximum(-head, 0), maximum(-tail, 0)
            x = _along(at, x, axis, head, shape_of(x)[axis] - head - tail)
    before = [maximum(width, 0) for width in before]
    after = [new - old - w for new, old, w in zip(at.out.shape, shape_of(x), before, strict=True)]
    return at.b.pad(x, before, after, fill)


def fill_of(x: SSAValue) -> Number | None:
    """The value of all elements of a constant array, or None for any other."""
    op = x.owner.source.owner if isinstance(x.owner, BroadcastOp) else x.owner
    return op.value if isinstance(op, ConstantOp) else None


@rule(Kind.OTHER, aten.slice_scatter.default)
def _slice_scatter(
    at: Site,
    base: SSAValue,
    x: SSAValue,
    dim: int = 0,
    start: Size | None = 0,
    end: object = None,
    step: Size = 1,
) -> SSAValue:
    if step != 1:
        return scatter_slice(at, base, x, dim, start, end, step)
    axis, x = axis_of(base, dim), at.b.cast(x, at.out.dtype)
    head = first_of_slice(start, at.out.shape[axis])
    tail = at.out.shape[axis] - head - shape_of(x)[axis]
    if (fill := fill_of(base)) is not None:
        before, after = ([w if a == axis else 0 for a in range(at.out.rank)] for w in (head, tail))
        return at.b.pad(x, before, after, fill)
    rest = _along(at, base, axis, at.out.shape[axis] - tail, tail)
    return _cat(at, [_along(at, base, axis, 0, head), x, rest], axis)


def scatter_slice(
    at: Site,
    base: SSAValue,
    x: SSAValue,
    dim: int = 0,
    start: Size | None = 0,
    end: object = None,
    step: Size = 1,
) -> SSAValue:
    """`slice_scatter` in the form that leaves the rest of `base` unread when done in place."""
    b, axis = at.b, axis_of(base, dim)
    indices = [b.iota(shape_of(x), a) for a in range(at.out.rank)]
    first = first_of_slice(start, at.out.shape[axis])
    indices[axis] = b.map("add", b.map("mul", indices[axis], b.size(expr(step))), b.size(first))
    return b.scatter(base, b.cast(x, at.out.dtype), indices)

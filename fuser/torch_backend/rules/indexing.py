"""Rules for ops whose indices are data. An index out of range fails an assertion.

Other threads go on until the assertion stops the kernel. For them, such an index reads 0 and
writes nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, I32, I64, U8
from fuser.dialects.index import FALSE, Expr, estimate, less, product
from fuser.dialects.tensor import binning
from fuser.dialects.tensor.builder import broadcast_shapes, shape_of
from fuser.dialects.tensor.composite import in_range, wrap_index
from fuser.dialects.tensor.compute import IotaOp
from fuser.dialects.tensor.views import BroadcastOp, PermuteOp, ReshapeOp
from fuser.dialects.types import array_of
from fuser.torch_backend.nodes import aten, slice_scatter_
from fuser.torch_backend.rules.site import Kind, Operand, Site, Unsupported, axis_of, rule
from fuser.torch_backend.rules.views import fill_of, scatter_slice

MOST_SORTED = 1 << 22
SHORTEST_ROW = 32
"""For shorter rows, moving each element costs less than sorting or scattering their indices."""
Indices = Sequence[SSAValue | None]

indexing = functools.partial(rule, Kind.OTHER)


def check(at: Site, index: SSAValue, extent: Expr, wraps: bool = False) -> None:
    """Requires all of `index` to lie on an axis, also those whose elements nothing uses."""
    while isinstance(op := index.owner, BroadcastOp | ReshapeOp | PermuteOp):
        index = op.source
    if not (isinstance(op, IotaOp) and less(extent, op.extent) is FALSE):
        at.b.require(in_range(at.b, index, extent, wraps), "index out of range")


def _first(given: dict[int, SSAValue]) -> int:
    """Where the axes of the indices lie among those of what they select."""
    return min(given) if max(given) - min(given) == len(given) - 1 else 0


def coordinates(at: Site, x: SSAValue, given: dict[int, SSAValue]) -> list[SSAValue]:
    """An index for each axis of `x`, from those `given` for some, by NumPy's advanced indexing."""
    shape = shape_of(x)
    joint = broadcast_shapes(*map(shape_of, given.values()))
    first = _first(given)
    others = [axis for axis in range(len(shape)) if axis not in given]
    result: list[Expr] = [shape[axis] for axis in others]
    result[first:first] = joint
    indices = {
        axis: at.b.iota(result, i if i < first else i + len(joint)) for i, axis in enumerate(others)
    }
    for axis, index in given.items():
        spread = at.b.broadcast_to(at.b.cast(index, I64), joint)
        indices[axis] = at.b.broadcast(spread, result, range(first, first + len(joint)))
    return [indices[axis] for axis in range(len(shape))]


def _wrapped(at: Site, x: SSAValue, indices: Indices, checked: bool = True) -> dict[int, SSAValue]:
    """The indices by their axes of `x`, with each negative one counted from the end."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(array_of(index).dtype in (BOOL, U8) for index in given.values()):
        raise Unsupported("indexing by a mask")
    for axis, index in given.items() if checked else ():
        check(at, index, shape_of(x)[axis], wraps=True)
    return {axis: wrap_index(at.b, index, shape_of(x)[axis]) for axis, index in given.items()}


def along(at: Site, x: SSAValue, dim: int, index: SSAValue) -> list[SSAValue]:
    """`index` for one axis of `x`, and each element's own position for the others."""
    if not 0 < array_of(x).rank == array_of(index).rank:
        raise Unsupported("an index of another rank")
    check(at, index, shape_of(x)[axis_of(x, dim)])
    indices = [at.b.iota(shape_of(index), axis) for axis in range(array_of(x).rank)]
    indices[axis_of(x, dim)] = at.b.cast(index, I64)
    return indices


@indexing(aten.index.Tensor)
def _index(at: Site, x: SSAValue, indices: Indices) -> SSAValue:
    return at.b.gather(x, coordinates(at, x, _wrapped(at, x, indices)))


@indexing(aten._unsafe_index.Tensor)
def _unchecked_index(at: Site, x: SSAValue, indices: Indices) -> SSAValue:
    """Decompositions use this op for the indices that they compute, which are in range."""
    return at.b.gather(x, coordinates(at, x, _wrapped(at, x, indices, checked=False)))


@indexing(aten.embedding.default)
def _embedding(at: Site, table: SSAValue, index: SSAValue, *_: Any) -> SSAValue:
    return _index_select(at, table, 0, index)


@indexing(aten.index_select.default)
def _index_select(at: Site, x: SSAValue, dim: int, index: SSAValue) -> SSAValue:
    x = at.b.reshape(x, shape_of(x) or [1])
    check(at, index, shape_of(x)[axis_of(x, dim)])
    return at.b.reshape(at.b.gather(x, coordinates(at, x, {axis_of(x, dim): index})), at.out.shape)


@indexing(aten.gather.default)
def _gather(at: Site, x: SSAValue, dim: int, index: SSAValue, **_: Any) -> SSAValue:
    return at.b.gather(x, along(at, x, dim, index))


def _updates(at: Site, x: Operand, shape: Sequence[Expr]) -> SSAValue:
    updates = at.convert(x, at.out.dtype)
    extra = max(array_of(updates).rank - len(shape), 0)
    return at.b.broadcast_to(at.b.reshape(updates, shape_of(updates)[extra:]), shape)


def _accumulate(at: Site, base: SSAValue, given: dict[int, SSAValue], x: SSAValue) -> SSAValue:
    """PyTorch gives the same bits on every run for this, so floats are summed by sorting."""
    b, indices = at.b, coordinates(at, base, given)
    updates = _updates(at, x, shape_of(indices[0]))
    if at.out.dtype in (I32, I64):
        return b.scatter(base, updates, indices, "add")
    count = product(broadcast_shapes(*map(shape_of, given.values())))
    if at.out.dtype.kind != "f" or count.vars or not 0 < count.hi <= MOST_SORTED:
        raise Unsupported(f"fuser sums by sorting up to {MOST_SORTED} static indices of floats")
    sums = binning.reduce_at(b, "sum", at.out.shape, given, at.wide(updates), _first(given))
    return b.map("add", at.wide(base), sums)


def _put_rows(at: Site, base: SSAValue, index: SSAValue, x: SSAValue) -> SSAValue:
    """Scatters only the rows' numbers. The rows are then gathered by whatever reads the result."""
    b, (count, *row) = at.b, at.out.shape
    rows = _updates(at, x, [*shape_of(index), *row])
    numbers = b.scatter(b.constant(-1, I64, [count]), b.iota(shape_of(index)), [index])
    is_put = b.broadcast(b.map("ge", numbers, 0), at.out.shape, [0])
    return b.map("where", is_put, b.gather(rows, coordinates(at, rows, {0: numbers})), base)


@indexing(aten.index_put.default)
def _index_put(
    at: Site, base: SSAValue, indices: Indices, x: SSAValue, accumulate: bool = False
) -> SSAValue:
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or array_of(mask).dtype is not BOOL or array_of(x).rank:
        if accumulate:
            return at.b.cast(_accumulate(at, base, _wrapped(at, base, indices), x), at.out.dtype)
        given = _wrapped(at, base, indices)
        puts_rows = [*given] == [0] and array_of(given[0]).rank == 1 and fill_of(base) is not None
        if puts_rows and estimate(product(at.out.shape[1:])) >= SHORTEST_ROW:
            return _put_rows(at, base, given[0], x)
        places = coordinates(at, base, given)
        return at.b.scatter(base, _updates(at, x, shape_of(places[0])), places)
    mask = at.b.broadcast(mask, at.out.shape, range(array_of(mask).rank))
    x = at.b.cast(x, at.out.dtype)
    return at.b.map("where", mask, at.b.map("add", base, x) if accumulate else x, base)


def leading_part(at: Site, source: SSAValue, index: SSAValue) -> SSAValue:
    """The part of a scatter's source that is used. The source may be larger than the index."""
    shape = shape_of(index)
    return at.b.slice(source, [0] * len(shape), [1] * len(shape), shape)


@indexing(aten.scatter.src, aten.scatter.value)
def _scatter(at: Site, base: SSAValue, dim: int, index: SSAValue, x: Operand) -> SSAValue:
    indices, shape = along(at, base, dim, index), shape_of(index)
    if isinstance(x, SSAValue) and array_of(x).rank:
        x = leading_part(at, x, index)
    return at.b.scatter(base, _updates(at, x, shape), indices)


IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.slice_scatter.default: slice_scatter_,
}


def _in_place(update: Callable[..., SSAValue], at: Site, target: SSAValue, *args: Any) -> SSAValue:
    at.b.write(update(at, target, *args), target)
    return target


indexing(aten.index_put_.default)(functools.partial(_in_place, _index_put))
indexing(aten.scatter_.src, aten.scatter_.value)(functools.partial(_in_place, _scatter))
indexing(slice_scatter_)(functools.partial(_in_place, scatter_slice))

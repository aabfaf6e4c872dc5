"""Basic and advanced indexing, for reading and for assignment.

An index that is known while tracing must be in range. One that is data may be out of range, and
then reads 0 or writes nothing, unless the trace checks indices.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from xdsl.ir import BlockArgument, SSAValue

from fuser.dialects.dtypes import BOOL, I32, I64
from fuser.dialects.index import ONE, ZERO, Expr, ceildiv, const, estimate, product
from fuser.dialects.reducers import REDUCERS
from fuser.dialects.tensor.binning import reduce_at
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.composite import keep_last, wrap_index
from fuser.dialects.types import dtype_of
from fuser.tracing.elementwise import apply, constant_updated, fit
from fuser.tracing.masked import SHAPED_BY_MASK, Masked, is_basic, is_mask
from fuser.tracing.numbers import as_expr
from fuser.tracing.promotion import (
    as_operand,
    as_tracer,
    as_value,
    check_cast,
    common_dtype,
    is_array,
    is_weak,
    widen,
)
from fuser.tracing.session import (
    Shape,
    as_extent,
    broadcast,
    broadcast_shapes,
    builder,
    conform,
    current,
    is_equal,
    is_less,
    pin,
)
from fuser.tracing.shapes import along, with_axis
from fuser.tracing.stand_in import StandIn, implements
from fuser.tracing.storage import Place, Storage, unknown_strides
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves

MOST_COMPARED = 64
"""With up to so many bins or indices, `ufunc.at` compares each index with each bin."""
_COMBINERS: dict[np.ufunc, str] = {
    np.add: "sum", np.subtract: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min",
}  # fmt: skip


@dataclass
class _Selection:
    """The view that the basic parts of a key give, and the index arrays for some of its axes.

    The arrays broadcast to `inner`, whose axes stand at position `at` of the result.
    """

    view: Place
    arrays: dict[int, SSAValue]
    inner: Shape
    at: int
    may_repeat: bool

    @property
    def shape(self) -> Shape:
        rest = [n for axis, n in enumerate(self.view.shape) if axis not in self.arrays]
        return (*rest[: self.at], *self.inner, *rest[self.at :])

    def indices(self) -> list[SSAValue]:
        """For each axis of the view, the index of each element of the result."""
        b, shape = builder(), self.shape
        inner = range(self.at, self.at + len(self.inner))
        others = (axis for axis in range(len(shape)) if axis not in inner)
        return [
            b.broadcast(self.arrays[axis], shape, inner)
            if axis in self.arrays
            else b.iota(shape, next(others))
            for axis in range(len(self.view.shape))
        ]


def _parse_item(item: Any) -> list[Any]:
    """An item of a key as None, `...`, a slice, an index expression, or an index array per axis."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return [item]
    if isinstance(item, int | np.integer) and not isinstance(item, bool | Tracer):
        return [as_expr(item)]
    if any(
        isinstance(x, StandIn) or (is_array(x) and type(x) is not np.ndarray) for x in leaves(item)
    ):
        array: Any = as_tracer(item)
        if array.dtype == bool:
            raise TypeError(SHAPED_BY_MASK)
    else:
        array = np.asarray(item, None if np.size(item) or is_array(item) else np.int64)
        if array.dtype == bool and array.ndim:
            return [_Positions(p, n) for p, n in zip(array.nonzero(), array.shape, strict=True)]
    if array.dtype.kind not in "iu":
        raise IndexError(
            f"an index is an integer, a slice or an array of integers, not {array.dtype}"
        )
    return [array if isinstance(array, Tracer) else _Positions(array, None)]


@dataclass(eq=False)
class _Positions:
    """An index array that is known while tracing. One made from a mask knows its axis's extent."""

    array: Any
    extent: int | None


def _check_range(index: Expr | int, extent: Expr) -> None:
    if not is_less(index, extent) or is_less(index, -extent):
        raise IndexError(f"{estimate(ZERO + index)} is outside an axis of {estimate(extent)}")


def _index_array(item: _Positions | Tracer, extent: Expr) -> SSAValue:
    if isinstance(item, Tracer):
        current().check_index(item.value, extent)
        return wrap_index(builder(), item.value, extent)
    if item.extent is not None and not is_equal(extent, item.extent):
        raise IndexError(f"a mask of {item.extent} does not fit an axis of {estimate(extent)}")
    if not item.array.size:
        return as_value(item.array, I64)
    for end in (item.array.min(), item.array.max()):
        _check_range(int(end), extent)
    value = as_value(item.array, I64)
    return wrap_index(builder(), value, extent) if item.array.min() < 0 else value


def _resolve(item: slice, extent: Expr) -> tuple[Expr, int, Expr]:
    """The start, step and count of a slice."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    low, high = (ZERO, extent) if step > 0 else (-ONE, extent - 1)

    def clamp(bound: Any, default: Expr) -> Expr:
        if bound is None:
            return default
        at = as_expr(bound)
        if is_less(at, 0):
            return low if is_less(at + extent, low) else at + extent
        return high if is_less(high, at) else at

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamp(item.start, first), clamp(item.stop, last)
    count = as_extent(ceildiv(stop - start if step > 0 else start - stop, abs(step)))
    return (ZERO, 1, ZERO) if count is ZERO else (start, step, count)


def _select(x: Tracer, key: Any) -> _Selection:
    items = [p for item in _items(key) for p in _parse_item(item)]
    ellipses = sum(item is Ellipsis for item in items)
    spare = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if ellipses > 1 or spare < 0:
        raise IndexError(f"too many indices, or ellipses, for an array of rank {x.ndim}")
    advanced = [i for i, item in enumerate(items) if isinstance(item, Expr | _Positions | Tracer)]
    extents = iter(x.place.shape)
    slices: list[tuple[Expr, int, Expr]] = []
    shape: list[Expr] = []
    arrays: dict[int, SSAValue] = {}
    at = 0
    for position, item in enumerate(items if ellipses else [*items, Ellipsis]):
        if advanced and position == advanced[0] == advanced[-1] - len(advanced) + 1:
            at = len(shape)
        if item is None:
            shape.append(ONE)
        elif isinstance(item, Expr):
            _check_range(item, extent := next(extents))
            slices.append((item + extent if is_less(item, 0) else item, 1, ONE))
        elif isinstance(item, _Positions | Tracer):
            arrays[len(shape)] = _index_array(item, extent := next(extents))
            slices.append((ZERO, 1, extent))
            shape.append(extent)
        else:
            for part in [slice(None)] * spare if item is Ellipsis else [item]:
                slices.append(_resolve(part, next(extents)))
                shape.append(slices[-1][2])
    columns: list[Any] = [[part[i] for part in slices] for i in range(3)]
    view = x.place.slice(*columns).reshape(tuple(shape))
    inner = broadcast_shapes(*map(shape_of, arrays.values()))
    arrays = {axis: broadcast(index, inner) for axis, index in arrays.items()}
    are_masks = all(i.extent is not None for i in items if isinstance(i, _Positions))
    may_repeat = any(isinstance(item, Tracer) for item in items) or not are_masks
    return _Selection(view, arrays, inner, at, may_repeat and product(inner) != 1)


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def gives_view(x: Any, key: Any) -> bool:
    """Whether `x[key]` shares memory with the array `x`, and is neither a copy nor a scalar."""
    items = _items(key)
    is_element = len(items) == x.ndim and all(isinstance(i, int | np.integer) for i in items)
    return all(map(is_basic, items)) and not is_element


def _with_mask_last(x: Tracer, key: Any) -> tuple[Any, Any]:
    """Turns `x[mask, 0]` and its like into `x[:, 0][mask]`: gives that view, and the mask."""
    if isinstance(key, tuple) and key and is_mask(key[0]) and all(map(is_basic, key[1:])):
        return _getitem(x, (*[slice(None)] * key[0].ndim, *key[1:])), key[0]
    return x, key


@implements(operator.getitem)
def _getitem(x: Tracer, key: Any) -> Any:
    x, key = _with_mask_last(x, key)
    if is_mask(key):
        conform(key.value, x.place.shape[: key.ndim])
        return Masked(x.copy(), key.copy())
    found, is_view = _select(x, key), not x.is_scalar and gives_view(x, key)
    if found.arrays and is_view:
        scalars = [item.value for item in _items(key) if isinstance(item, Tracer)]
        positions = dict(zip(found.arrays, scalars, strict=True))
        return Tracer(found.view.pick(positions, found.indices()))
    if found.arrays:
        value = builder().gather(found.view.get(), found.indices())
        is_plain = not found.shape or found.at == 0
        return Tracer(value if is_plain else Storage(value, unknown_strides(found.shape)))
    return Tracer(found.view if is_view else found.view.get())


@implements(operator.setitem)
def _setitem(x: Tracer, key: Any, source: Any) -> None:
    x, key = _with_mask_last(x, key)
    if isinstance(source, Masked):
        whole = source.under(key) if is_mask(key) else source.known()
        if whole.ndim != x.ndim:
            raise TypeError(SHAPED_BY_MASK)
        conform(key.value, x.place.shape[: key.ndim])
        broadcast(whole.value, x.place.shape)
        shown = key[(..., *[None] * (x.ndim - key.ndim))]
        x.assign(as_tracer(np.where(shown, whole.astype(x.dtype), x)).value)
        return None
    items = _items(key)
    is_picked = isinstance(source, Tracer) and source.place.reach is not source.place
    if is_picked and gives_view(x, key) and _getitem(x, key).place is source.place:
        return None  # This is the end of `x[i] += y`, which has already updated the view.
    masks = [i for i, item in enumerate(items) if _becomes_where(x, item, source)]
    if len(masks) == 1 and all(
        isinstance(item, slice) or item is Ellipsis
        for item in items[: masks[0]] + items[masks[0] + 1 :]
    ):
        return _assign_where(x, items, masks[0], source)
    found = _select(x, key)
    b, target = builder(), Tracer(found.view)
    target.is_scalar = x.is_scalar
    value = fit(source, x.place.dtype, found.shape)
    if not found.arrays:
        return target.assign(value)
    if found.may_repeat:
        extents = [found.view.shape[axis] for axis in found.arrays]
        last = keep_last(b, list(found.arrays.values()), extents)
        found.arrays = dict(zip(found.arrays, last, strict=True))
    return target.assign(b.scatter(target.value, value, found.indices()))


def _becomes_where(x: Tracer, item: Any, source: Any) -> bool:
    """Whether an item of a key is a mask under which to assign by `where`, and not by a scatter.

    A traced mask leaves no choice. For a known one `where` is better too, since it fuses with the
    work around it. But an argument is updated in place, where a scatter touches fewer elements.
    """
    if not isinstance(item, Tracer | np.ndarray) or item.dtype != bool:
        return False
    if isinstance(item, Tracer):
        return True
    is_argument = isinstance(x.place.storage.initial, BlockArgument)
    is_scalar = is_weak(source) or getattr(source, "ndim", None) == 0
    return item.ndim > 0 and is_scalar and not is_argument


def _assign_where(x: Tracer, items: tuple[Any, ...], position: int, source: Any) -> None:
    """`x[..., mask, ...] = source`, where `source` is the same for all that the mask picks."""
    mask, before, after = items[position], items[:position], items[position + 1 :]
    view = _getitem(x, (*before, *[slice(None)] * mask.ndim, *after))
    shape = view.place.shape
    start = view.ndim - mask.ndim - len(after) if Ellipsis in before else position
    head, tail = shape[:start], shape[start + mask.ndim :]
    value = as_value(source, x.place.dtype)
    if len(shape_of(value)) > len(tail) and shape_of(value)[-len(tail) - 1] != 1:
        raise TypeError("how many elements a mask picks depends on the data; use np.where")
    b = builder()
    value = b.reshape(
        fit(Tracer(value), x.place.dtype, (*head, ONE, *tail)), (*head, *[ONE] * mask.ndim, *tail)
    )
    picked = conform(as_value(mask, BOOL), shape[start : start + mask.ndim])
    picked = b.broadcast(picked, shape, range(start, start + mask.ndim))
    view.assign(apply("where", picked, value, view.value))


@implements("at")
def _at(ufunc: np.ufunc, a: Any, key: Any, source: Any) -> None:
    if not isinstance(a, Tracer):
        raise constant_updated()
    if ufunc not in _COMBINERS:
        raise TypeError(f"only these can be traced: {', '.join(u.__name__ for u in _COMBINERS)}")
    check_cast(as_operand(source), a.place.dtype, "same_kind")
    b, found, reducer = builder(), _select(a, key), _COMBINERS[ufunc]
    op = REDUCERS[reducer].folds[0]
    dtype = common_dtype(a, as_operand(source)) if op in ("max", "min") else a.place.dtype
    target, value = Tracer(found.view), fit(source, dtype, found.shape)
    if ufunc is np.subtract:
        value = apply("neg", value)
    if found.arrays and op in ("add", "max") and dtype is a.place.dtype and dtype in (I32, I64):
        return target.assign(b.scatter(target.value, value, found.indices(), op))
    value = _collect(reducer, found, widen(value)) if found.arrays else widen(value)
    return target.assign(
        b.cast(apply(op, widen(b.cast(target.value, dtype)), value), a.place.dtype)
    )


def _collect(reducer: str, found: _Selection, updates: SSAValue) -> SSAValue:
    """For each element of the view, the reduction of its updates.

    With few bins or few indices, or for a schedule by hand, it compares each with each.
    """
    b, rank = builder(), len(found.view.shape)
    bins = product(found.view.shape[axis] for axis in found.arrays)
    are_many = min(estimate(bins), estimate(product(found.inner))) > MOST_COMPARED
    if are_many and not current().by_hand:
        return _collect_sorted(reducer, found, updates)
    shape = (*found.view.shape, *found.inner)
    inner = list(range(rank, len(shape)))
    rest = [axis for axis in range(rank) if axis not in found.arrays]
    updates = b.broadcast(updates, shape, [*rest[: found.at], *inner, *rest[found.at :]])
    nothing = REDUCERS[reducer].identity([dtype_of(updates)])[0]
    for axis, index in found.arrays.items():
        hits = b.map("eq", b.broadcast(index, shape, inner), b.iota(shape, axis))
        updates = b.map("where", hits, updates, nothing)
    return b.reduce(reducer, updates, inner)[0] if inner else updates


def _collect_sorted(reducer: str, found: _Selection, updates: SSAValue) -> SSAValue:
    inner, shape = [const(pin(extent)) for extent in found.inner], list(found.shape)
    shape[found.at : found.at + len(inner)] = inner
    b, updates = builder(), conform(updates, shape)
    indices = {
        axis: conform(b.broadcast_to(x, found.inner), inner) for axis, x in found.arrays.items()
    }
    return reduce_at(b, reducer, found.view.shape, indices, updates, found.at)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    x, at = with_axis(a, axis)
    if mode not in ("raise", "clip", "wrap"):
        raise ValueError("the mode must be raise, clip or wrap")
    if any(getattr(i, "dtype", type(i)) == np.dtype(bool) for i in leaves(indices)):
        indices = as_tracer(indices).astype(np.int64)  # To `take`, booleans are not a mask.
    if mode != "raise":
        n: Any = x.shape[at]
        wide = as_tracer(indices).astype(np.int64)
        indices = np.clip(wide, 0, n - 1) if mode == "clip" else wide % n
    return Tracer(along(x, at, indices).value)


def _key_along(x: Tracer, indices: Any, axis: int) -> tuple[Any, ...]:
    if as_tracer(indices).ndim != x.ndim:
        raise ValueError("the indices and the array must have the same rank")
    at, b = normalize_axis_index(axis, x.ndim), builder()
    return tuple(
        indices if i == at else Tracer(b.iota([n if j == i else 1 for j in range(x.ndim)], i))
        for i, n in enumerate(x.place.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    x, at = with_axis(arr, axis)
    return _getitem(x, _key_along(x, indices, at))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    if not isinstance(arr, Tracer):
        raise constant_updated()
    _setitem(arr, _key_along(arr, indices, axis), values)

"""NumPy's mutable arrays and their views, on top of values that never change.

A storage holds the current value of an array. A view says how to read its own value out of its
parent's, and how to make the parent's new value when it is assigned to.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL
from fuser.dialects.index import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    const,
    equal,
    estimate,
    product,
    row_major,
    symbol,
)
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import ScatterOp
from fuser.dialects.types import array_of
from fuser.tracing.session import (
    Shape,
    as_extent,
    broadcast,
    builder,
    conform,
    current,
    is_equal,
    refusal,
)

Read = Callable[[SSAValue], SSAValue]
Merge = Callable[[SSAValue, SSAValue], SSAValue]

_SPARSE = 4
"""A write to at most one element in this many stores only those, not the whole argument."""


class Place:
    """An array as NumPy sees it. `strides` are NumPy's: they decide whether a reshape copies."""

    storage: Storage
    reach: Place
    """The place that counts as written when this one is updated, which is usually itself.

    It is the place that the view was taken of if the view's position is data, or if the view reads
    the bytes as another dtype. In both cases `select` could not give the indices of its elements.
    """

    def __init__(self, value: SSAValue, strides: Sequence[Expr]) -> None:
        self.shape, self.dtype = shape_of(value), array_of(value).dtype
        self.strides = tuple(strides)
        self._value = value
        self._views: dict[object, View] = {}

    def get(self) -> SSAValue:
        raise NotImplementedError

    def set(self, value: SSAValue) -> None:
        raise NotImplementedError

    def select(self, whole: SSAValue) -> SSAValue:
        """The part of `whole`, which has the storage's shape, that this place covers."""
        raise NotImplementedError

    @property
    def is_row_major(self) -> bool:
        """Whether NumPy, keeping the order of these axes, would make a row-major result."""
        steps = [abs(estimate(s)) for s, n in zip(self.strides, self.shape, strict=True) if n != 1]
        return steps == sorted(steps, reverse=True)

    def _view(self, key: object, strides: Sequence[Expr], read: Read, merge: Merge | None) -> View:
        if key not in self._views:
            self._views[key] = View(self, strides, read, merge)
        return self._views[key]

    def permute(self, order: Sequence[int]) -> Place:
        back = sorted(range(len(order)), key=order.__getitem__)
        return self._view(
            ("permute", *order),
            [self.strides[axis] for axis in order],
            lambda x: builder().permute(x, order),
            lambda _, new: builder().permute(new, back),
        )

    def slice(self, starts: Sequence[Expr], steps: Sequence[int], shape: Sequence[Expr]) -> Place:
        if tuple(shape) == self.shape and {*steps} <= {1} and {*starts} <= {ZERO}:
            return self
        return self._view(
            ("slice", *starts, *steps, *shape),
            [stride * step for stride, step in zip(self.strides, steps, strict=True)],
            lambda x: current().slabs.read(x, starts, steps, shape),
            lambda old, new: _paste(old, new, starts, steps),
        )

    def pick(self, positions: Mapping[int, SSAValue], indices: Sequence[SSAValue]) -> Place:
        """What is left when some axes are held at `positions`, which are scalars that are data.

        `indices` gives, for each axis, the index of each element that is left.
        """
        view = self._view(
            ("pick", *positions.items()),
            [stride for axis, stride in enumerate(self.strides) if axis not in positions],
            lambda x: builder().gather(x, indices),
            lambda old, new: builder().scatter(old, new, indices),
        )
        view.reach = self.reach
        return view

    def broadcast(self, shape: Shape) -> Place:
        added = len(shape) - len(self.shape)
        kept = [ZERO if n == 1 else s for s, n in zip(self.strides, self.shape, strict=True)]
        strides = [*[ZERO] * added, *kept]
        return self._view(("broadcast", *shape), strides, lambda x: broadcast(x, shape), None)

    def tag(self, label: str) -> Place:
        """The same array, whose present value is named `label`. An update drops the name."""
        present = self.get()
        named = builder().tag(present, label)
        return View(self, self.strides, lambda x: named if x is present else x, lambda _, new: new)

    def diagonal(self, extent: Expr, writable: bool) -> Place:
        """The first `extent` elements of the diagonal of the last two axes."""
        shape = (*self.shape[:-2], extent)

        def read(x: SSAValue) -> SSAValue:
            indices = [builder().iota(shape, axis) for axis in range(len(shape))]
            return builder().gather(x, [*indices, indices[-1]])

        def merge(old: SSAValue, new: SSAValue) -> SSAValue:
            b, rank = builder(), len(self.shape)
            row, column = (b.iota(self.shape, axis) for axis in (rank - 2, rank - 1))
            rows = b.broadcast(conform(new, self.shape[:-1]), self.shape, range(rank - 1))
            return b.map("where", b.map("eq", row, column), rows, old)

        strides = [*self.strides[:-2], self.strides[-2] + self.strides[-1]]
        return self._view(("diagonal", writable), strides, read, merge if writable else None)

    def windows(self, axis: int, width: int) -> Place:
        """The sliding windows of `width` elements along `axis`, each along a new last axis."""
        extents = [as_extent(n - width + 1) if i == axis else n for i, n in enumerate(self.shape)]
        shape = (*extents, const(width))

        def read(x: SSAValue) -> SSAValue:
            b = builder()
            *indices, step = (b.iota(shape, i) for i in range(len(shape)))
            indices[axis] = b.map("add", indices[axis], step)
            return b.gather(x, indices)

        return self._view(("windows", axis, width), [*self.strides, self.strides[axis]], read, None)

    def is_dense(self, first_axis: int = 0) -> bool:
        """Whether the axes from this one on surely lie in row-major order, with no gaps."""
        axes = list(zip(self.shape, self.strides, row_major(self.shape), strict=True))[first_axis:]
        return all(n == 1 or _is_same(stride, dense) is TRUE for n, stride, dense in axes)

    def ravel(self, step: int = 1) -> Place:
        """For a place of rank 1: itself if its elements lie `step` apart, and else a copy."""
        dense = TRUE if self.shape == (ONE,) else _is_same(self.strides[0], const(step))
        return self if dense is TRUE else self._copy(self.shape, is_sure=dense is FALSE)

    def reshape(self, shape: Shape) -> Place:
        if shape == self.shape:
            return self
        is_view, strides = _reshaped_strides(self.shape, self.strides, shape)
        if is_view is TRUE:
            return self._view(
                ("reshape", *shape),
                strides,
                lambda x: _reshape(x, shape),
                lambda old, new: _reshape(new, shape_of(old)),
            )
        return self._copy(shape, is_sure=is_view is FALSE)

    def _copy(self, shape: Shape, is_sure: bool) -> Storage:
        copy = Storage(_reshape(self.get(), shape), row_major(shape))
        if not is_sure:
            copy.doubles = self.storage.doubles
            copy.doubles.append(copy)
        return copy


class Storage(Place):
    """An array that owns its memory.

    Where the layout is unknown, so is whether NumPy's reshape is a view or a copy. Such a reshape
    gets a storage of its own, among the `doubles` of this one. Updating one makes the others stale.
    """

    def __init__(self, value: SSAValue, strides: Sequence[Expr] | None = None) -> None:
        self.session = current()
        if strides is None:
            shape = shape_of(value)
            strides = row_major(shape) if self.session.makes_row_major else unknown_strides(shape)
        super().__init__(value, strides)
        self.storage = self.reach = self
        self.initial = value
        self.doubles = [self]
        self._is_stale = False
        self.written: set[Place] = set()

    def get(self) -> SSAValue:
        if self.session is not current():
            raise refusal("this array belongs to another call; pass it as an argument")
        if self._is_stale:
            raise refusal(
                "an array and its reshape are used after one was updated in place, and only the "
                "layout decides whether NumPy updates both; call .copy() before the reshape"
            )
        return self._value

    def set(self, value: SSAValue) -> None:
        self._value = value
        for other in self.doubles:
            other._is_stale = other is not self

    def select(self, whole: SSAValue) -> SSAValue:
        return whole

    def write_back(self) -> None:
        """Stores what has changed in the argument that this storage began as."""
        b, value, argument = builder(), self.get(), self.initial
        if value is argument:
            return
        place, last = next(iter(self.written)), value.owner
        if isinstance(last, ScatterOp) and last.base is argument:
            b.write(last.updates, argument, last.indices, last.combine)
        elif len(self.written) == 1 and _SPARSE * _count(place) <= _count(self) and self.shape:
            axes = range(len(self.shape))
            b.write(place.get(), argument, [place.select(b.iota(self.shape, i)) for i in axes])
        else:
            b.write(value, argument)


class View(Place):
    """`read` takes its value from the parent's. `merge` gives the parent's value after a write.

    A view without `merge` is read-only.
    """

    def __init__(
        self, parent: Place, strides: Sequence[Expr], read: Read, merge: Merge | None
    ) -> None:
        self.parent, self.storage = parent, parent.storage
        self.reach = self if parent.reach is parent else parent.reach
        self.read, self.merge = read, merge
        self._source = parent.get()
        super().__init__(read(self._source), strides)

    def get(self) -> SSAValue:
        source = self.parent.get()
        if source is not self._source:
            self._source, self._value = source, self.read(source)
        return self._value

    def set(self, value: SSAValue) -> None:
        if self.merge is None:
            raise refusal("this view is read-only, as it is in NumPy; assign to a .copy() of it")
        self.parent.set(self.merge(self.parent.get(), value))
        self._source, self._value = self.parent.get(), value

    def select(self, whole: SSAValue) -> SSAValue:
        return self.read(self.parent.select(whole))


def unknown_strides(shape: Shape) -> list[Expr]:
    """Strides about which nothing can be proved, and which are not taken for row-major."""
    if sum(extent != 1 for extent in shape) < 2:
        return list(row_major(shape))
    return [symbol(f"?{axis}", hint=axis + 1) for axis in range(len(shape))]


def _is_same(a: Expr, b: Expr) -> Expr:
    """TRUE or FALSE for this call, or an open condition if that depends on unknown strides."""
    if any(v.name.startswith("?") for v in a.vars | b.vars):
        return equal(a, b)
    return TRUE if is_equal(a, b) else FALSE


def _count(place: Place) -> int:
    return estimate(product(place.shape))


def _reshape(x: SSAValue, shape: Shape) -> SSAValue:
    b = builder()
    if product(shape) is not array_of(x).size:
        x = conform(b.reshape(x, [array_of(x).size]), [product(shape)])
    return b.reshape(x, shape)


def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> tuple[Expr, list[Expr]]:
    """Whether a reshape is a view (TRUE, FALSE or an open condition), and if so its strides."""
    if estimate(product(old)) == 0:
        return TRUE, list(row_major(new))
    pending = [(n, stride) for n, stride in zip(old, strides, strict=True) if n != 1]
    verdict: Expr = TRUE
    found: list[Expr] = []
    # From the last axis on, old axes are merged into a run of `held` elements that lie `stride`
    # apart. The new axes that have been placed in that run so far cover `used` of them.
    held, used, stride = ONE, ONE, ONE
    for extent in reversed(new):
        if estimate(used) == estimate(held) and extent != 1 and pending:
            is_equal(used, held)
            (held, stride), used = pending.pop(), ONE
        found.append(stride * used)
        used *= extent
        while pending and estimate(held) % estimate(used):
            outer, outer_stride = pending.pop()
            dense = _is_same(outer_stride, stride * held)
            if dense is FALSE:
                return FALSE, []
            verdict, held = verdict if dense is TRUE else dense, held * outer
    return verdict, found[::-1]


def _paste(old: SSAValue, new: SSAValue, starts: Sequence[Expr], steps: Sequence[int]) -> SSAValue:
    """`old` with `new` in the place of one of its slices."""
    if 0 in shape_of(new):
        return old
    selected = functools.partial(_select, old, new, starts, steps)
    return current().slabs.pasted(old, new, starts, selected) if {*steps} == {1} else selected()


def _select(old: SSAValue, new: SSAValue, starts: Sequence[Expr], steps: Sequence[int]) -> SSAValue:
    """`_paste` for any slice: it pads `new` to the whole shape, and chooses for each element."""
    b, whole, part = builder(), shape_of(old), shape_of(new)
    covered = b.constant(True, BOOL, part)
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
        covered, new = (_spread(x, axis, start, step, whole[axis]) for x in (covered, new))
    return b.map("where", covered, new, old)


def _spread(x: SSAValue, axis: int, start: Expr, step: int, extent: Expr) -> SSAValue:
    """Zeros, with element i of `x` at `start + i * step` of the `extent` along `axis`."""
    b, shape = builder(), shape_of(x)
    count, head, tail = shape[axis], shape[:axis], shape[axis + 1 :]

    def along(value: Expr, rank: int = len(shape), at: int = axis) -> list[Expr]:
        return [value if i == at else ZERO for i in range(rank)]

    if step < 0:
        x = b.slice(x, along(count - 1), [-1 if i == axis else 1 for i in range(len(shape))], shape)
        start, step = start + (count - 1) * step, -step
    span = (count - 1) * step + 1
    if step > 1 and count != 1:
        gaps = along(ONE * (step - 1), len(shape) + 1, axis + 1)
        x = b.pad(b.reshape(x, [*head, count, 1, *tail]), [0] * len(gaps), gaps)
        x = b.reshape(x, [*head, count * step, *tail])
        x = b.slice(x, along(ZERO), [1] * len(shape), [*head, span, *tail])
    return x if span is extent else b.pad(x, along(start), along(extent - start - span))

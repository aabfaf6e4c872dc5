"""Tensor ops that only move elements. Each says where an element of its result comes from."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Attribute

from fuser.dialects.fields import EXPRS, INT, INTS, NUMBER
from fuser.dialects.index import FALSE, Expr, all_of, flatten, less, product, total, unflatten
from fuser.dialects.op import Op, Operand, Operands, Prop
from fuser.dialects.tensor.compute import TensorOp
from fuser.dialects.types import Array, array_of

Index = Sequence[Expr]


class ViewOp(TensorOp):
    """An op whose element at an index is its source's at `source_index(index)`."""

    source = Operand("array")

    def source_index(self, index: Index) -> Index:
        raise NotImplementedError

    def shaped(self, shape: Sequence[Expr]) -> Sequence[Attribute]:
        self.check(all(extent.hi >= 0 for extent in shape), f"{list(shape)} is no shape")
        return [Array.of(shape, array_of(self.source).dtype).ir]


class BroadcastOp(ViewOp):
    """Adds axes. Axis i of the source becomes axis `axes[i]` of `shape`, and keeps its extent."""

    name = "tensor.broadcast"
    syntax = "$source to $shape axes $axes"
    shape = Prop(EXPRS)
    axes = Prop(INTS)

    def infer(self) -> Sequence[Attribute]:
        self.check_axes(self.axes, len(self.shape))
        kept = tuple(self.shape[axis] for axis in self.axes)
        self.check(kept == array_of(self.source).shape, f"the source's shape is not {list(kept)}")
        return self.shaped(self.shape)

    def source_index(self, index: Index) -> Index:
        return [index[axis] for axis in self.axes]


class ReshapeOp(ViewOp):
    """The same elements, in row-major order, under another shape."""

    name = "tensor.reshape"
    syntax = "$source to $shape"
    shape = Prop(EXPRS)

    def infer(self) -> Sequence[Attribute]:
        old, new = array_of(self.source).size, product(self.shape)
        self.check(old is new, f"{old} elements cannot become {new}")
        return self.shaped(self.shape)

    def source_index(self, index: Index) -> Index:
        """Runs of axes that have the same elements on both sides are mapped apart.

        An index that may lie outside one run, as under a concat, then spoils no other run.
        """
        old, found, start = array_of(self.source).shape, list[Expr](), 0
        ends = {product(old[:end]): end for end in range(1, len(old))}
        for stop in range(1, len(self.shape)):
            if (end := ends.get(product(self.shape[:stop]), 0)) > len(found):
                flat = flatten(index[start:stop], self.shape[start:stop])
                found, start = [*found, *unflatten(flat, old[len(found) : end])], stop
        return [*found, *unflatten(flatten(index[start:], self.shape[start:]), old[len(found) :])]


class PermuteOp(ViewOp):
    """Reorders axes, as `np.transpose` does."""

    name = "tensor.permute"
    syntax = "$source by $order"
    order = Prop(INTS)

    def infer(self) -> Sequence[Attribute]:
        shape = array_of(self.source).shape
        self.check(sorted(self.order) == list(range(len(shape))), "needs each axis once")
        return self.shaped([shape[axis] for axis in self.order])

    def source_index(self, index: Index) -> Index:
        return [index[self.order.index(axis)] for axis in range(len(index))]


class SliceOp(ViewOp):
    """Along each axis, element i is the source's `start + i * step`, which must be in range."""

    name = "tensor.slice"
    syntax = "$source from $starts step $steps to $shape"
    starts = Prop(EXPRS)
    steps = Prop(INTS)
    shape = Prop(EXPRS)

    def infer(self) -> Sequence[Attribute]:
        whole = array_of(self.source).shape
        ranks = {len(whole), len(self.starts), len(self.steps), len(self.shape)}
        self.check(len(ranks) == 1, "needs a start, a step and an extent for each axis")
        if 0 not in self.shape:
            last = self.source_index([extent - 1 for extent in self.shape])
            for end, extent in zip((*self.starts, *last), whole * 2, strict=True):
                self.check(_within(end, extent) is not FALSE, f"{end} is outside [0, {extent})")
        return self.shaped(self.shape)

    def source_index(self, index: Index) -> Index:
        return [s + i * step for s, i, step in zip(self.starts, index, self.steps, strict=True)]


class PadOp(TensorOp):
    """Surrounds the source with `value`: `before[i]` elements ahead on axis i, `after[i]` past."""

    name = "tensor.pad"
    syntax = "$source before $before after $after with $value"
    source = Operand("array")
    before = Prop(EXPRS)
    after = Prop(EXPRS)
    value = Prop(NUMBER)

    def infer(self) -> Sequence[Attribute]:
        source = array_of(self.source)
        self.check(source.rank == len(self.before) == len(self.after), "needs widths for each axis")
        self.check(all(w.hi >= 0 for w in (*self.before, *self.after)), "a width is negative")
        self.check(source.dtype.can_round(self.value), f"{self.value} is no integer")
        shape = map(total, zip(self.before, source.shape, self.after, strict=True))
        return [Array.of(list(shape), source.dtype).ir]

    def source_index(self, index: Index) -> tuple[Index, Expr]:
        """The source's index, and whether it is in range."""
        inner = [i - width for i, width in zip(index, self.before, strict=True)]
        return inner, all_of(map(_within, inner, array_of(self.source).shape))


class ConcatOp(TensorOp):
    """Joins arrays along an axis."""

    name = "tensor.concat"
    syntax = "$args along $axis"
    args = Operands("array")
    axis = Prop(INT)

    def infer(self) -> Sequence[Attribute]:
        parts = [array_of(arg) for arg in self.args]
        self.check(parts, "needs an operand")
        self.check_axes([self.axis], min(part.rank for part in parts))
        others = {(p.dtype, p.shape[: self.axis], p.shape[self.axis + 1 :]) for p in parts}
        self.check(len(others) == 1, f"operands may differ only along axis {self.axis}")
        dtype, head, tail = others.pop()
        return [Array.of([*head, total(p.shape[self.axis] for p in parts), *tail], dtype).ir]

    def source_indices(self, index: Index) -> list[tuple[Index, Expr]]:
        """For each operand its index, and whether that is in range."""
        found: list[tuple[Index, Expr]] = []
        at = index[self.axis]
        for arg in self.args:
            extent = array_of(arg).shape[self.axis]
            found.append(([*index[: self.axis], at, *index[self.axis + 1 :]], _within(at, extent)))
            at -= extent
        return found


def _within(i: Expr, extent: Expr) -> Expr:
    return all_of([less(-1, i), less(i, extent)])


OPS: list[type[Op]] = [BroadcastOp, ReshapeOp, PermuteOp, SliceOp, PadOp, ConcatOp]

"""Afterwards no view is the identity or follows one of its kind, and broadcasts come last.

    %a = tensor.broadcast %x to [4, 8] axes [1]
    %b = tensor.permute %a by [1, 0]               ->    %b = tensor.broadcast %x to [8, 4] axes [0]

A slice that lies within one part of a concat or a pad becomes a slice of that part, or a
constant. An assignment to a slice arrives as a `where` between new and old values. A slice of that
`where` which lies wholly inside or outside the assigned part reads the new or the old ones alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import Number
from fuser.dialects.index import FALSE, ONE, TRUE, ZERO, Expr, all_of, product
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import TensorOp
from fuser.dialects.tensor.views import (
    BroadcastOp,
    ConcatOp,
    PadOp,
    PermuteOp,
    ReshapeOp,
    SliceOp,
)
from fuser.passes.tensor.graph import (
    any_index,
    is_empty,
    literal,
    operands_of,
    origin,
    without_ones,
)
from fuser.passes.tensor.rewriting import Replacement, rewrite


@dataclass(frozen=True)
class MergeViews(ModulePass):
    name = "merge-views"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, TensorOp, merge_view)


def merge_view(b: Builder, op: TensorOp) -> Replacement:
    if is_empty(op.result):
        return None
    match op:
        case ReshapeOp():
            return _reshape(b, op)
        case PermuteOp():
            return _permute(b, op)
        case BroadcastOp():
            return _broadcast(b, op)
        case SliceOp():
            return _slice(b, op)
        case PadOp() if op.array.shape == shape_of(op.source):
            return op.source
        case ConcatOp() if len(op.args) == 1:
            return op.args[0]
    return None


def _reshape(b: Builder, op: ReshapeOp) -> Replacement:
    inner = op.source.owner
    if op.shape == shape_of(op.source):
        return op.source
    if isinstance(inner, ReshapeOp):
        return b.reshape(inner.source, op.shape)
    if isinstance(inner, BroadcastOp) and (axes := _axes_after_reshape(inner, op)) is not None:
        return b.broadcast(b.reshape(inner.source, [op.shape[a] for a in axes]), op.shape, axes)
    return None


def _axes_after_reshape(inner: BroadcastOp, op: ReshapeOp) -> list[int] | None:
    """The axes of `op` along which `inner` varies, unless it mixes those with stretched ones."""
    if list(inner.axes) != sorted(inner.axes):
        return None
    runs: list[tuple[bool, Expr]] = []
    for axis, extent in enumerate(inner.shape):
        if extent is not ONE:
            varies = axis in inner.axes
            runs.append((varies, extent * (runs.pop()[1] if runs and runs[-1][0] == varies else 1)))
    axes: list[int] = []
    rest = [axis for axis, extent in enumerate(op.shape) if extent is not ONE]
    for varies, size in runs:
        taken: list[int] = []
        while product(op.shape[axis] for axis in taken) is not size:
            if not rest:
                return None
            taken.append(rest.pop(0))
        axes += taken if varies else []
    return axes


def _permute(b: Builder, op: PermuteOp) -> Replacement:
    inner, shape = op.source.owner, shape_of(op.source)
    moved = [axis for axis in op.order if shape[axis] is not ONE]
    if moved == sorted(moved):
        return b.reshape(op.source, op.array.shape)
    if isinstance(inner, PermuteOp):
        return b.permute(inner.source, [inner.order[axis] for axis in op.order])
    if isinstance(inner, BroadcastOp):
        return b.broadcast(inner.source, op.array.shape, [op.order.index(a) for a in inner.axes])
    return None


def _broadcast(b: Builder, op: BroadcastOp) -> Replacement:
    inner, shape = op.source.owner, shape_of(op.source)
    if list(op.axes) != sorted(op.axes):
        order = sorted(range(len(shape)), key=op.axes.__getitem__)
        return b.broadcast(b.permute(op.source, order), op.shape, sorted(op.axes))
    if without_ones(op.shape) == without_ones(shape):
        return b.reshape(op.source, op.shape)
    if isinstance(inner, BroadcastOp):
        return b.broadcast(inner.source, op.shape, [op.axes[axis] for axis in inner.axes])
    if ONE in shape:
        axes = [axis for axis in op.axes if op.shape[axis] is not ONE]
        return b.broadcast(b.reshape(op.source, without_ones(shape)), op.shape, axes)
    return None


def _slice(b: Builder, op: SliceOp) -> Replacement:
    inner = op.source.owner
    forward = all(step == 1 or n is ONE for step, n in zip(op.steps, op.shape, strict=True))
    if op.shape == shape_of(op.source) and forward and all(s is ZERO for s in op.starts):
        return op.source
    if isinstance(inner, SliceOp):
        steps = [outer * step for outer, step in zip(op.steps, inner.steps, strict=True)]
        return b.slice(inner.source, inner.source_index(op.starts), steps, op.shape)
    if isinstance(inner, BroadcastOp):
        starts, shape = inner.source_index(op.starts), inner.source_index(op.shape)
        part = b.slice(inner.source, starts, [op.steps[axis] for axis in inner.axes], shape)
        return b.broadcast(part, op.shape, inner.axes)
    if isinstance(inner, PadOp):
        _, inside = inner.source_index(op.source_index(any_index(op.shape)))
        if inside is FALSE:
            return b.constant(inner.value, op.array.dtype, op.shape)
    if isinstance(inner, ConcatOp | PadOp):
        return _slice_of_part(b, op, inner)
    return _slice_of_choice(b, op)


def _slice_of_choice(b: Builder, op: SliceOp) -> Replacement:
    """Looks past each `where` whose condition is the same throughout the slice."""
    source, index = op.source, op.source_index(any_index(op.shape))
    while (args := operands_of(source, "where")) and (holds := _number(args[0], index)) is not None:
        source = args[1] if holds else args[2]
    return None if source is op.source else b.slice(source, op.starts, op.steps, op.shape)


def _number(value: SSAValue, index: Sequence[Expr]) -> Number | None:
    """The constant that `value` is wherever `index` is in range, if pads and views show one."""
    found: set[Number | None] = set()
    while True:
        value, index = origin(value, index)
        if not isinstance(pad := value.owner, PadOp):
            found.add(literal(value))
            break
        value, (index, inside) = pad.source, pad.source_index(index)
        if inside is not TRUE:
            found.add(pad.value)
        if inside is FALSE:
            break
    return found.pop() if len(found) == 1 else None


def _slice_of_part(b: Builder, op: SliceOp, inner: ConcatOp | PadOp) -> Replacement:
    """A slice whose first and last elements come from the same operand lies within that one."""
    first, last = (
        inner.source_indices(at) if isinstance(inner, ConcatOp) else [inner.source_index(at)]
        for at in (op.starts, op.source_index([extent - 1 for extent in op.shape]))
    )
    for part, (starts, has_first), (_, has_last) in zip(inner.operands, first, last, strict=True):
        if all_of([has_first, has_last]) is TRUE:
            return b.slice(part, starts, op.steps, op.shape)
    return None

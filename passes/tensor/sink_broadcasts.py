"""Afterwards an elementwise op has only the axes along which one of its operands varies.

    %w = tensor.broadcast %v to [64, 8] axes [1]  ->  %e = tensor.map exp(%v)
    %y = tensor.map exp(%w)                           %y = tensor.broadcast %e to [64, 8] axes [1]

Axes of extent 1 that a reshape added, as `keepdims` does, are treated alike.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, MapOp, TensorOp
from fuser.dialects.tensor.views import BroadcastOp, ReshapeOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.graph import literal, without_ones
from fuser.passes.tensor.merge_views import merge_view
from fuser.passes.tensor.rewriting import Replacement, rewrite


@dataclass(frozen=True)
class SinkBroadcasts(ModulePass):
    name = "sink-broadcasts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, TensorOp, _sink)


def _sink(b: Builder, op: TensorOp) -> Replacement:
    if not isinstance(op, MapOp | CastOp):
        return merge_view(b, op)
    shape = op.array.shape
    sources = [_source(operand) for operand in op.operands]
    varying = sorted({axis for _, axes in sources for axis in axes})
    if len(varying) == len(shape) or all(literal(x) is not None for x in op.operands):
        return None
    small = [shape[axis] for axis in varying]
    args = [
        b.constant(value, dtype_of(x), small)
        if (value := literal(x)) is not None
        else b.broadcast(x, small, [varying.index(axis) for axis in axes])
        for x, axes in sources
    ]
    result = b.map(op.op, *args) if isinstance(op, MapOp) else b.cast(args[0], op.dtype)
    return b.broadcast(result, shape, varying)


def _source(value: SSAValue) -> tuple[SSAValue, list[int]]:
    """What `value` repeats, and the axes of `value` that it has."""
    op, shape = value.owner, shape_of(value)
    if literal(value) is not None:
        return value, []
    if isinstance(op, BroadcastOp):
        return op.source, list(op.axes)
    if isinstance(op, ReshapeOp) and list(shape_of(op.source)) == without_ones(shape):
        return op.source, [axis for axis, extent in enumerate(shape) if extent is not ONE]
    return value, list(range(len(shape)))

"""A kernel that only stores a concat stores each part instead, straight into its place.

    %y = tensor.concat (%a, %b) along 0    ->    tensor.write %a to %out at(0, 1, ...)
    tensor.write %y to %out                      tensor.write %b to %out at(n, n + 1, ...)

An element of a concat computes every part and selects one. Parts that are written each compute only
themselves, and those of one shape share their loads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import estimate, expr
from fuser.dialects.op import ops_in, walk
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, ProductOp, ReduceOp
from fuser.dialects.tensor.host import KernelOp, WriteOp
from fuser.dialects.tensor.ordered import OrderedOp
from fuser.dialects.tensor.views import ConcatOp, PermuteOp, ReshapeOp, ViewOp
from fuser.dialects.types import Array, array_of
from fuser.passes.tensor.rewriting import replace
from fuser.passes.tensor.segmentation.layout import view_strides

MIN_RUN = 32
"""The fewest adjacent bytes that a part may be written in: one sector."""
Step = CastOp | ReshapeOp | PermuteOp


@dataclass(frozen=True)
class WriteConcatParts(ModulePass):
    name = "write-concat-parts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in walk(op, KernelOp):
            ops = ops_in(kernel.body)
            if not any(isinstance(inner, ReduceOp | ProductOp | OrderedOp) for inner in ops):
                for inner in ops:
                    if isinstance(inner, WriteOp) and not inner.indices:
                        _split(inner)


def _split(write: WriteOp) -> None:
    value, steps = write.value, list[Step]()
    while value.has_one_use() and isinstance(value.owner, Step):
        steps.append(value.owner)
        value = value.owner.source
    concat, target = value.owner, array_of(write.target)
    if not (isinstance(concat, ConcatOp) and value.has_one_use() and write.target.has_one_use()):
        return
    if _shortest_run(concat, steps, target) < MIN_RUN:
        return
    b, rank, start = Builder(write), concat.array.rank, expr(0)
    places = [_undo(b, b.iota(target.shape, axis), steps) for axis in range(target.rank)]
    for part in concat.args:
        starts = [start if axis == concat.axis else 0 for axis in range(rank)]
        start += shape_of(part)[concat.axis]
        at = [b.slice(place, starts, [1] * rank, shape_of(part)) for place in places]
        for cast in (step for step in reversed(steps) if isinstance(step, CastOp)):
            part = b.cast(part, cast.dtype)
        b.write(part, write.target, at)
    replace(write, ())


def _undo(b: Builder, x: SSAValue, steps: Sequence[Step]) -> SSAValue:
    """`x` under the inverses of the views among `steps`, which are listed last first."""
    for step in steps:
        if isinstance(step, ReshapeOp):
            x = b.reshape(x, shape_of(step.source))
        elif isinstance(step, PermuteOp):
            x = b.permute(x, [step.order.index(axis) for axis in range(len(step.order))])
    return x


def _shortest_run(concat: ConcatOp, steps: Sequence[Step], target: Array) -> int:
    """How many bytes of `target` in a row come from one part, at least."""
    scratch, strides = Builder(), target.strides
    _undo(scratch, scratch.argument(target), steps)
    for view in walk(scratch.block, ViewOp):
        if (viewed := view_strides(view, strides)) is None:
            return 0
        strides = viewed
    extent = min(estimate(shape_of(part)[concat.axis]) for part in concat.args)
    return extent * abs(estimate(strides[concat.axis])) * target.dtype.size

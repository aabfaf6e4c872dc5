"""What a guard on an axis tests, and whether a stage skips its work or fills in 0 where it fails."""

from __future__ import annotations

from fuser.dialects.index import TRUE, Expr, Var, all_of, less
from fuser.dialects.iterdomain.stages import PARALLEL_KINDS
from fuser.dialects.kernel.control import Launch, extent_of
from fuser.passes.iterdomain import axes
from fuser.passes.iterdomain.launch import dimensions
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value


def in_range(stage: Stage, axis: Var, launch: Launch) -> Expr:
    """Whether `axis` is within its extent, in terms of the stage's loops or of the launch."""
    kind = dict(stage.loops).get(axis)
    if kind in PARALLEL_KINDS:
        assert kind is not None
        bound = stage.bindings.get(kind) is axis
        return less(dimensions(launch)[kind], extent_of(axis)) if bound else TRUE
    value = stage.axis_values()[axis]
    return all_of([less(-1, value), less(value, extent_of(axis))])


def reads_own_point(read: Value) -> bool:
    """Whether `read` is unmasked, and at the reader's own value of each of the source's axes."""
    return read.mask is TRUE and read.index == read.stage.keeps


def fills(stage: Stage, axis: Var) -> bool:
    """Whether `axis` out of range means only that there is no source, while the buffer has room.

    That is so for a copy; and for what stmatrix stores, since no thread can stay out of that.
    """
    by_warp = any(kind == "matrix" for _, kind in stage.loops)
    if stage.memory != "shared" or not (stage.is_copy or by_warp) or not stage.values:
        return False
    is_loop = axis in dict(stage.loops)
    return not is_loop and axis not in axes.descendants(stage.transforms, stage.layout)

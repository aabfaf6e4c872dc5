"""What a guard on an axis tests, and whether a stage skips or fills in 0 where it fails."""

from __future__ import annotations

from fuser.dialects.index import ONE, TRUE, ZERO, Expr, Var, all_of, less, row_major, substitute
from fuser.dialects.iterdomain.axes import SplitOp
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
        return less(dimensions(launch).get(kind, ZERO), extent_of(axis)) if bound else TRUE
    value = stage.axis_values()[axis]
    if whole_vectors(stage) is axis:
        array, lane = stage.values[0].stage.array, stage.loops[-1].axis
        assert array is not None
        offset = substitute(array.offset(stage.values[0].index), stage.axis_values())
        starts = less(substitute(value, {lane: ZERO}), extent_of(axis))
        return all_of([starts, less(-1, offset), less(offset, array.size)])
    return all_of([less(-1, value), less(value, extent_of(axis))])


def whole_vectors(stage: Stage) -> Var | None:
    """The shifted axis, if any, at whose ends a copy takes whole vectors and not just its elements.

    The rest of such a vector belongs to a neighbouring row, and is never used. So the source must
    have no gaps and no writer, and only the ends of the whole array need a test for each element.
    """
    if not stage.loops or stage.loops[-1].kind != "vectorize" or stage.layout or stage.writes:
        return None
    lane = stage.loops[-1].axis
    split = stage.schedule.axes.made_by.get(lane)
    if not isinstance(split, SplitOp) or split.shift is ZERO or split.outputs[1] is not lane:
        return None
    read = stage.values[0]
    if not stage.is_copy or read.stage.array is None or read.binds or read.mask is not TRUE:
        return None
    array = read.stage.array
    steps = sorted(zip(array.strides, array.shape, strict=True), key=lambda s: -s[0].hi)
    strides, shape = zip(
        *[step for step in steps if step[1] is not ONE] or [(ONE, ONE)], strict=True
    )
    written = any(w.stage is read.stage for other in stage.schedule.stages for w in other.writes)
    return split.axis if strides == row_major(shape) and not written else None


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
    if whole_vectors(stage) is not None:  # It skips what lies past the array, so it fills nothing.
        return False
    is_loop = axis in dict(stage.loops)
    return not is_loop and axis not in axes.descendants(stage.transforms, stage.layout)

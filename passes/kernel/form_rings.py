"""After `form-rings`, no buffer that threads fill has `stages`: it has slots, and a `kernel.ring`.

Its loop is the innermost that holds both its fill and its reads. `lower-tma` forms the other rings.

    %s = kernel.alloc : <[64], ...> stages 3    %s = kernel.alloc : <[192], ...>
    kernel.for i < n {                          %ring = kernel.ring 3 of (%s)
      fill(%s)                                  kernel.for i < n {
      use(%s)                                     kernel.ring_acquire %ring
    }                                             fill(%s, from i mod 3 * 64 on)
                                                  kernel.ring_commit %ring
                                                  kernel.ring_wait %ring
                                                  use(%s, from i mod 3 * 64 on)
                                                  kernel.ring_release %ring
                                                }
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.kernel.control import ForOp
from fuser.dialects.kernel.memory import AllocOp
from fuser.dialects.kernel.rings import (
    RingAcquireOp,
    RingCommitOp,
    RingOp,
    RingReleaseOp,
    RingWaitOp,
)
from fuser.dialects.navigation import ancestors, block_of, reindex, replace, users
from fuser.dialects.op import Op, set_name, walk
from fuser.dialects.types import FULL_ALIGNMENT, Array
from fuser.passes.kernel.common.edits import (
    common_block,
    end_of_use,
    has_own_synchronisation,
    label,
    span_in,
)
from fuser.passes.kernel.common.slices import writers
from fuser.passes.kernel.common.slots import pitch


@dataclass(frozen=True)
class FormRings(ModulePass):
    name = "form-rings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for alloc in walk(op, AllocOp):
            if not has_own_synchronisation(alloc.result):
                if alloc.specialized:
                    _refuse(alloc, 'only a stage with via="tma" can be warp specialized')
                if alloc.stages > 1:
                    _form(alloc)


def _refuse(alloc: AllocOp, reason: str) -> NoReturn:
    raise ScheduleError(f"{label(alloc.result)} cannot be a circular buffer: {reason}", alloc.where)


def _form(alloc: AllocOp) -> None:
    """The buffer has a loop, and so a ring, in each branch that `unswitch` has made."""
    buffer, array, slots = alloc.result, alloc.array, alloc.stages
    accesses, fills = users(buffer), writers(buffer)
    if array.memory == "global":
        _refuse(alloc, "it is in global memory")
    reading = {loop for op in accesses if op not in fills for loop in ancestors(op)}
    loops: dict[ForOp, list[Op]] = {}
    for fill in fills:
        around = [op for op in ancestors(fill) if isinstance(op, ForOp) and op in reading]
        repeating = [loop for loop in around if loop.extent.hi > 1]
        if not around:
            _refuse(alloc, "no serial loop holds both its fill and its reads; inline it into one")
        loops[(repeating or around)[0]] = []
    step = pitch(alloc, FULL_ALIGNMENT)
    for op in accesses:
        holders = [loop for loop in ancestors(op) if isinstance(loop, ForOp) and loop in loops]
        if len(holders) != 1:
            _refuse(alloc, "its values outlive an iteration of the loop that fills it")
        loops[holders[0]].append(op)
        reindex(op, buffer, (holders[0].var % slots * step).__add__)
    larger = Array.of([step * slots], array.dtype, memory=array.memory)
    whole = AllocOp(type=larger.ir, swizzle=alloc.swizzle)
    whole.location, whole.result.name_hint = alloc.location, buffer.name_hint
    anchor = next((loop for loop in ancestors(alloc) if loop in loops), alloc)
    block_of(anchor).insert_op_before(whole, anchor)
    buffer.replace_all_uses_with(whole.result)
    replace(alloc, [])
    for loop, inside in loops.items():
        block_of(loop).insert_op_before(ring := RingOp(slots, [whole.result]), loop)
        ring.location, block = whole.location, common_block(inside)
        set_name(handle := ring.result, "ring")
        filling, last = span_in(block, set(inside) & set(fills)), span_in(block, inside)[-1]
        block.insert_op_after(RingReleaseOp(handle), end_of_use(last))
        block.insert_op_before(RingAcquireOp(handle), filling[0])
        block.insert_ops_after([RingCommitOp(handle), RingWaitOp(handle)], end_of_use(filling[-1]))

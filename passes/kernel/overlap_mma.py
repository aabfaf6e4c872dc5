"""After `overlap-mma`, a loop that only multiplies out of a ring keeps one batch of wgmma running.

It waits for the batch before the one that it has just issued, and frees that batch's slot. The ring
needs a producer of its own, and enough slots to spare one.

    kernel.for k < n {                      kernel.for k < n {
      wait for slot s; multiply               wait for slot s; multiply
      kernel.wait mma                         kernel.wait mma pending 1
      free slot s                             free the slot that is held, if any; hold s
    }                                       }
                                            kernel.wait mma
                                            free the slot that is held, if any
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import I32
from fuser.dialects.index import ZERO, Expr, all_of, bounded, less
from fuser.dialects.kernel.control import ForOp, IfOp
from fuser.dialects.kernel.hopper import MBarrierArriveOp, PinOp, TmaLoadOp, WgmmaOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, MemoryOp, StoreOp, alloc_of
from fuser.dialects.kernel.sync import WaitOp
from fuser.dialects.navigation import ancestors, block_of, replace
from fuser.dialects.op import Op, set_name, walk
from fuser.dialects.scalar import BindOp, CastOp, IndexOp
from fuser.dialects.types import Array

MIN_STAGES = 4


@dataclass(frozen=True)
class OverlapMma(ModulePass):
    name = "overlap-mma"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for wait in walk(op, WaitOp):
            loop = next((outer for outer in ancestors(wait) if isinstance(outer, ForOp)), None)
            release = wait.next_op
            if wait.queue == "mma" and loop is not None and isinstance(release, IfOp):
                arrival = release.then.first_op
                if isinstance(arrival, MBarrierArriveOp) and _only_multiplies(loop, arrival):
                    _overlap(loop, wait, release, arrival)


def _only_multiplies(loop: ForOp, arrival: MBarrierArriveOp) -> bool:
    ring, products = alloc_of(arrival.barriers), walk(loop, WgmmaOp)
    filled = {load.buffer for load in walk(loop, TmaLoadOp) if load.barriers is arrival.barriers}
    held = {product.accumulator for product in products}
    others = [op for op in walk(loop, MemoryOp) if not isinstance(op, WgmmaOp | PinOp)]
    return (
        ring is not None
        and ring.specialized
        and ring.stages >= MIN_STAGES
        and len(walk(loop, WaitOp)) == 1
        and all({product.a, product.b} <= filled for product in products)
        and all(held.isdisjoint(op.operands) for op in others)
    )


def _overlap(loop: ForOp, wait: WaitOp, release: IfOp, arrival: MBarrierArriveOp) -> None:
    """No empty mbarrier has the number 0, so that stands for none."""
    cell = AllocOp(type=Array.of([1], I32, memory="local").ir)
    set_name(cell.result, "held")

    def hold(slot: Expr) -> list[Op]:
        wide = IndexOp(slot)
        narrow = CastOp(wide.result, type=I32.ir)
        return [wide, narrow, StoreOp(narrow.result, cell.result, ZERO)]

    def free(name: str) -> list[Op]:
        slot, load = bounded(f"{loop.var}.{name}", 0, arrival.slot.hi), LoadOp(cell.result, ZERO)
        late = MBarrierArriveOp(arrival.barriers, slot, arrival.peer)
        branch = IfOp(all_of([release.condition, less(0, slot)]), [late])
        return [load, BindOp(load.result, slot), branch]

    pins = [PinOp(held) for held in dict.fromkeys(op.accumulator for op in walk(loop, WgmmaOp))]
    block_of(loop).insert_ops_before([cell, *hold(ZERO)], loop)
    block_of(loop).insert_ops_after([WaitOp("mma"), *free("last"), *pins], loop)
    wait.pending = 1
    replace(release, [*free("held"), *hold(arrival.slot)])

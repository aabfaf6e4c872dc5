"""After `prefetch-tma`, a ring of n slots with no warp of its own is filled n - 1 turns ahead.

A fill keeps its guards, and is skipped past the end of the loop, so any trip count is valid.

    kernel.for i < n {                          kernel.for i < min(n, 3) { fill(i) }
      fill(i)                                   kernel.for i < n {
      use(i)                                      kernel.if i + 3 < n { fill(i + 3) }
    }                                             use(i)
                                                }
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import FALSE, less, loop_var, minimum
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp
from fuser.dialects.navigation import ancestors, block_of, replace
from fuser.dialects.op import ops_in, walk
from fuser.passes.kernel.tiles.rings import is_self_contained, outline, producers


@dataclass(frozen=True)
class PrefetchTma(ModulePass):
    name = "prefetch-tma"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            for fill, mbarriers in producers(func).items():
                if mbarriers.stages > 1 and not mbarriers.specialized:
                    _prefetch(fill, mbarriers.stages - 1)
                mbarriers.stages = 1


def _prefetch(fill: IfOp, distance: int) -> None:
    loop = next(op for op in ancestors(fill) if isinstance(op, ForOp))
    if not is_self_contained(fill, loop):
        raise ScheduleError(
            "TMA cannot run ahead to where data that is yet to be read says", fill.where
        )
    body = ops_in(loop.body)
    early = loop_var(f"{loop.var}.early", minimum(loop.extent, distance))
    block_of(loop).insert_op_before(ForOp(early, outline(body, [fill], {loop.var: early})), loop)
    ahead = loop.var + distance
    if (in_range := less(ahead, loop.extent)) is not FALSE:
        loop.body.insert_op_before(
            IfOp(in_range, outline(body, [fill], {loop.var: ahead})), body[0]
        )
    replace(fill, [])

"""After `insert-proxy-fences`, wgmma sees the operands that threads wrote with ordinary ops.

`insert-syncs` has put a barrier between such a write and the wgmma. Writers fence before it.

    kernel.store %v to %a[...]                  kernel.store %v to %a[...]
    kernel.barrier block                        kernel.fence proxy
    kernel.wgmma 64 of %a[...] ...              kernel.barrier block
                                                kernel.wgmma 64 of %a[...] ...
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.hopper import FenceOp, TmaOp, WgmmaOp
from fuser.dialects.kernel.memory import MemoryOp
from fuser.dialects.kernel.sync import BarrierOp
from fuser.dialects.navigation import block_of
from fuser.dialects.op import walk


@dataclass(frozen=True)
class InsertProxyFences(ModulePass):
    name = "insert-proxy-fences"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            ops = walk(func, MemoryOp)
            operands = {b for mma in ops if isinstance(mma, WgmmaOp) for b in (mma.a, mma.b)}
            if all(isinstance(w, TmaOp) or operands.isdisjoint(w.writes) for w in ops):
                continue
            for barrier in walk(func, BarrierOp):
                before = barrier.prev_op
                if not (isinstance(before, FenceOp) and before.kind == "proxy"):
                    block_of(barrier).insert_op_before(FenceOp("proxy"), barrier)

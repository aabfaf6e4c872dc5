"""After `insert-proxy-fences`, wgmma sees the operands that threads wrote with ordinary ops.

`insert-syncs` has put a barrier between such a write and the wgmma. Writers fence before it.

    kernel.store %v to %a[...]                  kernel.store %v to %a[...]
    kernel.barrier block                        kernel.fence proxy
    kernel.mma ... of %a[...] ...               kernel.barrier block
                                                kernel.mma ... of %a[...] ...
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.hopper import FenceOp
from fuser.dialects.kernel.memory import MemoryOp
from fuser.dialects.kernel.sync import BarrierOp
from fuser.dialects.navigation import block_of
from fuser.dialects.op import walk
from fuser.passes.kernel.common.edits import has_own_synchronisation, memory_of


@dataclass(frozen=True)
class InsertProxyFences(ModulePass):
    name = "insert-proxy-fences"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            ops = walk(func, MemoryOp)
            special = [op for op in ops if op.uses_async_proxy]
            operands = {b for op in special for b in op.reads if memory_of(b) == "shared"}
            written = {b for op in ops if not op.uses_async_proxy for b in op.writes}
            if all(map(has_own_synchronisation, operands & written)):
                continue
            for barrier in walk(func, BarrierOp):
                before = barrier.prev_op
                if not (isinstance(before, FenceOp) and before.kind == "proxy"):
                    block_of(barrier).insert_op_before(FenceOp("proxy"), barrier)

"""Which variables may differ between the threads of a block, and so where they may part ways."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.index import Var
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, LetOp
from fuser.dialects.kernel.memory import LoadOp
from fuser.dialects.op import Op, walk
from fuser.dialects.scalar import BindOp, ScalarOp
from fuser.passes.kernel.common.edits import memory_of


class Divergence:
    """`varying` holds the thread indices, and variables computed from them or from registers."""

    def __init__(self, func: FuncOp) -> None:
        self.varying: set[Var] = {v for v in func.launch.tids if v.hi}
        uniform: set[SSAValue] = set()
        for op in walk(func, Op):
            if isinstance(op, LetOp | ScalarOp | LoadOp):
                same = all(self.varying.isdisjoint(e.vars) for e in op.exprs())
                if isinstance(op, LoadOp):
                    same = same and memory_of(op.buffer) != "local"
                else:
                    same = same and uniform.issuperset(op.operands)
                if same:
                    uniform.update(op.results)
                elif isinstance(op, LetOp | BindOp):
                    self.varying.add(op.var)

    def diverges(self, op: Op) -> bool:
        """Whether this is a branch or a loop that the threads of a block may not run alike."""
        if not isinstance(op, IfOp | ForOp):
            return False
        test = op.condition if isinstance(op, IfOp) else op.extent
        return not self.varying.isdisjoint(test.vars)

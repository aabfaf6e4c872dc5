"""Chooses the values to store."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.op import ops_in
from fuser.dialects.tensor.compute import MatmulOp, ReduceOp
from fuser.dialects.tensor.host import FuncOp
from fuser.dialects.tensor.views import ViewOp


def choose_cuts(function: FuncOp) -> set[SSAValue]:
    cuts: set[SSAValue] = set()
    for op in ops_in(function.body):
        if isinstance(op, ReduceOp | MatmulOp):
            cuts.update(result for result in op.results if result.first_use is not None)
        if isinstance(op, MatmulOp):
            for value in op.operands:
                while isinstance(value.owner, ViewOp):
                    value = value.owner.source
                cuts.add(value)
    return cuts

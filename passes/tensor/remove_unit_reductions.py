"""Afterwards no `tensor.reduce` or `tensor.scan` runs along only axes of extent 1.

    %s = tensor.reduce sum(%x) over [1]    ->    %s = tensor.reshape %x to [8]      (%x is [8, 1])

A state of several parts is still merged once, so the variance of one infinity is NaN.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE
from fuser.dialects.reducers import REDUCERS
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import ReduceOp, ScanOp, TensorOp
from fuser.passes.tensor.rewriting import Replacement, rewrite


@dataclass(frozen=True)
class RemoveUnitReductions(ModulePass):
    name = "remove-unit-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, TensorOp, _remove)


def _remove(b: Builder, op: TensorOp) -> Replacement:
    if isinstance(op, ScanOp) and op.array.shape[op.axis] is ONE:
        return op.source
    if isinstance(op, ReduceOp) and all(shape_of(op.args[0])[axis] is ONE for axis in op.axes):
        state = [b.reshape(arg, op.array.shape) for arg in op.args]
        if op.reducer in ("argmax", "argmin"):
            return state
        return REDUCERS[op.reducer].merge(b.map, lambda _, part: part(state))
    return None

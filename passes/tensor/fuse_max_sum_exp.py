"""A maximum and the sum of exponentials shifted by it become one reduction, so one pass over x.

    %m = tensor.reduce max(%x) over [1]             %m, %t = tensor.reduce max_sum_exp(%x, %one) ...
    %e = exp(%x - broadcast %m)              ->     %s = where(isinf(%m), nan, %t)
    %s = tensor.reduce sum(%e) over [1]

The `where` keeps the NaN of a row that is all -inf, for which the reducer gives 0.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import ReduceOp
from fuser.passes.tensor.graph import any_index, operands_of, reduction_at
from fuser.passes.tensor.rewriting import Replacement, replace, rewrite


@dataclass(frozen=True)
class FuseMaxSumExp(ModulePass):
    name = "fuse-max-sum-exp"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, ReduceOp, _fuse)


def _fuse(b: Builder, op: ReduceOp) -> Replacement:
    exponent = operands_of(op.args[0], "exp") if op.reducer == "sum" else ()
    if not exponent or not (difference := operands_of(exponent[0], "sub")):
        return None
    x, shift = difference
    top = reduction_at(shift, any_index(shape_of(x)), x, op)
    if top is None or top.reducer != "max":
        return None
    maximum, total = Builder(top).reduce("max_sum_exp", x, top.axes)
    replace(top, [maximum])
    return b.map("where", b.map("isinf", maximum), math.nan, total)

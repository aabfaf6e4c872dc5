"""A float32 or float64 product whose only use is a sum or a difference becomes part of an `fma`.

    %p = tensor.map mul(%a, %b)
    %y = tensor.map add(%p, %c)    ->    %y = tensor.map fma(%a, %b, %c)

A product with two uses stays, so that both see the same rounded value. The CUDA compiler is told
to fuse none itself. The terms of a `sum` reduction are not this pass's: `lower-to-kernel` adds
each product to its sum by an `fma`, whatever else uses that product.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import F32, F64
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.compute import MapOp
from fuser.passes.tensor.graph import literal, operands_of
from fuser.passes.tensor.rewriting import Replacement, rewrite


@dataclass(frozen=True)
class FuseMultiplyAdds(ModulePass):
    name = "fuse-multiply-adds"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, MapOp, _fuse)


def _fuse(b: Builder, op: MapOp) -> Replacement:
    if op.op not in ("add", "sub") or op.array.dtype not in (F32, F64):
        return None

    def signed(x: SSAValue) -> SSAValue | float:
        if op.op == "add":
            return x
        return b.map("neg", x) if (number := literal(x)) is None else -number

    left, right = op.args
    if left.has_one_use() and (factors := operands_of(left, "mul")):
        return b.map("fma", *factors, signed(right))
    if right.has_one_use() and (factors := operands_of(right, "mul")):
        return b.map("fma", factors[0], signed(factors[1]), left)
    return None

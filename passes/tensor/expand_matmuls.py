"""Afterwards every matmul is of floats or widens int8, and none of its M, N and K is 1.

Tensor cores do nothing for the others, and as reductions they fuse with what makes their operands.
Only a long chain, such as attention for one query, keeps its products with an M of 1.

    %c = tensor.matmul %a, %b    ->    %p = tensor.map mul(%a_mnk, %b_mnk)
                                       %c = tensor.reduce sum(%p) over [2]
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE, estimate
from fuser.dialects.op import ops_in
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import MatmulOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.chains import candidates
from fuser.passes.tensor.graph import programs
from fuser.passes.tensor.rewriting import Replacement, rewrite

LONG_STREAM = 256


@dataclass(frozen=True)
class ExpandMatmuls(ModulePass):
    name = "expand-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        streamed = {
            product
            for function in programs(op)
            for chain in candidates(ops_in(function.body))
            if any(isinstance(end, MatmulOp) and _is_long(end) for end in chain.ends)
            if dtype_of(chain.firsts[0].left).is_narrow_float
            for product in (*chain.firsts, *chain.ends)
            if isinstance(product, MatmulOp) and ONE not in shape_of(product.right)[-2:]
        }
        rewrite(
            op, MatmulOp, lambda b, product: None if product in streamed else _expand(b, product)
        )


def _is_long(second: MatmulOp) -> bool:
    return estimate(shape_of(second.left)[-1]) >= LONG_STREAM


def _expand(b: Builder, op: MatmulOp) -> Replacement:
    dtype, shape = op.array.dtype, (*op.array.shape, shape_of(op.left)[-1])
    if (dtype.kind == "f" or op.widens) and ONE not in shape[-3:]:
        return None
    *batch, m, n, k = range(len(shape))
    left = b.broadcast(b.cast(op.left, dtype), shape, [*batch, m, k])
    right = b.broadcast(b.cast(op.right, dtype), shape, [*batch, k, n])
    return b.reduce("sum", b.map("mul", left, right), [k])

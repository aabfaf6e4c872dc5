"""A float32 matmul of two widened half arrays reads the half arrays, which tensor cores can do.

    %x = tensor.cast %a to f32
    %y = tensor.cast %b to f32    ->    %c = tensor.matmul %a, %b
    %c = tensor.matmul %x, %y

Either way the products are exact, and are summed in float32.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import BF16, F16, F32
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.compute import CastOp, MatmulOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import dtype_of
from fuser.passes.tensor.rewriting import Replacement, rewrite


@dataclass(frozen=True)
class NarrowMatmuls(ModulePass):
    name = "narrow-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, MatmulOp, _narrow)


def _narrow(b: Builder, op: MatmulOp) -> Replacement:
    traced = [_before_cast(operand) for operand in op.operands]
    dtypes = {dtype_of(source) for source, _ in traced}
    if dtype_of(op.left) is not F32 or dtypes not in ({F16}, {BF16}):
        return None
    operands = []
    for value, views in traced:
        for view in reversed(views):
            properties = {name: getattr(view, name) for name in view.properties}
            value = b.insert(type(view)(value, **properties)).result
        operands.append(value)
    return b.matmul(*operands)


def _before_cast(value: SSAValue) -> tuple[SSAValue, list[ViewOp]]:
    """What `value` is a view of, less its cast, and those views from the last to the first."""
    views = []
    while isinstance(op := value.owner, ViewOp):
        views.append(op)
        value = op.source
    return op.source if isinstance(op, CastOp) else value, views

"""Afterwards every value is used, and no two ops do the same to the same operands.

    %a = tensor.map mul(%x, %y)          %a = tensor.map mul(%x, %y)
    %b = tensor.map mul(%y, %x)    ->    %c = tensor.map sub(%a, %a)
    %c = tensor.map sub(%a, %b)

The operands of a commutative op count in any order. 0.0 and -0.0 are different constants.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.op import ops_in
from fuser.dialects.tensor.compute import MapOp, TensorOp
from fuser.passes.tensor.graph import COMMUTATIVE, programs, signature
from fuser.passes.tensor.rewriting import erase_unused, replace


@dataclass(frozen=True)
class Cse(ModulePass):
    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in programs(op):
            erase_unused(function)
            seen: dict[Hashable, TensorOp] = {}
            for inner in ops_in(function.body):
                if isinstance(inner, TensorOp):
                    first = seen.setdefault(_key(inner), inner)
                    if first is not inner:
                        replace(inner, first.results)


def _key(op: TensorOp) -> Hashable:
    unordered = isinstance(op, MapOp) and op.op in COMMUTATIVE
    return signature(op), frozenset(op.operands) if unordered else tuple(op.operands)

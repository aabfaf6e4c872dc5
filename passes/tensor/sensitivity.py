"""Finds the values whose last bit matters, because a floor or a comparison could magnify it."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.compute import CastOp, MapOp, MatmulOp
from fuser.passes.tensor.graph import literal, programs

_STEPS = frozenset((
    "floor", "ceil", "trunc", "rint", "floordiv", "truncdiv", "mod", "fmod", "sign", "eq", "ne",
))  # fmt: skip
_ORDERS = frozenset(("lt", "le", "gt", "ge"))


def sensitive_values(module: ModuleOp) -> set[SSAValue]:
    """Those that reach a step function, other than through a matmul, whose bits are its own."""
    found: set[SSAValue] = set()
    for function in programs(module):
        for op in reversed(ops_in(function.body)):
            if _is_step(op) or not (isinstance(op, MatmulOp) or found.isdisjoint(op.results)):
                found.update(op.operands)
    return found


def _is_step(op: Op) -> bool:
    """A test of the sign is none: no relative error changes it."""
    if isinstance(op, CastOp):
        return op.dtype.kind != "f"
    if isinstance(op, MapOp) and op.op in _ORDERS:
        return 0 not in map(literal, op.args)
    return isinstance(op, MapOp) and op.op in _STEPS

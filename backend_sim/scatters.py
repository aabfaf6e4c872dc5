"""Finds the stores whose indices are the user's data. Those alone may collide with each other."""

from __future__ import annotations

from fuser.dialects.kernel.control import FuncOp, LetOp
from fuser.dialects.kernel.memory import AtomicOp, LoadOp, MemoryOp, StoreOp, Transfer
from fuser.dialects.op import Op, walk
from fuser.dialects.scalar import BindOp


def find_scatters(func: FuncOp) -> frozenset[Op]:
    """Follows what is loaded from arguments into indices. An atomic's ticket is not such data."""
    if not walk(func, BindOp):
        return frozenset()
    ops = [op for op in walk(func.body, Op) if not isinstance(op, AtomicOp)]
    data: set[object] = set(func.body.args)
    known = 0
    while known < len(data):
        known = len(data)
        for op in ops:
            sources: list[object] = list(op.reads if isinstance(op, MemoryOp) else op.operands)
            if isinstance(op, StoreOp):
                sources = [op.value]
            elif isinstance(op, LetOp) or not (op.regions or isinstance(op, LoadOp | Transfer)):
                sources += [v for e in op.exprs() for v in e.vars]
            if not data.isdisjoint(sources):
                data.update(
                    op.results, op.declares(), op.writes if isinstance(op, MemoryOp) else ()
                )
    indices = {op: op.index for op in walk(func, StoreOp)}
    indices |= {op: op.target_index for op in walk(func, Transfer)}  # type: ignore[misc]
    return frozenset(op for op, index in indices.items() if not data.isdisjoint(index.vars))

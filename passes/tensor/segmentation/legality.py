"""Whether one kernel may hold a group of stores."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.index import flatten, product, unflatten
from fuser.dialects.op import Op, walk
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import MatmulOp, ReduceOp
from fuser.dialects.tensor.host import KernelOp, WriteOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import array_of
from fuser.passes.tensor.graph import ELEMENTWISE, Index, any_index


def fits(kernel: KernelOp) -> bool:
    """All reductions share one domain, and their results are read at the kept coordinates."""
    reductions, matmuls = walk(kernel, ReduceOp), walk(kernel, MatmulOp)
    if not (reductions or matmuls):
        return True
    shapes = {shape_of(op.args[0]) for op in reductions} | {op.array.shape for op in matmuls}
    if len(shapes) > 1 or (reductions and matmuls) or len(matmuls) > 2:
        return False
    (domain,) = shapes
    at = any_index(domain)
    at_of: dict[Op, Index] = dict.fromkeys(matmuls, at)
    at_of |= {op: tuple(i for a, i in enumerate(at) if a not in op.axes) for op in reductions}
    axes = [*range(len(at))]
    sets = {frozenset(op.axes) for op in reductions}
    if len(sets) > 2 or (len(sets) == 2 and sorted(a for s in sets for a in s) != axes):
        return False
    seen: dict[tuple[SSAValue, Index | None], bool] = {}

    def is_local(value: SSAValue, index: Index | None) -> bool:
        op = value.owner
        if (value, index) not in seen:
            if op in at_of:
                seen[value, index] = index == at_of[op]
            elif isinstance(op, Op):
                inner = index if isinstance(op, ELEMENTWISE) else None
                if isinstance(op, ViewOp) and index is not None:
                    inner = tuple(op.source_index(index))
                seen[value, index] = all(is_local(x, inner) for x in op.operands)
        return seen.get((value, index), True)

    spaces = {(domain, at), *((shape_of(op.result), index) for op, index in at_of.items())}
    return all(is_local(x, at) for op in reductions for x in op.args) and all(
        any(
            array_of(write.value).size is product(shape)
            and is_local(write.value, tuple(unflatten(flatten(i, shape), shape_of(write.value))))
            for shape, i in spaces
        )
        for write in walk(kernel, WriteOp)
    )

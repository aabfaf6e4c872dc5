"""What tensor passes share: the functions they work on, and small questions about values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.index import ZERO, estimate
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.compute import TensorOp
from fuser.dialects.tensor.host import CallOp, EmptyOp, FuncOp
from fuser.dialects.types import array_of


def programs(module: ModuleOp) -> list[FuncOp]:
    """The `tensor.func`s that have not been cut into kernels yet."""
    functions = [op for op in ops_in(module.body.block) if isinstance(op, FuncOp)]
    return [f for f in functions if not any(isinstance(op, CallOp | EmptyOp) for op in f.body.ops)]


def signature(op: Op) -> Hashable:
    """Equal for two ops exactly if they give equal results for equal operands."""
    properties = sorted((name, repr(getattr(op, name))) for name in op.properties)
    return op.name, tuple(properties), tuple(array_of(result) for result in op.results)


def users(value: SSAValue) -> list[Op]:
    """The ops that use `value`, each once."""
    found = dict.fromkeys(use.operation for use in value.uses)
    return [op for op in found if isinstance(op, Op)]


def elements(value: SSAValue) -> int:
    """How many elements `value` has in a typical call."""
    count = 1
    for extent in array_of(value).shape:
        count *= estimate(extent)
    return count


def is_empty(value: SSAValue) -> bool:
    return any(extent is ZERO for extent in array_of(value).shape)


def replace(op: Op, values: Sequence[SSAValue]) -> None:
    """Erases `op`, whose results become `values`."""
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    erase(op)


def erase(op: Op) -> None:
    op.detach()
    op.erase()


def erase_unused(function: FuncOp) -> None:
    for op in reversed(ops_in(function.body)):
        if isinstance(op, TensorOp) and all(result.first_use is None for result in op.results):
            erase(op)

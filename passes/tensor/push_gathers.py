"""A gather of one element from each row leaves out what the whole row shares.

    %d = sub(%x, broadcast %m)                    %g = tensor.gather %x at(%rows, %i)
    %y = tensor.gather %d at(%rows, %i)    ->     %y = where(0 <= %i < n, sub(%g, %m), 0)

`%m` is then read at its own row, not at an index that is data, so the reduction that makes it can
share a kernel with the gather, as in cross entropy. The pass duplicates ops, so it runs after
those that change bits.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import TRUE, Expr, flatten, less, loop_var
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, GatherOp, IotaOp, MapOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.tensor.graph import Index, any_index, is_empty, literal, origin
from fuser.passes.tensor.rewriting import Replacement, rewrite

MAX_DEPTH = 8
"""How many ops may lie between a gather and a value that the row shares."""
Views = tuple[ViewOp, ...]
"""The views that lead from a value to the gather's source."""


@dataclass(frozen=True)
class PushGathers(ModulePass):
    name = "push-gathers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, GatherOp, _push)


def _push(b: Builder, op: GatherOp) -> Replacement:
    shape = op.array.shape
    at = any_index(shape)
    start, data = _source_index(op, at)

    def is_shared(value: SSAValue, index: Index) -> bool:
        same_size = array_of(value).size is op.array.size
        return same_size and flatten(index, shape_of(value)) is flatten(at, shape)

    @functools.cache
    def reaches_shared(value: SSAValue, index: Index, depth: int) -> bool:
        inner = value.owner
        if literal(value) is not None or depth > MAX_DEPTH:
            return False
        if is_shared(value, index):
            return True
        if isinstance(inner, ViewOp):
            return reaches_shared(inner.source, tuple(inner.source_index(index)), depth + 1)
        operands = inner.operands if isinstance(inner, MapOp | CastOp) else ()
        return any(reaches_shared(x, index, depth + 1) for x in operands)

    @functools.cache
    def pick(value: SSAValue, index: Index, views: Views, depth: int) -> SSAValue:
        inner = value.owner
        if (number := literal(value)) is not None:
            return b.constant(number, dtype_of(value), shape)
        if not reaches_shared(value, index, depth):
            return b.gather(_apply(b, value, views), op.indices)
        if is_shared(value, index):
            return b.reshape(value, shape)
        if isinstance(inner, ViewOp):
            return pick(inner.source, tuple(inner.source_index(index)), (inner, *views), depth + 1)
        assert isinstance(inner, MapOp | CastOp)
        args = [pick(x, index, views, depth + 1) for x in inner.operands]
        return b.map(inner.op, *args) if isinstance(inner, MapOp) else b.cast(args[0], inner.dtype)

    if is_empty(op.result) or is_empty(op.source) or not reaches_shared(op.source, start, 0):
        return None
    result = pick(op.source, start, (), 0)
    for index, extent in data:
        inside = b.map("and", b.map("ge", index, 0), b.map("lt", index, b.size(extent)))
        result = b.map("where", inside, result, 0)
    return result


def _source_index(op: GatherOp, at: Index) -> tuple[Index, list[tuple[SSAValue, Expr]]]:
    """Where element `at` comes from, and the indices that may be out of range, with their ends."""
    found, data = [], []
    for axis, (index, extent) in enumerate(zip(op.indices, shape_of(op.source), strict=True)):
        source, position = origin(index, at)
        if isinstance(source.owner, IotaOp) and less(position[0], extent) is TRUE:
            found.append(position[0])
        else:
            found.append(loop_var(f"picked{axis}", extent))
            data.append((index, extent))
    return tuple(found), data


def _apply(b: Builder, value: SSAValue, views: Views) -> SSAValue:
    for view in views:
        properties = {name: getattr(view, name) for name in view.properties}
        value = b.insert(type(view)(value, **properties)).result
    return value

"""A scatter that puts one element in each row becomes a comparison, which fuses with its users.

    %y = tensor.scatter %u into %x at(%rows, %i)    ->    %hit = tensor.map eq(%columns, %i_wide)
                                                          %y = tensor.map where(%hit, %u_wide, %x)

A scatter that updates an argument in place stays, since it need not touch the other elements.

Atomic updates of one element wait for each other. So a scatter that combines very many updates in
few elements spreads them over several copies of those elements, and a reduction joins the copies.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE, ZERO, const
from fuser.dialects.navigation import users
from fuser.dialects.reducers import identity_of
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.composite import flat_index
from fuser.dialects.tensor.compute import IotaOp, ScatterOp
from fuser.dialects.tensor.host import WriteOp
from fuser.passes.tensor.graph import any_index, elements, origin, without_ones
from fuser.passes.tensor.rewriting import Replacement, rewrite

COPIES, RUN = 128, 1024
"""Each `RUN` adjacent updates go to the same copy, and the next run to the next of the `COPIES`."""
CROWD = 16
"""Copies pay only if each of their elements gets at least this many updates, on average."""
MOST_COPIED = 1 << 20
"""The most elements in all copies together."""


@dataclass(frozen=True)
class ExpandScatters(ModulePass):
    name = "expand-scatters"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, ScatterOp, _expand)


def _expand(b: Builder, op: ScatterOp) -> Replacement:
    axes = _whole_axes(op)
    if axes is None or _updates_argument(op):
        return _with_copies(b, op)
    shape = op.array.shape

    def spread(x: SSAValue) -> SSAValue:
        return b.broadcast(b.reshape(x, without_ones(shape_of(x))), shape, axes)

    result = spread(op.updates)
    if op.combine:
        result = b.map(op.combine, op.base, result)
    for axis, index in enumerate(op.indices):
        if axis not in axes:
            hit = b.map("eq", b.iota(shape, axis), spread(index))
            result = b.map("where", hit, result, op.base)
    return result


def _with_copies(b: Builder, op: ScatterOp) -> Replacement:
    if op.array.rank > 1 and op.array.shape[0] is const(COPIES):  # It may be such copies already.
        return None
    is_crowded = elements(op.updates) >= CROWD * COPIES * elements(op.base)
    if not op.combine or not is_crowded or elements(op.base) * COPIES > MOST_COPIED:
        return None
    dtype, shape = op.array.dtype, (const(COPIES), *op.array.shape)
    copy = b.map("mod", b.map("floordiv", flat_index(b, shape_of(op.updates)), RUN), COPIES)
    nothing = b.constant(identity_of(op.combine, dtype), dtype, shape)
    copies = b.scatter(nothing, op.updates, [copy, *op.indices], op.combine)
    (total,) = b.reduce("sum" if op.combine == "add" else "max", copies, [0])
    return b.map(op.combine, op.base, total)


def _whole_axes(op: ScatterOp) -> list[int] | None:
    """The axis of the base that each axis of the updates runs along, from its start to its end.

    Axes of extent 1 are left out. If another axis has no such partner, the result is None.
    """
    shape = shape_of(op.updates)
    at = any_index(shape)
    counted = {}
    for axis, index in enumerate(op.indices):
        source, position = origin(index, at)
        if isinstance(source.owner, IotaOp) and position[0] is not ZERO:
            counted[position[0], op.array.shape[axis]] = axis
    wanted = [(i, extent) for i, extent in zip(at, shape, strict=True) if extent is not ONE]
    return [counted[pair] for pair in wanted] if all(p in counted for p in wanted) else None


def _updates_argument(op: ScatterOp) -> bool:
    base = op.base
    while isinstance(base.owner, ScatterOp):
        base = base.owner.base
    return any(isinstance(user, WriteOp) and user.target is base for user in users(base))

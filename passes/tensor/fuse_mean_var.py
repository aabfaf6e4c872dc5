"""A mean and the sum of squared deviations from it both come from `mean_var`, in one pass over x.

    %m = sum(%x) / n                    %_, %m, %_ = tensor.reduce mean_var(%one, %x, %zero) ...
    %d = %x - broadcast %m        ->    %_, %_, %q = tensor.reduce mean_var(%one, %x, %zero) ...
    %q = sum(%d * %d)

`cse` then makes the two one. A mean that feeds a floor or a comparison stays a sum and a division.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import product
from fuser.dialects.navigation import users
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, MapOp, ReduceOp, SizeOp
from fuser.dialects.tensor.views import ReshapeOp
from fuser.passes.tensor.graph import any_index, literal, operands_of, origin, reduction_at
from fuser.passes.tensor.rewriting import Replacement, rewrite
from fuser.passes.tensor.sensitivity import sensitive_values


@dataclass(frozen=True)
class FuseMeanVar(ModulePass):
    name = "fuse-mean-var"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, ReduceOp, _fuse_squares)
        rewrite(op, MapOp, functools.partial(_fuse_mean, sensitive_values(op)))


def _fuse_squares(b: Builder, op: ReduceOp) -> Replacement:
    factors = operands_of(op.args[0], "mul") if op.reducer == "sum" else ()
    if len(set(factors)) != 1 or not (difference := operands_of(factors[0], "sub")):
        return None
    x, centre = difference
    mean, index = origin(centre, any_index(shape_of(x)))
    if not isinstance(mean.owner, MapOp) or (total := _sum_behind(mean.owner)) is None:
        return None
    if reduction_at(mean.owner.args[0], index, x, op) is not total:
        return None
    return b.reduce("mean_var", x, op.axes)[2]


def _fuse_mean(sensitive: set[SSAValue], b: Builder, op: MapOp) -> Replacement:
    if op.result in sensitive or (total := _sum_behind(op)) is None:
        return None
    (x,) = total.args
    for other in users(x):
        if isinstance(other, ReduceOp) and other.reducer == "mean_var" and other.axes == total.axes:
            return b.reshape(b.reduce("mean_var", x, total.axes)[1], op.array.shape)
    return None


def _sum_behind(op: MapOp) -> ReduceOp | None:
    """The sum that `op` divides by the number of its terms, if that is what `op` does."""
    if op.op not in ("div", "mul") or op.array.dtype.kind != "f":
        return None
    total, scale = op.args[0].owner, op.args[1]
    if isinstance(total, ReshapeOp):
        total = total.source.owner
    if not isinstance(total, ReduceOp) or total.reducer != "sum":
        return None
    count = product(shape_of(total.args[0])[axis] for axis in total.axes)
    if count.lo == count.hi > 0:
        wanted = op.array.dtype.round(count.lo if op.op == "div" else 1 / count.lo)
        return total if literal(scale) == wanted else None
    cast = origin(scale, any_index(op.array.shape))[0].owner
    size = cast.source.owner if isinstance(cast, CastOp) else None
    return total if op.op == "div" and isinstance(size, SizeOp) and size.size is count else None

"""After `lower-stmatrix`, each nest of `matrix` loops that stores to shared memory ends in one.

The nest computes its 2, 4 or 8 values into registers. Each four lanes must hold 8 adjacent elements
of a row, two each, which is checked for every thread. Then each lane gives the address of one row.

    kernel.for r < 8 as matrix {                kernel.for r < 8 as unroll {
      %v = ...                                    %v = ...
      kernel.store %v to %s[i]                    kernel.store %v to %fragment[r]
    }                                           }
                                                kernel.stmatrix 4 from %fragment[0] to %s[row]
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import F32, DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import ZERO, Expr, Var, divides, loop_var, substitute, unflatten
from fuser.dialects.kernel.control import (
    ForOp,
    FuncOp,
    IfOp,
    Launch,
    extent_of,
    loops_of_kind,
    position,
)
from fuser.dialects.kernel.hopper import StMatrixOp
from fuser.dialects.kernel.memory import AllocOp, PackOp, StoreOp
from fuser.dialects.navigation import ancestors, block_of, replace
from fuser.dialects.op import Op, set_name, walk
from fuser.dialects.scalar import CastOp
from fuser.dialects.target import WARP
from fuser.dialects.types import Array, array_of, dtype_of
from fuser.passes.kernel.common.points import Points, are_fixed, as_thread, separate, zeros


@dataclass(frozen=True)
class LowerStmatrix(ModulePass):
    name = "lower-stmatrix"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            for store in walk(func, StoreOp):
                if array_of(store.buffer).memory == "shared" and loops_of_kind(store, "matrix"):
                    _lower(store, func.launch)
            for loop in walk(func, ForOp):
                if loop.kind == "matrix":
                    loop.kind = "unroll"


def _lower(store: StoreOp, launch: Launch) -> None:
    def require(holds: object, rule: str) -> None:
        if not holds:
            raise ScheduleError(f"a stage is stored by stmatrix only if {rule}", store.where)

    target, loops = array_of(store.buffer), loops_of_kind(store, "matrix")
    require(target.dtype.size == 2, "its elements have 16 bits")
    variables = [loop.var for loop in loops]
    values = position(variables).hi + 1
    require(are_fixed(variables) and values in (2, 4, 8), "its matrix axes span 2, 4 or 8 values")
    around = list(ancestors(store))
    require(around[: len(loops)] == loops[::-1], "its matrix axes are innermost, and unguarded")
    guards = [op.condition for op in around if isinstance(op, IfOp)]
    leader = as_thread(launch, launch.thread // WARP * WARP)
    uniform = all(substitute(guard, leader) is guard for guard in guards)
    require(uniform and launch.threads % WARP == 0, "whole warps store it")
    row = _row_address(store.index, variables, launch)
    require(row is not None, "each four lanes hold 8 adjacent and aligned elements, two each")

    # Float32 is rounded two at a time.
    cast = store.value.owner
    packs = isinstance(cast, CastOp) and dtype_of(cast.source) is F32 and target.dtype.kind == "f"
    value: SSAValue = cast.source if packs and isinstance(cast, CastOp) else store.value
    held = _fragment(values, dtype_of(value))
    before: list[Op] = [held]
    after: list[Op] = []
    source = held.result
    if packs:
        before.append(packed := _fragment(values, target.dtype))
        after.append(PackOp(source, ZERO, packed.result, ZERO, values))
        source = packed.result
    after.append(StMatrixOp(values // 2, source, ZERO, store.buffer, row))
    block_of(loops[0]).insert_ops_before(before, loops[0])
    block_of(loops[0]).insert_ops_after(after, loops[0])
    replace(store, [StoreOp(value, held.result, position(variables))])
    if isinstance(cast, CastOp) and cast.result.first_use is None:
        replace(cast, [])


def _fragment(size: int, dtype: DType) -> AllocOp:
    alloc = AllocOp(type=Array.of([size], dtype, memory="local").ir)
    set_name(alloc.result, "fragment")
    return alloc


def _row_address(index: Expr, variables: list[Var], launch: Launch) -> Expr | None:
    """The index of the row that a lane names, if the elements at `index` make up such rows."""
    covered = [*variables, *launch.tids]
    parts = separate(index, zeros(covered), covered)
    if parts is None:
        return None
    base, offset = parts
    offsets = Points(launch.tids[::-1], variables).table(offset)
    quads = offsets.reshape(launch.threads // 4, 4, -1, 2).swapaxes(1, 2).reshape(-1, 8)
    if not divides(8, base) or (quads[:, 0] % 8).any() or (quads - quads[:, :1] != range(8)).any():
        return None
    lane, matrices = launch.thread % WARP, offsets.shape[1] // 2
    warp, row = loop_var("$warp", launch.threads // WARP), loop_var("$row", 8)
    held = substitute(index, as_thread(launch, warp * WARP + row * 4))
    register = unflatten(lane // 8 % matrices * 2, [extent_of(v) for v in variables])
    named = {warp: launch.thread // WARP, row: lane % 8}
    return substitute(held, named | dict(zip(variables, register, strict=True)))

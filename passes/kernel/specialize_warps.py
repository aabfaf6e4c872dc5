"""After `specialize-warps`, each `specialized` ring is filled by a thread that does nothing else.

The block grows by a warp, or by a warpgroup if it runs wgmma; that one gives its registers to the
others. The new thread walks a copy of the loops and guards around the fills, and so runs as far
ahead as the rings allow, into the next tile too. Block barriers then join only the old threads.

    block [128, 2, 1]                           block [128, 3, 1]
    kernel.for i < n {                          kernel.if tid.y < 2 {
      kernel.if <one> { fill(i) }                 kernel.for i < n { use(i) }
      use(i)                                    } else {
    }                                             kernel.if <one> { kernel.for i < n { fill(i) } }
                                                }
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, Var, equal, less, loop_var, minimum, substitute
from fuser.dialects.kernel.control import FuncOp, IfOp, LetOp, RequireOp
from fuser.dialects.kernel.hopper import WARPGROUP, MBarrierInitOp, SetRegistersOp, WgmmaOp
from fuser.dialects.kernel.memory import AllocOp, StoreOp
from fuser.dialects.kernel.sync import BarrierOp
from fuser.dialects.navigation import ancestor_in, replace
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.scalar import BindOp
from fuser.dialects.target import MAX_BLOCK, MAX_THREADS, REGISTERS, WARP
from fuser.dialects.types import array_of
from fuser.passes.kernel.common.points import zeros
from fuser.passes.kernel.tiles.rings import is_self_contained, outline, producers

PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232


@dataclass(frozen=True)
class SpecializeWarps(ModulePass):
    name = "specialize-warps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            rings = {fill: ring for fill, ring in producers(func).items() if ring.specialized}
            for alloc in walk(func, AllocOp):
                if alloc.specialized and alloc not in rings.values():
                    raise ScheduleError(
                        'only a stage with via="tma" can be warp specialized', alloc.where
                    )
                alloc.specialized = False
            if rings:
                _specialize(func, list(rings))


def _specialize(func: FuncOp, fills: Sequence[IfOp]) -> None:
    old = func.launch
    axis = max([0, *(axis for axis, size in enumerate(old.block) if size > 1)])
    extra = WARPGROUP if walk(func, WgmmaOp) else WARP
    block = list(old.block)
    block[axis] += -(-extra * old.block[axis] // old.threads)
    new = dataclasses.replace(old, block=tuple(block))
    if old.threads % WARP or new.threads > MAX_THREADS or block[axis] > MAX_BLOCK[axis]:
        raise ScheduleError(
            f"warp specialization adds {new.threads - old.threads} threads to a block of whole "
            f"warps, up to {MAX_THREADS} in all; this block has {old.threads}",
            fills[0].where,
        )

    ops = ops_in(func.body)
    start = _prologue_length(func, fills)
    prologue, work = ops[:start], ops[start:]
    # A cluster barrier counts every thread. The last one can stay where the two roles rejoin.
    epilogue = [work.pop()] if _joins_cluster(work[-1]) else []
    if any(_joins_cluster(op) for top in work for op in walk(top, BarrierOp)):
        raise ScheduleError(
            "a warp specialized kernel cannot exchange values across its cluster", fills[0].where
        )
    producer = IfOp(equal(new.thread, old.threads), outline(work, fills, zeros(old.tids)))
    for fill in fills:
        replace(fill, [])

    worker = loop_var(f"worker.{'xyz'[axis]}", old.block[axis])
    working = less(new.tids[axis], old.block[axis])
    renamed = {old.tids[axis]: worker}
    for op in (*prologue, *work):
        _rename(op, renamed)
    for op in prologue:
        if not _is_for_both_roles(op):
            func.body.insert_op_before(guard := IfOp(working), op)
            func.body.detach_op(op)
            guard.then.add_op(op)
            _confine_barriers(op, old.threads)
    for op in work:
        func.body.detach_op(op)
        _confine_barriers(op, old.threads)

    taken, given = _registers(func, old.threads, new.threads) if extra == WARPGROUP else ([], [])
    roles = IfOp(working, [*taken, *work], [*given, producer])
    if epilogue:
        func.body.insert_op_before(roles, epilogue[0])
    else:
        func.body.add_op(roles)
    name = LetOp(worker, minimum(new.tids[axis], old.block[axis] - 1))
    func.body.insert_op_before(name, ops_in(func.body)[0])
    func.launch = new


def _prologue_length(func: FuncOp, fills: Sequence[IfOp]) -> int:
    """How many ops both roles run: those that set up mbarriers, and bind what the fills use."""
    ops = ops_in(func.body)
    tops = [ancestor_in(func.body, fill) for fill in fills]
    inits = [at for at, op in enumerate(ops) if walk(op, MBarrierInitOp)]
    first = min(map(ops.index, tops))
    binds = [
        at for at, op in enumerate(ops[:first]) if isinstance(op, BindOp) or _joins_cluster(op)
    ]
    ready = next(at for at in range(inits[-1], len(ops)) if isinstance(ops[at], BarrierOp))
    if not all(map(is_self_contained, fills, tops)):
        raise ScheduleError("a warp of its own cannot load from where data says", fills[0].where)
    return max([ready, *binds]) + 1


def _is_for_both_roles(op: Op) -> bool:
    """Whether the new threads repeat an op of the prologue, for its values and counters."""
    private = isinstance(op, StoreOp) and array_of(op.buffer).memory == "local"
    return private or bool(op.results) or isinstance(op, BindOp | LetOp | BarrierOp | RequireOp)


def _rename(top: Op, values: Mapping[Var, Expr]) -> None:
    for op in walk(top, Op):
        op.map_exprs(lambda e: substitute(e, values))


def _joins_cluster(op: Op) -> bool:
    return isinstance(op, BarrierOp) and op.scope == "cluster"


def _confine_barriers(top: Op, threads: int) -> None:
    for barrier in walk(top, BarrierOp):
        if barrier.scope == "block" and not barrier.threads:
            barrier.threads = threads


def _registers(func: FuncOp, consumers: int, threads: int) -> tuple[list[Op], list[Op]]:
    """What consumers and producer do about registers, if wgmma is short of them."""
    func.resident = max(func.resident, 1)
    each = REGISTERS // (func.resident * threads) // 8 * 8
    if threads != consumers + WARPGROUP or each >= CONSUMER_REGISTERS:
        return [], []
    spare = each * threads - PRODUCER_REGISTERS * WARPGROUP
    count = min(spare // consumers // 8 * 8, CONSUMER_REGISTERS)
    if count <= each:
        return [], []
    return [SetRegistersOp("increase", count)], [SetRegistersOp("decrease", PRODUCER_REGISTERS)]

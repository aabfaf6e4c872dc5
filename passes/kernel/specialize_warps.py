"""After `specialize-warps`, no `kernel.producer` is left: a thread of a new warp runs its body.

The block grows by a warp. If it runs wgmma it grows by a warpgroup of four warps instead, which
gives most of its registers to the others. Block barriers after the producer's start then join only
the threads that the block had before.

    block [128, 2, 1]                           block [128, 3, 1]
    kernel.producer { fill }                    kernel.if tid.y < 2 {
    use                                           use
                                                } else {
                                                  kernel.if <one thread> { fill }
                                                }
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import equal, less, loop_var, minimum
from fuser.dialects.kernel.control import FuncOp, IfOp, LetOp, RequireOp
from fuser.dialects.kernel.hopper import SetRegistersOp
from fuser.dialects.kernel.memory import StoreOp
from fuser.dialects.kernel.rings import ProducerOp
from fuser.dialects.kernel.sync import BarrierOp
from fuser.dialects.kernel.tiles import MmaOp
from fuser.dialects.navigation import detach_all, replace
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.scalar import BindOp
from fuser.dialects.target import MAX_BLOCK, MAX_THREADS, REGISTERS, WARP, WARPGROUP
from fuser.dialects.types import array_of
from fuser.passes.kernel.common.edits import substitute_in

PRODUCER_REGISTERS = 24
"""The fewest registers that each thread of a warpgroup can keep."""
ROOMY_PRODUCER = 40
"""What a producer keeps unless the consumers hold operands in registers too."""
CONSUMER_REGISTERS = 240
"""The most that a consumer asks for."""


@dataclass(frozen=True)
class SpecializeWarps(ModulePass):
    name = "specialize-warps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            for producer in walk(func, ProducerOp):
                _specialize(func, producer)


def _specialize(func: FuncOp, producer: ProducerOp) -> None:
    old = func.launch
    axis = max([0, *(axis for axis, size in enumerate(old.block) if size > 1)])
    extra = max([WARP, *(op.product.threads for op in walk(func, MmaOp))])
    block = list(old.block)
    block[axis] += -(-extra * old.block[axis] // old.threads)
    new = dataclasses.replace(old, block=tuple(block))
    if old.threads % WARP or new.threads > MAX_THREADS or block[axis] > MAX_BLOCK[axis]:
        raise ScheduleError(
            f"warp specialization adds {new.threads - old.threads} threads to a block of whole "
            f"warps, up to {MAX_THREADS} in all; this block has {old.threads}",
            producer.where,
        )

    taken, given = _registers(func, old.threads, new.threads) if extra == WARPGROUP else ([], [])
    ops = ops_in(func.body)
    start = ops.index(producer)
    prologue, work = ops[:start], ops[start + 1 :]
    # A cluster barrier counts every thread. The last one can stay where the two roles rejoin.
    epilogue = [work.pop()] if work and _joins_cluster(work[-1]) else []
    if any(_joins_cluster(op) for top in work for op in walk(top, BarrierOp)):
        raise ScheduleError(
            "a warp specialized kernel cannot exchange values across its cluster", producer.where
        )
    filling = IfOp(equal(new.thread, old.threads), detach_all(producer.body))
    replace(producer, [])

    worker = loop_var(f"worker.{'xyz'[axis]}", old.block[axis])
    working = less(new.tids[axis], old.block[axis])
    substitute_in([*prologue, *work], {old.tids[axis]: worker})
    for op in prologue:
        if not _is_for_both_roles(op):
            func.body.insert_op_before(guard := IfOp(working), op)
            func.body.detach_op(op)
            guard.then.add_op(op)
            _confine_barriers(op, old.threads)
    for op in work:
        func.body.detach_op(op)
        _confine_barriers(op, old.threads)

    roles = IfOp(working, [*taken, *work], [*given, filling])
    if epilogue:
        func.body.insert_op_before(roles, epilogue[0])
    else:
        func.body.add_op(roles)
    name = LetOp(worker, minimum(new.tids[axis], old.block[axis] - 1))
    func.body.insert_op_before(name, ops_in(func.body)[0])
    func.launch = new


def _is_for_both_roles(op: Op) -> bool:
    """Whether the new threads repeat an op of the prologue, for its values and counters."""
    private = isinstance(op, StoreOp) and array_of(op.buffer).memory == "local"
    return private or bool(op.results) or isinstance(op, BindOp | LetOp | BarrierOp | RequireOp)


def _joins_cluster(op: Op) -> bool:
    return isinstance(op, BarrierOp) and op.scope == "cluster"


def _confine_barriers(top: Op, threads: int) -> None:
    for barrier in walk(top, BarrierOp):
        if barrier.scope == "block" and not barrier.threads:
            barrier.threads = threads


def _registers(func: FuncOp, consumers: int, threads: int) -> tuple[list[Op], list[Op]]:
    """The ops by which the consumers take registers and the producer gives them up, if needed."""
    func.resident = max(func.resident, 1)
    each = REGISTERS // (func.resident * threads) // 8 * 8
    if threads != consumers + WARPGROUP or each >= CONSUMER_REGISTERS:
        return [], []
    chained = any(op.a_layout is None for op in walk(func, MmaOp))
    spare = each * threads - (PRODUCER_REGISTERS if chained else ROOMY_PRODUCER) * WARPGROUP
    count = min(spare // consumers // 8 * 8, CONSUMER_REGISTERS)
    if count <= each:
        return [], []
    left = min((each * threads - count * consumers) // WARPGROUP // 8 * 8, ROOMY_PRODUCER)
    return [SetRegistersOp("increase", count)], [SetRegistersOp("decrease", left)]

"""After `circular-buffer`, a buffer of S `stages` has S slots, filled S - 1 iterations ahead.

Its loop is the innermost that holds both its fill and its reads. A fill keeps its guards and is
skipped past the end of the loop, while every iteration commits a group: so any trip count is valid.
Registers cannot be indexed, so their loop is unrolled by S. `lower-tma` makes rings of its own.

    kernel.for i < n {                  kernel.for early < 2 as unroll {
      fill(i)                             kernel.if early < n { fill(early) }
      kernel.commit copy                  kernel.commit copy
      kernel.wait copy                  }
      use(i)                            kernel.for i < n {
    }                                     kernel.wait copy pending 1
                                          kernel.if i + 2 < n { fill(i + 2) }
                                          kernel.commit copy
                                          use(i)
                                        }
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, all_of, ceildiv, less, loop_var
from fuser.dialects.kernel.control import ForOp, FuncOp, LetOp
from fuser.dialects.kernel.memory import AllocOp, AsyncCopyOp, MemoryOp, alloc_of
from fuser.dialects.kernel.sync import Collective, CommitOp, WaitOp
from fuser.dialects.navigation import ancestors, block_of, reindex, replace, users
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.scalar import BindOp
from fuser.dialects.types import FULL_ALIGNMENT, Array
from fuser.passes.kernel.common.edits import (
    clone,
    guarded,
    has_own_synchronisation,
    label,
    memory_of,
    remove_unused,
    written_in,
)
from fuser.passes.names import Names


@dataclass(frozen=True)
class CircularBuffer(ModulePass):
    name = "circular-buffer"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            loops: dict[ForOp, list[_Ring]] = {}
            for alloc in walk(func, AllocOp):
                if alloc.stages > 1 and not has_own_synchronisation(alloc.result):
                    for loop, ring in _rings(alloc):
                        loops.setdefault(loop, []).append(ring)
            for loop in walk(func, ForOp)[::-1] if loops else ():
                if loop in loops:
                    _pipeline(loop, loops[loop], Names.in_scope(func))


@dataclass(frozen=True)
class _Ring:
    buffer: SSAValue
    stages: int


def _refuse(buffer: SSAValue, reason: str) -> NoReturn:
    assert isinstance(buffer.owner, AllocOp)
    message = f"{label(buffer)} cannot be a circular buffer: {reason}"
    raise ScheduleError(message, buffer.owner.where)


def _writers(buffer: SSAValue) -> list[MemoryOp]:
    return [op for op in users(buffer) if isinstance(op, MemoryOp) and buffer in op.writes]


def _rings(alloc: AllocOp) -> list[tuple[ForOp, _Ring]]:
    """Gives the buffer its slots. It has a loop in each branch that `unswitch` has made."""
    buffer, array, stages = alloc.result, alloc.array, alloc.stages
    accesses, fills = users(buffer), _writers(buffer)
    if array.memory == "global":
        _refuse(buffer, "it is in global memory")
    reading = {loop for op in accesses if op not in fills for loop in ancestors(op)}
    loops: dict[ForOp, None] = {}
    for fill in fills:
        around = [op for op in ancestors(fill) if isinstance(op, ForOp) and op in reading]
        repeating = [loop for loop in around if loop.extent.hi > 1]
        if not around:
            _refuse(buffer, "no serial loop holds both its fill and its reads; inline it into one")
        loops[(repeating or around)[0]] = None
    unit = max(FULL_ALIGNMENT, 8 * alloc.swizzle) // array.dtype.size
    pitch = -(-array.size.hi // unit) * unit
    for op in accesses:
        holders = [loop for loop in ancestors(op) if loop in loops]
        if len(holders) != 1:
            _refuse(buffer, "its values outlive an iteration of the loop that fills it")
        offset = holders[0].var % stages * pitch  # type: ignore[attr-defined]
        reindex(op, buffer, offset.__add__)
    ring = AllocOp(
        type=Array.of([pitch * stages], array.dtype, memory=array.memory).ir, swizzle=alloc.swizzle
    )
    ring.location, ring.result.name_hint = alloc.location, buffer.name_hint
    anchor = next((loop for loop in ancestors(alloc) if loop in loops), alloc)
    block_of(anchor).insert_op_before(ring, anchor)
    buffer.replace_all_uses_with(ring.result)
    replace(alloc, [])
    return [(loop, _Ring(ring.result, stages)) for loop in loops]


def _fill(loop: ForOp, ring: _Ring, rings: Sequence[_Ring]) -> set[Op]:
    """The ops of the loop that fill a ring, with all that they need and all that is around them."""
    inside, written = set(walk(loop.body, Op)), written_in(loop)
    binds = [op for op in inside if isinstance(op, BindOp | LetOp)]
    found: set[Op] = set()
    pending: list[object] = [*_writers(ring.buffer)]
    scratch: set[SSAValue] = set()
    while pending:
        op = pending.pop()
        if not isinstance(op, Op) or op not in inside or op in found:
            continue
        if _involves_others(op):
            _refuse(ring.buffer, "threads work together to compute it; buffer what they read")
        found.add(op)
        exprs = [*op.exprs(), *([op.extent] if isinstance(op, ForOp) else [])]
        pending += [op.parent_op(), *(value.owner for value in op.operands)]
        pending += [bind for bind in binds if any(bind.var in e.vars for e in exprs)]
        for buffer in op.reads if isinstance(op, MemoryOp) else ():
            if buffer in written and alloc_of(buffer):  # Arguments are read as they were at entry.
                scratch.add(buffer)
                pending += _writers(buffer)
    for buffer in scratch:
        private = all(op in found and not isinstance(op, AsyncCopyOp) for op in users(buffer))
        if not private or any(buffer is other.buffer for other in rings):
            reason = f"it is made from {label(buffer)}, which its loop writes; buffer only that"
            _refuse(ring.buffer, reason)
    return found


def _involves_others(op: Op) -> bool:
    """Whether an op of a fill is part of an exchange, whose barriers would stay behind."""
    posts = isinstance(op, MemoryOp) and any(memory_of(buffer) == "global" for buffer in op.writes)
    return posts or isinstance(op, Collective) or "peer" in op.properties


def _pipeline(loop: ForOp, rings: Sequence[_Ring], names: Names) -> None:
    fills = [(ring.stages - 1, _fill(loop, ring, rings)) for ring in rings]
    moved: set[Op] = {
        op for _, fill in fills for op in fill if isinstance(op, MemoryOp) and op.writes
    }
    distances = [d for d, fill in fills if any(isinstance(op, AsyncCopyOp) for op in fill)]
    body, i = ops_in(loop.body), loop.var

    def filling(at: Sequence[Expr], wanted: Sequence[Expr]) -> list[Op]:
        ops: list[Op] = []
        for (_, fill), index, condition in zip(fills, at, wanted, strict=True):
            if (guard := all_of([condition, less(index, loop.extent)])).hi:
                ops += guarded(guard, clone(body, {i: index}, fill))
        return ops + [CommitOp("copy")] * bool(distances)

    early = loop_var(names.fresh(f"{i}.early"), max(d for d, _ in fills))
    prologue = filling([early] * len(fills), [less(early, d) for d, _ in fills])
    ahead = filling([i + d for d, _ in fills], [all_of([])] * len(fills))
    _remove_waits(loop, moved)
    for op in moved:
        replace(op, [])
    waits: list[Op] = [WaitOp("copy", min(distances) - 1)] if distances else []
    loop.body.insert_ops_before([*waits, *ahead], ops_in(loop.body)[0])
    remove_unused(loop.body)
    block = block_of(loop)
    block.insert_op_before(ForOp(early, prologue, "unroll"), loop)
    if distances:
        block.insert_op_after(WaitOp("copy"), loop)
    period = math.lcm(*(ring.stages for ring in rings if memory_of(ring.buffer) == "local"))
    if period > 1 and loop.kind == "serial":
        turn = loop_var(names.fresh(f"{i}.turn"), ceildiv(loop.extent, period))
        slot = loop_var(names.fresh(f"{i}.slot"), period)
        index = turn * period + slot
        steps = guarded(less(index, loop.extent), clone(ops_in(loop.body), {i: index}))
        replace(loop, [ForOp(turn, [ForOp(slot, steps, "unroll")])])


def _remove_waits(loop: ForOp, moved: set[Op]) -> None:
    """Erases the commit and wait that follow a nest whose copies all move ahead."""
    for commit in walk(loop, CommitOp):
        nest, wait = commit.prev_op, commit.next_op
        copies = walk(nest, AsyncCopyOp) if nest is not None else []
        if copies and moved.issuperset(copies) and isinstance(wait, WaitOp) and not wait.pending:
            replace(commit, [])
            replace(wait, [])

"""After `pipeline-rings`, each ring is filled ahead of its use, with all that the fill needs.

A ring of S slots is filled S - 1 iterations ahead. A fill keeps its guards and is skipped past the
end of the loop, so any trip count is valid. Registers cannot be indexed, so their loop is unrolled
by S. The fills of `specialized` rings go to a `kernel.producer` instead, in a copy of the loops and
branches around them, and so run as far ahead as the rings allow, into the next tile too.

    kernel.for i < n {                  kernel.for early < 2 as unroll {
      fill(i)                             kernel.if early < n { fill(early) }
      kernel.ring_commit %ring            kernel.ring_commit %ring
      kernel.ring_wait %ring            }
      use(i)                            kernel.for i < n {
    }                                     kernel.ring_wait %ring
                                          kernel.if i + 2 < n { fill(i + 2) }
                                          kernel.ring_commit %ring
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
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, all_of, ceildiv, less, loop_var
from fuser.dialects.kernel.control import ForOp, FuncOp, LetOp
from fuser.dialects.kernel.memory import AsyncCopyOp, LoadOp, MemoryOp
from fuser.dialects.kernel.rings import ProducerOp, RingAcquireOp, RingCommitOp, RingOp, RingWaitOp
from fuser.dialects.kernel.sync import BarrierOp, CommitOp, WaitOp
from fuser.dialects.kernel.tiles import MmaOp
from fuser.dialects.navigation import ancestor_in, ancestors, block_of, replace, users
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.scalar import BindOp
from fuser.dialects.types import array_of
from fuser.passes.kernel.common.edits import clone, guarded, label, memory_of, remove_unused
from fuser.passes.kernel.common.points import zeros
from fuser.passes.kernel.common.slices import slice_of, writers
from fuser.passes.names import Names


@dataclass(frozen=True)
class PipelineRings(ModulePass):
    name = "pipeline-rings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            loops: dict[ForOp, dict[RingOp, None]] = {}
            apart: list[RingOp] = []
            for acquire in walk(func, RingAcquireOp):
                ring, around = acquire.ring, list(ancestors(acquire))
                if ring.specialized and not isinstance(around[-2:][0], ProducerOp):
                    apart.append(ring)
                elif not (ring.specialized or ring.ahead) and ring.slots > 1:
                    own = (a for a in around if ring.bytes or a.parent is ring.parent)
                    if loop := next((a for a in own if isinstance(a, ForOp)), None):
                        loops.setdefault(loop, {})[ring] = None
            if apart:
                _give_to_producer(func, apart)
            for loop in walk(func, ForOp)[::-1] if loops else ():
                if loop in loops:
                    _run_ahead(loop, list(loops[loop]), Names.in_scope(func))


def _refuse(ring: RingOp, reason: str) -> NoReturn:
    message = f"{label(ring.buffers[0])} cannot be a circular buffer: {reason}"
    raise ScheduleError(message, ring.where)


def _fill(ring: RingOp) -> list[Op]:
    """The ops that fill a ring. Where threads do, its commit is not among them."""
    kinds = (RingAcquireOp, RingCommitOp) if ring.bytes else RingAcquireOp
    steps = [op for op in users(ring.result) if isinstance(op, kinds)]
    return [*steps, *(op for buffer in ring.buffers for op in writers(buffer))]


def _give_to_producer(func: FuncOp, rings: Sequence[RingOp]) -> None:
    """The producer starts once the rings are declared, and the block has drawn its ticket."""
    ops, fills = ops_in(func.body), list(dict.fromkeys(op for ring in rings for op in _fill(ring)))
    first = min(ops.index(ancestor_in(func.body, fill)) for fill in fills)
    start = 1 + max(at for at, op in enumerate(ops[:first]) if _precedes_producer(op))
    given = {op for op in ops[:start] if op.results or isinstance(op, BindOp | LetOp)}
    needed = slice_of(fills, set(walk(func.body, Op)) - given)
    if needed.exchanges or any(memory_of(buffer) != "local" for buffer in needed.scratch):
        reason = "the block's threads work out together where it is loaded from, which a warp of"
        _refuse(rings[0], f"{reason} its own cannot do; leave out warp_specialized")
    body = clone(ops, zeros(func.launch.tids), needed.ops)
    func.body.insert_op_before(producer := ProducerOp(body), ops[start])
    producer.location = rings[0].location
    for fill in fills:
        replace(fill, [])
    remove_unused(func.body)


def _precedes_producer(op: Op) -> bool:
    if isinstance(op, BindOp):
        return isinstance(load := op.value.owner, LoadOp) and memory_of(load.buffer) == "shared"
    is_ring = isinstance(op, RingOp) and op.bytes > 0
    return is_ring or (isinstance(op, BarrierOp) and op.scope == "cluster")


def _fill_in(loop: ForOp, ring: RingOp, rings: Sequence[RingOp]) -> set[Op]:
    """The ops of the loop that fill a ring, with all that they need and all that is around them."""
    needed = slice_of(_fill(ring), set(walk(loop.body, Op)))
    if needed.exchanges:
        _refuse(ring, "threads work together to compute it; buffer what they read")
    for buffer in needed.scratch:
        private = all(op in needed.ops and not isinstance(op, AsyncCopyOp) for op in users(buffer))
        if not private or any(buffer in other.buffers for other in rings):
            _refuse(
                ring, f"it is made from {label(buffer)}, which its loop writes; buffer only that"
            )
    return needed.ops


def _run_ahead(loop: ForOp, rings: Sequence[RingOp], names: Names) -> None:
    """Rings that threads fill commit in every iteration, so that a wait can count their groups."""
    fills = [(ring.slots - 1, _fill_in(loop, ring, rings)) for ring in rings]
    moved: set[Op] = {
        op
        for _, fill in fills
        for op in fill
        if isinstance(op, RingAcquireOp | RingCommitOp) or (isinstance(op, MemoryOp) and op.writes)
    }
    counted = [ring.result for ring in rings if not ring.bytes]
    body, i = ops_in(loop.body), loop.var

    def filling(at: Sequence[Expr], wanted: Sequence[Expr]) -> list[Op]:
        ops: list[Op] = []
        for (_, fill), index, condition in zip(fills, at, wanted, strict=True):
            if all_of([condition, exists := less(index, loop.extent)]).hi:
                ops += guarded(condition, _only_if(exists, clone(body, {i: index}, fill), loop))
        return [*ops, *map(RingCommitOp, counted)]

    steps = [op for h in counted for op in users(h) if isinstance(op, RingCommitOp | RingWaitOp)]
    early = loop_var(names.fresh(f"{i}.early"), max(d for d, _ in fills))
    prologue = filling([early] * len(fills), [less(early, d) for d, _ in fills])
    ahead = filling([i + d for d, _ in fills], [all_of([])] * len(fills))
    _remove_waits(loop, moved)
    for op in (*moved, *steps):
        replace(op, [])
    loop.body.insert_ops_before([*map(RingWaitOp, counted), *ahead], ops_in(loop.body)[0])
    remove_unused(loop.body)
    block = block_of(loop)
    block.insert_op_before(ForOp(early, prologue, "unroll"), loop)
    if any(isinstance(op, AsyncCopyOp) for op in moved):
        block.insert_op_after(WaitOp("copy"), loop)
    for ring in rings:
        ring.ahead = True
    period = math.lcm(*(ring.slots for ring in rings if memory_of(ring.buffers[0]) == "local"))
    if period > 1 and loop.kind == "serial":
        round_ = loop_var(names.fresh(f"{i}.round"), ceildiv(loop.extent, period))
        slot = loop_var(names.fresh(f"{i}.slot"), period)
        index = round_ * period + slot
        unrolled = guarded(less(index, loop.extent), clone(ops_in(loop.body), {i: index}))
        replace(loop, [ForOp(round_, [ForOp(slot, unrolled, "unroll")])])


def _only_if(guard: Expr, fill: list[Op], loop: ForOp) -> list[Op]:
    """Keeps a fill from reading past the loop's end.

    Beside `mma.sync`, asynchronous copies write zeros there instead. That spares a branch, across
    which ptxas could not mix them with the work on the next slot.
    """
    moves = [x for op in fill for x in walk(op, MemoryOp)]
    copies = [x for x in moves if isinstance(x, AsyncCopyOp)]
    # In a short loop, the number of a slot does not wrap around, and so could leave the buffer.
    copies = [x for x in copies if x.target_index.hi + x.width <= array_of(x.target).size.lo]
    if copies != moves or all(product.queue for product in walk(loop, MmaOp)):
        return guarded(guard, fill)
    for copy in copies:
        copy.mask = all_of([copy.mask, guard])
    return fill


def _remove_waits(loop: ForOp, moved: set[Op]) -> None:
    """Erases the commit and wait that follow a nest whose copies all move ahead."""
    for commit in walk(loop, CommitOp):
        nest, wait = commit.prev_op, commit.next_op
        copies = walk(nest, AsyncCopyOp) if nest is not None else []
        if copies and moved.issuperset(copies) and isinstance(wait, WaitOp) and not wait.pending:
            replace(commit, [])
            replace(wait, [])

"""After `sink-waits`, a batch of asynchronous products is waited for only where it must be done.

That is where its sums are used, or its operands are written. The slots that it frees go with the
wait. A loop that does nothing else with them keeps one batch running from each iteration into the
next, if its rings have a producer of their own and enough slots to spare one.

    kernel.for k < n {                      kernel.for k < n {
      wait for a slot; multiply               wait for a slot; multiply
      kernel.wait mma                         kernel.wait mma pending 1
      kernel.ring_release %ring               kernel.if 0 < k { kernel.ring_release %ring }
    }                                       }
                                            kernel.wait mma
                                            kernel.if 0 < n { kernel.ring_release %ring }
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import F32
from fuser.dialects.index import TRUE, ZERO, Expr, all_of, conjuncts, less, stride_of, substitute
from fuser.dialects.kernel.control import ForOp, IfOp
from fuser.dialects.kernel.hopper import FenceOp, MBarrierOp
from fuser.dialects.kernel.memory import LoadOp, written_by
from fuser.dialects.kernel.rings import RingAcquireOp, RingOp, RingReleaseOp, RingWaitOp
from fuser.dialects.kernel.sync import CommitOp, WaitOp
from fuser.dialects.kernel.tiles import PinOp
from fuser.dialects.navigation import block_of
from fuser.dialects.op import Op, walk
from fuser.dialects.types import array_of
from fuser.passes.kernel.common.batches import Batch, batches_in
from fuser.passes.kernel.common.edits import clone, declared_in, detached, guarded

MIN_SLOTS = 4
"""A ring needs this many slots to spare one for the batch that is still running."""


@dataclass(frozen=True)
class SinkWaits(ModulePass):
    name = "sink-waits"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for batch in reversed(batches_in(op)):  # type: ignore[arg-type]
            if not _overlap_iterations(batch):
                _sink(batch)


def _sink(batch: Batch) -> None:
    """Moves the wait down its block, as far as it may go.

    What is computed on the way is pinned, or the CUDA compiler would move that past the wait again.
    """
    last, written = batch.finish[-1], set[SSAValue]()
    while isinstance(op := last.next_op, Op) and not _stops(batch, op):
        batch.wait.pending += isinstance(op, CommitOp) and op.queue == "mma"
        last, written = op, written | written_by(op)
    if last is not batch.finish[-1]:
        stop = last.next_op
        read = [load.buffer for load in walk(stop, LoadOp)] if stop else []
        ready = [b for b in dict.fromkeys(read) if b in written and array_of(b).memory == "local"]
        pins = [PinOp(buffer) for buffer in ready if array_of(buffer).dtype is F32]
        held: list[Op] = [*pins, FenceOp("schedule")] if pins else []
        block_of(last).insert_ops_after([*held, *map(detached, batch.finish)], last)


def _stops(batch: Batch, op: Op) -> bool:
    """Whether the wait must stay ahead of `op`.

    Besides conflicts, that holds for a wait for a slot, which may be the one that the batch holds.
    An op on an mbarrier does not say which buffers it frees or waits for, so it may do either.
    """
    ends = [
        end for end in walk(op, Op) if isinstance(end, WaitOp | CommitOp) and end.queue == "mma"
    ]
    counted = all(end is op and isinstance(end, CommitOp) for end in ends)
    blocks = walk(op, RingAcquireOp) or any(
        step.ring in batch.rings or not step.ring.specialized for step in walk(op, RingWaitOp)
    )
    return not counted or bool(blocks or walk(op, MBarrierOp)) or batch.conflicts(op)


def _overlap_iterations(batch: Batch) -> bool:
    """Leaves the batch running into the next iteration if its loop allows that, and says if so."""
    around, guard = batch.wait.parent_op(), TRUE
    if isinstance(around, IfOp) and around.otherwise.is_empty:
        guard, around = around.condition, around.parent_op()
    if not isinstance(around, ForOp) or not _holds_up_to_some_end(guard, around):
        return False
    loop, own = around, {inner for op in (*batch.issue, *batch.finish) for inner in walk(op, Op)}
    others = [op for op in walk(loop.body, Op) if op not in own and not op.regions]
    filled = {buffer for ring in batch.rings if _can_spare(ring) for buffer in ring.buffers}
    if not all({product.a, product.b} <= filled for product in batch.products):
        return False
    if any(batch.conflicts(op) or isinstance(op, WaitOp | CommitOp) for op in others):
        return False
    releases = [op for op in batch.finish if isinstance(op, RingReleaseOp)]
    pins = [op for op in batch.finish[1:] if op not in releases]
    ran = all_of([less(0, loop.extent), substitute(guard, {loop.var: ZERO})])
    after = [WaitOp("mma"), *guarded(ran, clone(releases)), *map(detached, pins)]
    block_of(loop).insert_ops_after(after, loop)
    late = guarded(less(0, loop.var), [*map(detached, releases)])
    block_of(batch.wait).insert_ops_after(late, batch.wait)
    batch.wait.pending = 1
    return True


def _holds_up_to_some_end(guard: Expr, loop: ForOp) -> bool:
    """Whether a guard, once it fails, does so in all later iterations."""
    steps = [stride_of(p.args[0], loop.var) if p.op == "lt" else None for p in conjuncts(guard)]
    known = guard.vars.isdisjoint(declared_in(loop.body))
    return known and all(step is not None and step.lo >= 0 for step in steps)


def _can_spare(ring: RingOp) -> bool:
    return ring.specialized and ring.slots >= MIN_SLOTS

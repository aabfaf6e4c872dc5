"""After `lower-tma`, no store is `via tma`: one thread moves whole boxes, and the others wait.

Adjacent loads with equal `stages` share a *ring*: a buffer with that many slots, which are used in
turn. This pass fills each slot just before it is read, and `pipeline-rings` later moves the fills
to earlier iterations. A load that is the same in all blocks of a cluster is multicast, if the
target can do that: each block issues a share, which lands in all of them. A buffer that TMA stores
is rewritten only when TMA has read it. Guards that TMA does not check itself remain.

    kernel.if tid.x == 0 {                      kernel.if tid.x == 0 {
      kernel.for i < 256 as bulk {                kernel.ring_acquire %ring as fill
        %v = kernel.load %x[...] at [...]         kernel.tma_load %map at [...] to %s[...] on ...
        kernel.store %v to %s[i] via tma          kernel.ring_commit %ring
      }                                         }
    }                                           kernel.ring_wait %ring as use
    ... kernel.load %s[...] ...                 ... kernel.load %s[...] ...
                                                kernel.ring_release %ring
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import TRUE, ZERO, Var, all_of, bounded, equal, less
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, LetOp, RequireOp, loops_of_kind
from fuser.dialects.kernel.hopper import FenceOp, TensorMapOp, TmaLoadOp, TmaStoreOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, StoreOp, Transfer, alloc_of
from fuser.dialects.kernel.rings import (
    RingAcquireOp,
    RingCommitOp,
    RingOp,
    RingReleaseOp,
    RingWaitOp,
)
from fuser.dialects.kernel.sync import BarrierOp, CommitOp, WaitOp
from fuser.dialects.navigation import ancestor_in, ancestors, block_of, indices, replace, users
from fuser.dialects.op import Op, ops_in, set_name, walk
from fuser.dialects.scalar import BindOp, ScalarOp
from fuser.dialects.target import target_of
from fuser.passes.kernel.common.boxes import Copy
from fuser.passes.kernel.common.edits import common_block, end_of_use, guarded, memory_of, span_in
from fuser.passes.kernel.common.points import slab_barrier
from fuser.passes.kernel.common.slices import writers
from fuser.passes.kernel.common.slots import Counter, make_ring, pitch
from fuser.passes.names import Names

MULTICAST_BYTES = 2048
"""A smaller buffer does not repay the arrivals from other blocks that would free it."""
MAX_EXTENT = 1 << 30
"""Coordinates have 32 bits, and those of a box may lie past the end."""
_Step = ScalarOp | LetOp | IfOp | LoadOp | StoreOp | Transfer
"""The ops through which a thread comes by an index that it looks up."""


@dataclass(frozen=True)
class LowerTma(ModulePass):
    name = "lower-tma"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        for func in walk(op, FuncOp):
            stores = [store for store in walk(func, StoreOp) if store.via == "tma"]
            if stores and not target.has_clusters:
                raise ScheduleError(f"{target.arch} has no TMA; use cp.async", stores[0].where)
            if stores:
                _Kernel(func, target.has_multicast).lower(stores)
            for loop in walk(func, ForOp):
                if loop.kind == "bulk":
                    loop.kind = "serial"


class _Kernel:
    """Lowers the TMA copies of one kernel. The ops in `prologue` go at the kernel's start."""

    def __init__(self, func: FuncOp, may_multicast: bool) -> None:
        self.may_multicast = may_multicast
        self.func, self.launch, self.names = func, func.launch, Names.in_scope(func)
        self.prologue: list[Op] = []
        self.definitions: dict[Var, list[Op]] = {}
        for op in walk(func, Op):
            if isinstance(op, BindOp | LetOp):
                self.definitions.setdefault(op.var, []).append(op)

    def lower(self, stores: Sequence[StoreOp]) -> None:
        copies = [self._copy(store) for store in stores]
        for copy in copies:
            if not self._behind(copy.variables).isdisjoint(copy.covered):
                copy.refuse("one thread knows where its whole tile lies")
        loads = [copy for copy in copies if copy.loads]
        drains: dict[AllocOp, list[Copy]] = {}
        for copy in copies:
            if not copy.loads:
                drains.setdefault(copy.alloc, []).append(copy)
        filled = {copy.alloc for copy in loads}
        for alloc, group in drains.items():
            self._drain(alloc, group, alloc in filled)
        for group in _adjacent(loads):
            self._fill(group)
        self.func.body.insert_ops_before(self.prologue, ops_in(self.func.body)[0])
        if drains:
            self.func.body.add_op(WaitOp("bulk"))

    def _copy(self, store: StoreOp) -> Copy:
        """A load moves its whole nest. So does a store, unless it has bulk loops."""
        if alloc_of(store.buffer) is None and (bulk := loops_of_kind(store, "bulk")):
            return Copy(store, bulk[0], ())
        root: Op = store
        for outer in ancestors(store):
            moves = [op for op in walk(outer, Op) if not isinstance(op, ForOp | IfOp)]
            if len(moves) > 2 or isinstance(outer, FuncOp):
                break
            root = outer
        if root is store and isinstance(load := store.prev_op, LoadOp):  # It has no loop at all.
            block_of(store).insert_op_before(root := IfOp(TRUE), load)
            for op in (load, store):
                root.then.add_op(block_of(op).detach_op(op))
        return Copy(store, root, self.launch.tids)

    def _behind(self, variables: Iterable[Var]) -> set[Var]:
        """The variables that those of `variables` which a let or a bind defines are computed from.

        What a block loads from its own registers or shared memory may vary with its rank. What a
        thread loads from its registers also varies with all that decided what it stored there.
        """
        found: set[Var] = set()
        seen: set[Op] = set()
        pending: list[object] = [op for v in variables for op in self.definitions.get(v, ())]
        while pending:
            op = pending.pop()
            if not isinstance(op, _Step) or op in seen:
                continue
            seen.add(op)
            used = {v for e in op.exprs() for v in e.vars}
            for buffer in op.reads if isinstance(op, LoadOp | Transfer) else ():
                if memory_of(buffer) != "global" and "peer" not in op.properties:
                    used.add(self.launch.rank)
                if memory_of(buffer) == "local":
                    pending += [x for store in writers(buffer) for x in (store, *ancestors(store))]
            found |= used
            pending += [x.owner for x in op.operands]
            pending += [definition for v in used for definition in self.definitions.get(v, ())]
        return found

    def _described(self, described: TensorMapOp) -> SSAValue:
        self.prologue.append(described)
        for extent in described.shape:
            if (fits := less(extent, MAX_EXTENT + 1)) is not TRUE:
                message = f"TMA can address an axis of up to {MAX_EXTENT} elements, not {{}}"
                self.prologue.append(RequireOp(fits, message, [extent]))
        return described.result

    def _fill(self, copies: Sequence[Copy]) -> None:
        launch, first = self.launch, copies[0]
        block, around = block_of(first.root), _require_uniform(first, launch.tids)
        repeats = any(isinstance(op, ForOp) for op in ancestors(first.root))
        slots, specialized = (
            (first.alloc.stages, first.alloc.specialized) if repeats else (1, False)
        )
        fill, use = (bounded(self.names.fresh(stem), 0, slots - 1) for stem in ("filled", "used"))
        named = [fill, use] if slots > 1 else [None, None]
        filled, used = (ZERO if slot is None else slot for slot in named)
        readers = [op for c in copies for op in users(c.alloc.result) if op is not c.store]
        last = end_of_use(span_in(block, [copies[-1].root, *readers])[-1])
        moves = []
        for copy in copies:
            deciding = around | self._behind(around | copy.variables)
            same = launch.rank not in deciding and not copy.depends_on(launch.rank)
            worth = copy.alloc.bytes >= MULTICAST_BYTES
            shares = launch.cluster if self.may_multicast and same and worth else 1
            described, boxes = copy.boxes(shares)
            moves.append((described, boxes, shares, pitch(copy.alloc)))
            self._described(described)
        buffers = [make_ring(copy.alloc, used, self.prologue) for copy in copies]
        size = sum(described.bytes * len(boxes) for described, boxes, *_ in moves)
        self.prologue.append(ring := RingOp(slots, buffers, size, specialized))
        ring.location = first.store.location
        set_name(handle := ring.result, "ring")

        issued: list[Op] = [RingAcquireOp(handle, named[0])]
        for (described, boxes, shares, step), buffer in zip(moves, buffers, strict=True):
            ends = [(box.coordinates, buffer, box.index + filled * step) for box in boxes]
            loads = [TmaLoadOp(described.result, *end, handle, filled, shares > 1) for end in ends]
            for rank in range(min(shares, len(loads))):
                own = equal(launch.rank, rank) if shares > 1 else TRUE
                issued += guarded(own, loads[rank::shares])
        producer = IfOp(launch.first_thread, [*issued, RingCommitOp(handle)])
        producer.location = first.store.location
        if repeats:
            block.insert_op_after(RingReleaseOp(handle), last)
        block.insert_ops_before([producer, RingWaitOp(handle, named[1])], copies[-1].root)
        for copy in copies:
            replace(copy.root, [])

    def _drain(self, alloc: AllocOp, copies: Sequence[Copy], filled: bool) -> None:
        buffer = alloc.result
        barrier, block = self._barrier(alloc), common_block(users(buffer))
        last = span_in(block, [copy.root for copy in copies])[-1]
        block.insert_op_after(commit := CommitOp("bulk"), last)
        if filled:  # The ring that TMA fills is freed as soon as its last reader is done.
            block.insert_op_after(WaitOp("bulk"), commit)
        else:
            span = span_in(block, writers(buffer))
            if any(ancestor_in(block, copy.root) in span for copy in copies):
                copies[0].refuse("its whole buffer is written before it is stored")
            _require_uniform(copies[0], self.launch.tids, span[0])
            slot = Counter(self.names.fresh("drain"), alloc.stages, self.prologue)
            free = [WaitOp("bulk", alloc.stages - 1), barrier.clone()]
            repeats = any(isinstance(op, ForOp) for op in ancestors(span[0]))
            block.insert_ops_before([*slot.read(), *(free if repeats else ())], span[0])
            block.insert_ops_after([FenceOp("proxy"), barrier], span[-1])
        for copy in copies:
            described, boxes = copy.boxes()
            target = self._described(described)
            stores = [TmaStoreOp(target, box.coordinates, buffer, box.index) for box in boxes]
            issuer = TRUE if loops_of_kind(copy.store, "bulk") else self.launch.first_thread
            replace(copy.root, guarded(all_of([copy.guard, issuer]), stores))
        if not filled:
            make_ring(alloc, slot.value, self.prologue)

    def _barrier(self, alloc: AllocOp) -> BarrierOp:
        """A barrier for the threads that share elements: a slab, if each has a part of its own."""
        if (barrier := slab_barrier(self.launch)) is None:
            return BarrierOp()
        slab, part = barrier.id - 1, alloc.array.size // barrier.id.hi
        apart = part.lo > 0
        for op in users(alloc.result):
            apart = apart and all(i // part is slab for i in indices(op, alloc.result).values())
            moves = [u for u in users(op.result) if isinstance(u, StoreOp)] if op.results else []
            apart = apart and all(loops_of_kind(u, "bulk") for u in moves if u.via == "tma")
        return barrier if apart else BarrierOp()


def _require_uniform(copy: Copy, threads: Sequence[Var], at: Op | None = None) -> frozenset[Var]:
    """The variables that decide whether and how often the copy runs. None may be a thread's."""
    around = [op for op in ancestors(at or copy.root) if isinstance(op, ForOp | IfOp)]
    deciding = frozenset[Var]().union(
        *((op.extent if isinstance(op, ForOp) else op.condition).vars for op in around)
    )
    if not deciding.isdisjoint(threads):
        copy.refuse("all threads of a block reach it together")
    return deciding


def _adjacent(loads: Sequence[Copy]) -> list[list[Copy]]:
    """Groups the loads that can share a ring: of one kind, with only preparations between them."""
    groups: list[list[Copy]] = []
    for copy in loads:
        before = copy.root.prev_op
        while _is_preparation(before):
            assert before is not None
            before = before.prev_op
        last = groups[-1][-1] if groups else None
        if last and last.root is before and _ring_kind(last) == _ring_kind(copy):
            groups[-1].append(copy)
        else:
            groups.append([copy])
    return groups


def _is_preparation(op: object) -> bool:
    """Whether an op only allocates on chip, or works out where a box lies."""
    if isinstance(op, LoadOp):
        return alloc_of(op.buffer) is None
    return isinstance(op, ScalarOp) or (isinstance(op, AllocOp) and op.array.memory != "global")


def _ring_kind(copy: Copy) -> tuple[int, bool]:
    return copy.alloc.stages, copy.alloc.specialized

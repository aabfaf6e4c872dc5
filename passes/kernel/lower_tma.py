"""After `lower-tma`, no store is `via tma`: one thread moves whole boxes, and the others wait.

Adjacent loads with equal `stages` share a ring, each slot with a full and an empty mbarrier. Here a
slot is filled just before its use; `prefetch-tma` and `specialize-warps` move that ahead. A load
that is the same in all blocks of a cluster is multicast, each block issuing its share. A stored
buffer is rewritten only when TMA has read it. Guards that TMA does not check itself remain.

    kernel.if tid.x == 0 {                      kernel.if tid.x == 0 {
      kernel.for i < 256 as bulk {                kernel.mbarrier_wait %bars[empty] parity ...
        %v = kernel.load %x[...] at [...]         kernel.mbarrier_arrive %bars[full] expect 1024
        kernel.store %v to %s[i] via tma          kernel.tma_load %map at [...] to %s[...] on ...
      }                                         }
    }                                           kernel.mbarrier_wait %bars[full] parity ...
    ... kernel.load %s[...] ...                 ... kernel.load %s[...] ...
                                                kernel.fence proxy
                                                kernel.mbarrier_arrive %bars[empty]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import U64
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import TRUE, ZERO, Expr, Var, all_of, equal, less, loop_var
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, RequireOp, loops_of_kind
from fuser.dialects.kernel.hopper import (
    FenceOp,
    MBarrierArriveOp,
    MBarrierInitOp,
    MBarrierWaitOp,
    TensorMapOp,
    TmaLoadOp,
    TmaStoreOp,
    WgmmaOp,
)
from fuser.dialects.kernel.memory import AllocOp, LoadOp, MemoryOp, StoreOp, alloc_of
from fuser.dialects.kernel.sync import BarrierOp, CommitOp, WaitOp
from fuser.dialects.navigation import ancestor_in, ancestors, block_of, indices, replace, users
from fuser.dialects.op import Op, ops_in, set_name, walk
from fuser.dialects.target import WARP, target_of
from fuser.dialects.types import Array, array_of
from fuser.passes.kernel.common.boxes import Copy
from fuser.passes.kernel.tiles.rings import Counter, make_ring, pitch

NAMED_BARRIERS = 15
MULTICAST_BYTES = 2048
"""A smaller buffer does not repay the arrivals from other blocks that would free it."""
MAX_EXTENT = 1 << 30
"""Coordinates have 32 bits, and those of a box may lie past the end."""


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
                _Kernel(func).lower(stores)
            for loop in walk(func, ForOp):
                if loop.kind == "bulk":
                    loop.kind = "serial"


class _Kernel:
    """`prologue` goes at the kernel's start, with `inits` in one thread; `farewells` at its end."""

    def __init__(self, func: FuncOp) -> None:
        self.func, self.launch = func, func.launch
        self.first_thread = all_of(equal(v, 0) for v in self.launch.tids if v.hi)
        self.prologue: list[Op] = []
        self.inits: list[Op] = []
        self.farewells: list[Op] = []
        self.multicasts = self.meets_at_exit = False
        self.rings = 0

    def lower(self, stores: Sequence[StoreOp]) -> None:
        copies = [self._copy(store) for store in stores]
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
        if self.inits:
            scope = "cluster" if self.multicasts else "block"
            setup = IfOp(self.first_thread, [*self.inits, FenceOp("mbarrier")])
            self.prologue += [setup, BarrierOp(scope, relaxed=self.multicasts)]
        self.func.body.insert_ops_before(self.prologue, ops_in(self.func.body)[0])
        if drains:
            self.func.body.add_op(WaitOp("bulk"))
        self.func.body.add_ops(self.farewells)
        if self.meets_at_exit:
            self.func.body.add_op(BarrierOp("cluster"))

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

    def _described(self, described: TensorMapOp) -> SSAValue:
        self.prologue.append(described)
        for extent in described.shape:
            if (fits := less(extent, MAX_EXTENT + 1)) is not TRUE:
                message = f"TMA can address an axis of up to {MAX_EXTENT} elements, not {{}}"
                self.prologue.append(RequireOp(fits, message, [extent]))
        return described.result

    def _counter(self, stem: str, period: int) -> Counter:
        return Counter(f"{stem}.{self.rings}", period, self.prologue)

    def _fill(self, copies: Sequence[Copy]) -> None:
        self.rings += 1
        launch, first = self.launch, copies[0]
        block, stages = block_of(first.root), first.alloc.stages
        around = _require_uniform(first, launch.tids)
        repeats = any(isinstance(op, ForOp) for op in ancestors(first.root))
        period = 2 * stages if repeats else 1
        fill, use = self._counter("fill", period), self._counter("use", period)
        slot = fill.value % stages
        mbarriers = AllocOp(
            type=Array.of([2 * stages], U64, memory="shared").ir,
            stages=stages if repeats else 1,
            specialized=first.alloc.specialized and repeats,
        )
        set_name(bars := mbarriers.result, "mbarriers")
        self.prologue.append(mbarriers)

        readers = [op for c in copies for op in users(c.alloc.result) if op is not c.store]
        last = _span(block, [copies[-1].root, *readers])[-1]
        issued: list[Op] = []
        size, multicast = 0, False
        for copy in copies:
            same = launch.rank not in around and not copy.depends_on(launch.rank)
            worth = copy.alloc.array.size.hi * copy.alloc.array.dtype.size >= MULTICAST_BYTES
            shares = launch.cluster if same and worth else 1
            described, boxes = copy.boxes(shares)
            source, step = self._described(described), pitch(copy.alloc)
            ring = make_ring(copy.alloc, use.value % stages, self.prologue)
            loads = [
                TmaLoadOp(
                    source, b.coordinates, ring, b.index + slot * step, bars, slot, shares > 1
                )
                for b in boxes
            ]
            for rank in range(min(shares, len(loads))):
                issued += _guarded(
                    equal(launch.rank, rank) if shares > 1 else TRUE, loads[rank::shares]
                )
            size += described.bytes * len(boxes)
            multicast |= shares > 1
        self.multicasts |= multicast

        self.inits += [MBarrierInitOp(bars, ZERO + i, 1) for i in range(stages)]
        issued.insert(0, MBarrierArriveOp(bars, slot, bytes=size))
        if repeats:
            by_warp = all(isinstance(op, WgmmaOp) for op in readers)
            count, release = self._release(bars, use.value % stages + stages, by_warp, multicast)
            self.inits += [MBarrierInitOp(bars, ZERO + stages + i, count) for i in range(stages)]
            issued.insert(0, MBarrierWaitOp(bars, slot + stages, 1 - fill.value // stages))
            while isinstance(last.next_op, CommitOp | WaitOp):
                last = last.next_op
            block.insert_ops_after(release, last)
        if multicast and repeats:  # No block exits before its peers have freed each of its slots.
            freed = MBarrierWaitOp(bars, use.value % stages + stages, 1 - use.value // stages)
            each = ForOp(loop_var(f"slot.{self.rings}", stages), [*use.read(), freed])
            self.farewells.append(IfOp(self.first_thread, [each]))
        self.meets_at_exit |= multicast and not repeats
        wait = MBarrierWaitOp(bars, use.value % stages, use.value // stages)
        producer = IfOp(self.first_thread, [*fill.read(), *issued])
        producer.location = first.store.location
        block.insert_ops_before([producer, *use.read(), wait], first.root)
        for copy in copies:
            replace(copy.root, [])

    def _release(
        self, bars: SSAValue, empty: Expr, by_warp: bool, multicast: bool
    ) -> tuple[int, list[Op]]:
        """The arrivals that free a slot, and the ops that make them, at every block that fills it.

        A warp waits for its wgmma as one, so one lane can speak for it. Ordinary reads may still be
        in flight when their thread arrives, and TMA would overtake them but for a proxy fence.
        """
        launch = self.launch
        peers = launch.cluster if multicast else 1
        if by_warp:
            lane = launch.thread % WARP
            arrival = MBarrierArriveOp(bars, empty, lane % peers if multicast else None)
            return launch.threads // WARP * peers, [IfOp(less(lane, peers), [arrival])]
        ranks = [ZERO + rank for rank in range(peers)] if multicast else [None]
        arrivals = [MBarrierArriveOp(bars, empty, rank) for rank in ranks]
        return launch.threads * peers, [FenceOp("proxy"), *arrivals]

    def _drain(self, alloc: AllocOp, copies: Sequence[Copy], filled: bool) -> None:
        buffer = alloc.result
        team = self._team(alloc)
        block = _shared_block(alloc)
        last = _span(block, [copy.root for copy in copies])[-1]
        block.insert_op_after(commit := CommitOp("bulk"), last)
        if filled:  # The ring that TMA fills is freed as soon as its last reader is done.
            block.insert_op_after(WaitOp("bulk"), commit)
        else:
            writers = [
                op for op in users(buffer) if isinstance(op, MemoryOp) and buffer in op.writes
            ]
            span = _span(block, writers)
            if any(ancestor_in(block, copy.root) in span for copy in copies):
                copies[0].refuse("its whole buffer is written before it is stored")
            _require_uniform(copies[0], self.launch.tids, span[0])
            self.rings += 1
            turn = self._counter("drain", alloc.stages)
            free = [WaitOp("bulk", alloc.stages - 1), team.clone()]
            repeats = any(isinstance(op, ForOp) for op in ancestors(span[0]))
            block.insert_ops_before([*turn.read(), *(free if repeats else ())], span[0])
            block.insert_ops_after([FenceOp("proxy"), team], span[-1])
        for copy in copies:
            described, boxes = copy.boxes()
            target = self._described(described)
            stores = [TmaStoreOp(target, box.coordinates, buffer, box.index) for box in boxes]
            whole = not loops_of_kind(copy.store, "bulk")
            replace(
                copy.root,
                _guarded(all_of([copy.guard, self.first_thread if whole else TRUE]), stores),
            )
        if not filled:
            make_ring(alloc, turn.value, self.prologue)

    def _team(self, alloc: AllocOp) -> BarrierOp:
        """A barrier for the threads that share elements: a row of the block, if each has a part."""
        (width, rows, planes), row = self.launch.block, self.launch.tids[1]
        part = alloc.array.size // rows
        apart = planes == 1 and 1 < rows <= NAMED_BARRIERS and width % WARP == 0 and part.lo > 0
        for op in users(alloc.result):
            apart = apart and all(i // part is row for i in indices(op, alloc.result).values())
            moves = [u for u in users(op.result) if isinstance(u, StoreOp)] if op.results else []
            apart = apart and all(loops_of_kind(u, "bulk") for u in moves if u.via == "tma")
        return BarrierOp(id=row + 1, threads=width) if apart else BarrierOp()


def _guarded(condition: Expr, ops: Sequence[Op]) -> list[Op]:
    return list(ops) if condition is TRUE else [IfOp(condition, ops)]


def _span(block: Block, inner: Sequence[Op]) -> list[Op]:
    """The ops of `block` from the first that holds one of `inner` to the last that does."""
    holders, ops = {ancestor_in(block, op) for op in inner}, ops_in(block)
    places = [at for at, op in enumerate(ops) if op in holders]
    return ops[places[0] : places[-1] + 1]


def _shared_block(alloc: AllocOp) -> Block:
    """The innermost block that holds all accesses of a buffer."""
    first, *others = (
        [op.parent for op in (user, *ancestors(user))] for user in users(alloc.result)
    )
    return next(block for block in first if block and all(block in blocks for blocks in others))


def _require_uniform(copy: Copy, threads: Sequence[Var], at: Op | None = None) -> frozenset[Var]:
    """The variables that decide whether, and how often, the copy is reached. No thread may."""
    around = [op for op in ancestors(at or copy.root) if isinstance(op, ForOp | IfOp)]
    deciding = frozenset[Var]().union(
        *((op.extent if isinstance(op, ForOp) else op.condition).vars for op in around)
    )
    if not deciding.isdisjoint(threads):
        copy.refuse("all threads of a block reach it together")
    return deciding


def _adjacent(loads: Sequence[Copy]) -> list[list[Copy]]:
    """Runs of loads with only allocs between them, whose buffers have the same kind of ring."""
    groups: list[list[Copy]] = []
    for copy in loads:
        before = copy.root.prev_op
        while isinstance(before, AllocOp) and array_of(before.result).memory != "global":
            before = before.prev_op
        last = groups[-1][-1] if groups else None
        if last and last.root is before and _ring_kind(last) == _ring_kind(copy):
            groups[-1].append(copy)
        else:
            groups.append([copy])
    return groups


def _ring_kind(copy: Copy) -> tuple[int, bool]:
    return copy.alloc.stages, copy.alloc.specialized

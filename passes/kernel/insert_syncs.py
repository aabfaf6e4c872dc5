"""After `insert-syncs`, a barrier lies between any two conflicting uses of shared memory.

Two uses conflict if different threads touch the same byte, and one of them writes it. So buffers
that share an address count, and so do uses in different iterations of a loop. Each block of ops
gets the fewest barriers that cut all of its conflicts. A barrier joins just the threads concerned:
a warp, a slab (the threads that agree in the block's last dimension) or the whole block.

An asynchronous op conflicts with earlier ops where it is issued, and with later ones where it is
waited for. TMA and the reads of other blocks bring their own synchronisation, and are left alone.

    kernel.for i < n {                          kernel.for i < n {
      kernel.store %v to %s[tid.x]                kernel.barrier block
      %w = kernel.load %s[31 - tid.x]             kernel.store %v to %s[tid.x]
    }                                             kernel.barrier block
                                                  %w = kernel.load %s[31 - tid.x]
                                                }
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Expr, Var, conjuncts, substitute
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, LetOp
from fuser.dialects.kernel.hopper import FenceOp
from fuser.dialects.kernel.memory import AllocOp, MemoryOp, alloc_of
from fuser.dialects.kernel.sync import QUEUES, BarrierOp, WaitOp
from fuser.dialects.kernel.tiles import PinOp
from fuser.dialects.kernel.uniformity import Uniformity
from fuser.dialects.navigation import ancestors
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.target import WARP
from fuser.passes.kernel.common.edits import declared_in, has_own_synchronisation, label, memory_of
from fuser.passes.kernel.common.footprints import Footprint, reach
from fuser.passes.kernel.common.points import slab_barrier

Footprints = frozenset[Footprint]
NOTHING: Footprints = frozenset()


@dataclass(frozen=True)
class InsertSyncs(ModulePass):
    name = "insert-syncs"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            allocs = [alloc for alloc in walk(func, AllocOp) if alloc.array.memory == "shared"]
            for alloc in allocs:
                alloc.check(alloc.offset >= 0, "needs an offset: run allocate-shared")
            if allocs:
                _Kernel(func).synchronise()


@dataclass(frozen=True)
class _Summary:
    """What a statement touches before its first barrier (`head`) and after its last (`tail`).

    It `cuts` if every thread that runs it surely passes a barrier.
    """

    head: Footprints = NOTHING
    tail: Footprints = NOTHING
    cuts: bool = False


@dataclass(frozen=True)
class _Place:
    """Code under `guards` and `lets`, which all threads of a block may run `together`."""

    together: bool
    guards: tuple[Expr, ...]
    lets: Mapping[Var, Expr]


def _forget(footprints: Iterable[Footprint], variables: set[Var]) -> Footprints:
    return frozenset(footprint.forget(variables) for footprint in footprints)


def _barriers(func: FuncOp) -> dict[int, BarrierOp]:
    """By the size of the groups of threads that conflict, the smallest barrier that parts them.

    Named barriers limit how many blocks fit on a multiprocessor, so they are for kernels with one.
    """
    launch = func.launch
    if launch.threads % WARP or launch.threads == WARP:
        return {1: BarrierOp()}
    slab = slab_barrier(launch) if func.resident == 1 else None
    found = {1: BarrierOp(threads=WARP), WARP: BarrierOp()}
    return (
        found | {WARP: slab, slab.threads: BarrierOp()} if slab and slab.threads > WARP else found
    )


class _Kernel:
    def __init__(self, func: FuncOp) -> None:
        self.launch, self.uniformity = func.launch, Uniformity(func)
        self.in_flight: dict[str, Footprints] = dict.fromkeys(QUEUES, NOTHING)
        self.variables = declared_in(func.body)
        self.allocs = {
            alloc
            for alloc in walk(func, AllocOp)
            if alloc.array.memory == "shared" and not has_own_synchronisation(alloc.result)
        }
        self.inserting = True
        self.body, self.barriers = func.body, _barriers(func)
        self.group, self.reaches = max(self.barriers), set[int]()

    def synchronise(self) -> None:
        """Parts the largest groups of threads first, which may leave the smaller nothing to do."""
        for group in sorted(self.barriers, reverse=True):
            if group == max(self.barriers) or group in self.reaches:
                self.group, self.in_flight = group, dict.fromkeys(self.in_flight, NOTHING)
                self.block(self.body, _Place(True, (), {}))

    def _conflict(self, a: Footprint, b: Footprint) -> bool:
        self.reaches.add(found := reach(a, b, self.launch, tuple(self.barriers)))
        return found >= self.group

    def footprints(self, op: MemoryOp, place: _Place) -> Footprints:
        found = []
        for buffer, writes, index, width, mask in op.accesses:
            alloc = alloc_of(buffer)
            if alloc is None or alloc not in self.allocs:
                continue
            size, start = alloc.array.dtype.size, alloc.offset
            address = None if index is None else substitute(index, place.lets) * size + start
            end = start + alloc.array.size.hi * size
            guards = place.guards + conjuncts(substitute(mask, place.lets))
            footprint = Footprint(writes, start, end, address, width * size, guards, frozenset())
            found.append(footprint.forget(self.uniformity.varying))
        return frozenset(found)

    def statement(self, op: Op, place: _Place) -> _Summary:
        if isinstance(op, BarrierOp):
            wider = (b for group, b in self.barriers.items() if group >= self.group)
            alike = any((op.id, op.threads) == (b.id, b.threads) for b in wider)
            is_whole = alike or op.threads in (0, self.launch.threads)
            return _Summary(cuts=is_whole and not op.half and not op.relaxed)
        if isinstance(op, WaitOp):
            landed = self.in_flight[op.queue]
            if not op.pending:
                self.in_flight[op.queue] = NOTHING
            return _Summary(tail=landed)
        if isinstance(op, MemoryOp):
            touched = self.footprints(op, place)
            if op.queue:
                self.in_flight[op.queue] |= _forget(touched, self.variables)
                return _Summary(head=touched)
            return _Summary(touched, touched)
        if not isinstance(op, IfOp | ForOp):
            return _Summary()
        if self.uniformity.diverges(op):
            inside = dataclasses.replace(place, together=False)
            summary = self.branch(op, inside) if isinstance(op, IfOp) else self.loop(op, inside)
            return dataclasses.replace(summary, cuts=False)
        return self.branch(op, place) if isinstance(op, IfOp) else self.loop(op, place)

    def branch(self, op: IfOp, place: _Place) -> _Summary:
        guards = place.guards + conjuncts(substitute(op.condition, place.lets))
        before = dict(self.in_flight)
        then = self.block(op.then, dataclasses.replace(place, guards=guards))
        after, self.in_flight = self.in_flight, before
        otherwise = self.block(op.otherwise, place)
        self._also_in_flight(after)
        return _Summary(
            then.head | otherwise.head, then.tail | otherwise.tail, then.cuts and otherwise.cuts
        )

    def loop(self, op: ForOp, place: _Place) -> _Summary:
        before, repeats = dict(self.in_flight), op.extent.hi > 1
        if repeats and walk(op, WaitOp):  # Its waits also end what earlier iterations began.
            inserting, self.inserting = self.inserting, False
            self.block(op.body, place)
            self.inserting = inserting
            self._also_in_flight(before)
        body = self.block(op.body, place, op if repeats else None)
        if op.extent.lo < 1:
            self._also_in_flight(before)
        head, tail = (_forget(part, {op.var}) for part in (body.head, body.tail))
        return _Summary(head, tail, body.cuts and op.extent.lo > 0)

    def _also_in_flight(self, more: Mapping[str, Footprints]) -> None:
        self.in_flight = {queue: own | more[queue] for queue, own in self.in_flight.items()}

    def block(self, block: Block, place: _Place, loop: ForOp | None = None) -> _Summary:
        ops: list[Op] = []
        steps: list[_Summary] = []
        own: set[Var] = set()
        for op in ops_in(block):
            own.update(() if op.regions else op.declares())
            if isinstance(op, LetOp):
                lets = {**place.lets, op.var: substitute(op.value, place.lets)}
                place = dataclasses.replace(place, lets=lets)
            elif (step := self.statement(op, place)) != _Summary():
                ops.append(op)
                steps.append(step)
        conflicts = list(self.conflicts(steps, loop, own, place)) if self.inserting else []
        for gap in sorted(_fewest(conflicts, len(steps)), reverse=True):
            if not place.together:
                self._refuse(ops[gap])
            first = ops[gap]
            while _opens_wgmma(first.prev_op):
                first = first.prev_op  # type: ignore[assignment]
            block.insert_op_before(self.barriers[self.group].clone(), first)
            steps.insert(gap, _Summary(cuts=True))
        cuts = [at for at, step in enumerate(steps) if step.cuts]
        head = (f for step in steps[: cuts[0] + 1 if cuts else None] for f in step.head)
        tail = (f for step in steps[cuts[-1] if cuts else 0 :] for f in step.tail)
        return _Summary(_forget(head, own), _forget(tail, own), bool(cuts))

    def conflicts(
        self, steps: Sequence[_Summary], loop: ForOp | None, own: set[Var], place: _Place
    ) -> Iterator[tuple[int, int]]:
        """Pairs (earlier, later): each step, after the nearest one that it conflicts with.

        The steps of earlier iterations of `loop` have negative numbers.
        """
        tails = [step.tail for step in steps]
        if loop is not None:
            past = [_forget(tail, own) for tail in tails]
            last = [frozenset(f.earlier(loop.var) for f in tail) for tail in past]
            tails = [*(_forget(tail, {loop.var}) for tail in past), *last, *tails]
        shift = len(tails) - len(steps)
        for later, step in enumerate(steps):
            for earlier in range(later - 1, -shift - 1, -1) if step.head else ():
                pairs = ((a, b) for a in tails[earlier + shift] for b in step.head)
                if not place.together:  # A nest that only writes gives each element to one thread.
                    pairs = ((a, b) for a, b in pairs if a.writes != b.writes)
                if any(self._conflict(a, b) for a, b in pairs):
                    yield earlier, later
                    break
                if steps[earlier % len(steps)].cuts:
                    break

    def _refuse(self, op: Op) -> None:
        accesses = (access for inner in walk(op, MemoryOp) for access in inner.accesses)
        buffer = next(buffer for buffer, *_ in accesses if memory_of(buffer) == "shared")
        guard = next(outer for outer in ancestors(op) if self.uniformity.diverges(outer))
        test = guard.condition if isinstance(guard, IfOp) else guard.extent  # type: ignore[attr-defined]
        raise ScheduleError(
            f"threads exchange values through {label(buffer)} under `{test}`, where not all of "
            "them could reach a barrier; inline it less deeply",
            op.where,
        )


def _opens_wgmma(op: object) -> bool:
    return isinstance(op, PinOp) or (isinstance(op, FenceOp) and op.kind == "mma")


def _fewest(conflicts: Sequence[tuple[int, int]], count: int) -> set[int]:
    """The fewest steps in a ring of `count`, so that each conflict has one in (earlier, later]."""

    def greedy(first: int | None) -> set[int]:
        """Opens the ring at `first`, which is taken; then takes each as late as it can be."""
        origin = first or 0
        gaps, latest = set() if first is None else {first}, -1 if first is None else 0
        for end, length in sorted(((b - origin) % count, b - a) for a, b in conflicts):
            if end - length >= latest:
                gaps.add((end + origin) % count)
                latest = end
        return gaps

    if all(earlier >= 0 for earlier, _ in conflicts):
        return greedy(None)
    return min((greedy(later) for _, later in conflicts), key=len)

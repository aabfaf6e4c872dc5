"""After `lower-reductions`, no `kernel.combine` is left.

Threads merge by shuffles within a warp and through shared memory across warps; the blocks of a
cluster read each other's shared memory; the blocks of a grid leave partial results in a workspace,
which the last to arrive merges in index order. All who get a result get the same bits.

    kernel.combine [sum] (%s) over [tid.x]      %v = kernel.load %s[0]
                                                %w = kernel.shuffle %v xor 16  ...
                                                kernel.if tid.x mod 32 == 0 { kernel.store ... }
                                                ... kernel.load %partials[...] ...
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import I32
from fuser.dialects.index import ONE, ZERO, Expr, all_of, ceildiv, const, equal, flatten, less
from fuser.dialects.kernel.control import ForOp, FuncOp, position, size_of
from fuser.dialects.kernel.memory import AtomicOp
from fuser.dialects.kernel.sync import BarrierOp, CombineOp, ShuffleOp, SpinOp
from fuser.dialects.op import walk
from fuser.dialects.reducers import State
from fuser.dialects.scalar import BindOp, IndexOp
from fuser.dialects.target import WARP
from fuser.passes.kernel.emitter import Emitter
from fuser.passes.kernel.exchange import Exchange

_FEW = 4
"""So many partial results are quicker to merge in turn than by a tree."""


@dataclass(frozen=True)
class LowerReductions(ModulePass):
    name = "lower-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in walk(op, FuncOp):
            if combines := walk(function, CombineOp):
                lower_combines(Emitter(function, function.body), combines)


def lower_combines(emit: Emitter, combines: Sequence[CombineOp]) -> None:
    expand = {"tid": _across_threads, "rank": _across_cluster, "bid": _across_grid}
    for combine in reversed(combines):  # So that each sees the cluster barriers that follow it.
        combine.check(not combine.serial, "is serial; run serialize-grid-reductions first")
        with Exchange(combine, emit) as exchange:
            expand[combine.over[0].name.partition(".")[0]](exchange)


def _merge_lanes(x: Exchange, state: State, masks: Sequence[int]) -> list[SSAValue]:
    """Merges, by shuffles, the states of the lanes whose numbers differ in the bits `masks`."""

    def fold(op: str, f: Callable[[State], SSAValue]) -> SSAValue:
        value = f(state)
        for mask in reversed(masks):
            value = x.emit.apply(op, value, x.emit.add(ShuffleOp(value, mask)).result)
        return value

    return x.emit.merge(x.op.reducers, len(state), fold) if masks else list(state)


def _merge_in_turn(x: Exchange, total: Expr, load: Callable[[Expr], State]) -> list[SSAValue]:
    """Merges `load(0)` to `load(total - 1)`."""

    @contextlib.contextmanager
    def others() -> Iterator[State]:
        with x.emit.each("w", total - 1, "" if total.hi <= WARP else "serial") as w:
            yield load(w + 1)

    first = load(ZERO)
    return list(first) if total is ONE else x.emit.merge_many(x.op.reducers, first, others)


def _digits(x: Exchange) -> Iterator[tuple[Expr, int, int, bool]]:
    """The digits of a thread's number from the lowest: value, step, count, and if it is merged."""
    step = 1
    for tid, size in zip(x.launch.tids, x.launch.block, strict=True):
        kept = [(s, s * count) for s, count in x.op.kept if step <= s < step * size]
        places = sorted({step, step * size, *(place for ends in kept for place in ends)})
        for low, high in list(itertools.pairwise(places)) or [(step, step)]:
            x.op.check(
                high % low == 0 and high <= step * size, "keeps no whole digit of a dimension"
            )
            digit = tid // (low // step) % (high // low) if size > 1 else ZERO
            yield digit, low, high // low, tid in x.op.over and (low, high) not in kept
        step *= size


def _across_threads(x: Exchange) -> None:
    """Shuffles merge `width` lanes, and `total` such results then meet in shared memory.

    That happens apart for each `group` of threads that is not merged with the others.
    """
    emit, launch = x.emit, x.launch
    masks: list[int] = []
    lanes: list[tuple[Expr, Expr]] = []  # An index and its extent, for each dimension.
    warps: list[tuple[Expr, Expr]] = []
    groups: list[tuple[Expr, Expr]] = []
    for digit, stride, size, is_merged in _digits(x):
        if is_merged:
            in_warp = launch.threads % WARP == 0 and WARP % stride == 0
            width = math.gcd(size, WARP // stride) if in_warp else 1
            masks += [stride << bit for bit in range(width.bit_length() - 1)]
            lanes.insert(0, (digit % width, const(width)))
            warps.insert(0, (digit // width, const(size // width)))
        else:
            groups.insert(0, (digit, const(size)))
    lane, warp, group = (
        flatten([i for i, _ in parts], [n for _, n in parts]) for parts in (lanes, warps, groups)
    )
    width = 1 << len(masks)
    total, apart = (math.prod(extent.hi for _, extent in parts) for parts in (warps, groups))
    # In a loop, two small buffers used in turn spare the barrier before each is rewritten.
    outer = x.op.parent_op()
    sets, current = 1, ZERO
    if isinstance(outer, ForOp) and outer.kind == "serial" and x.size is ONE:
        sets, current = 2, outer.var % 2
    partials = x.scratch("partials", sets * x.size * total * apart, "shared") if total > 1 else []

    def slot(n: Expr, w: Expr) -> Expr:
        return ((current * x.size + n) * total + w) * apart + group

    with emit.each("n", x.size) as n:
        state = _merge_lanes(x, emit.load(x.buffers, n), masks)
        if partials:
            with emit.when(equal(lane, 0)):
                emit.store(state, partials, slot(n, warp))
        else:
            emit.store(state, x.buffers, n)
    if not partials:
        return
    if _FEW < total <= width and total.bit_count() == 1 and x.size.hi <= _FEW:
        with emit.each("n", x.size) as n:
            state = emit.load(partials, slot(n, lane % total))
            emit.store(_merge_lanes(x, state, masks[: total.bit_length() - 1]), x.buffers, n)
    elif total > _FEW and x.size.hi > 1:
        # Each thread merges a share of the elements, and then all fetch the results.
        results = x.scratch("results", x.size * apart, "shared")
        with emit.each("n", ceildiv(x.size, total * width)) as step:
            n = (step * total + warp) * width + lane
            with emit.when(less(n, x.size)):
                state = _merge_in_turn(x, const(total), lambda w: emit.load(partials, slot(n, w)))
                emit.store(state, results, n * apart + group)
        with emit.each("n", x.size) as n:
            emit.store(emit.load(results, n * apart + group), x.buffers, n)
    else:
        with emit.each("n", x.size) as n:
            state = _merge_in_turn(x, const(total), lambda w: emit.load(partials, slot(n, w)))
            emit.store(state, x.buffers, n)


def _across_cluster(x: Exchange) -> None:
    """Each block puts its state in its own shared memory, and reads those of all blocks."""
    emit, blocks = x.emit, const(x.launch.cluster)
    posted = x.scratch("posted", x.size * size_of(x.distinct), "shared")
    with emit.when(x.leads), emit.each("n", x.size) as n:
        emit.store(emit.load(x.buffers, n), posted, x.slot(n))
    emit.add(BarrierOp("cluster", shared=True))
    fetched = x.scratch("fetched", blocks, "local")

    def merged(n: Expr) -> list[SSAValue]:
        """Loads from another block are slow, so all start before any is used."""
        with emit.each("w", blocks) as w:
            emit.store(emit.load(posted, x.slot(n), peer=w), fetched, w)
        return _merge_in_turn(x, blocks, lambda w: emit.load(fetched, w))

    if x.op.same:  # The threads that hold equal states share out the loads.
        results = x.scratch("results", x.size * size_of(x.distinct), "shared")
        helpers = size_of(x.op.same)
        with emit.each("n", ceildiv(x.size, helpers)) as step:
            n = step * helpers + position(x.op.same[::-1])
            with emit.when(less(n, x.size)):
                emit.store(merged(n), results, x.slot(n))
        with emit.each("n", x.size) as n:
            emit.store(emit.load(results, x.slot(n)), x.buffers, n)
    else:
        with emit.each("n", x.size) as n:
            emit.store(merged(n), x.buffers, n)
    # No block may exit, or post again, while another still reads; until then it works on. The cheap
    # arrival is enough only where the stores to `results` show that the loads are over.
    emit.add(BarrierOp("cluster", "arrive", shared=bool(x.op.same)))
    block, later = x.op.parent, x.op.next_op
    assert block is not None
    while later and not any(barrier.scope == "cluster" for barrier in walk(later, BarrierOp)):
        later = later.next_op
    if later:
        block.insert_op_before(BarrierOp("cluster", "wait"), later)
    else:
        block.add_op(BarrierOp("cluster", "wait"))


def _across_grid(x: Exchange) -> None:
    """With an owner, the last block to arrive merges. Without, all blocks wait and then merge."""
    emit, owner = x.emit, x.op.owner
    slices, per_block = size_of(x.spanned), x.size * size_of(x.distinct)
    workspace = x.scratch("workspace", size_of(x.tiles) * slices * per_block, "global")
    counters = x.counters("arrived")

    def slot(n: Expr, w: Expr) -> Expr:
        return (position(x.tiles) * slices + w) * per_block + x.slot(n)

    with emit.when(x.leads), emit.each("n", x.size) as n:
        emit.store(emit.load(x.buffers, n), workspace, slot(n, position(x.spanned)))
    emit.add(BarrierOp())
    verdict = [emit.alloc("is_last", 1, I32, "shared").result] if owner is not None else []
    with emit.when(equal(x.launch.thread, 0)):
        one = emit.constant(1, I32)
        before = emit.add(AtomicOp("add", one, counters, position(x.tiles), ordered=True)).result
        if verdict:
            last = emit.cast(emit.add(IndexOp(slices - 1)).result, I32)
            emit.store([emit.cast(emit.apply("eq", before, last), I32)], verdict, ZERO)
        else:
            emit.add(SpinOp(counters, position(x.tiles), slices))
            emit.function.cooperative = True
    emit.add(BarrierOp())
    if owner is not None:
        emit.add(BindOp(emit.load(verdict, ZERO)[0], owner))
    with emit.when(all_of([] if owner is None else [less(0, owner)])), emit.each("n", x.size) as n:
        state = _merge_in_turn(x, slices, lambda w: emit.load(workspace, slot(n, w)))
        emit.store(state, x.buffers, n)

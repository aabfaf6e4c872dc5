"""Rings of buffers that TMA fills or drains, and the counters that say whose turn it is.

A counter lives in a register and advances once for each use, so slot and phase run on across
enclosing loops, whatever their trip counts and guards.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import I32
from fuser.dialects.index import TRUE, ZERO, Expr, Var, bounded, substitute
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, LetOp
from fuser.dialects.kernel.hopper import LINE, MBarrierArriveOp, TmaLoadOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, StoreOp, alloc_of
from fuser.dialects.navigation import block_of, detach_all, reindex, users
from fuser.dialects.op import Op, ops_in, set_name, walk
from fuser.dialects.scalar import BindOp, CastOp, ConstantOp, IndexOp
from fuser.dialects.types import Array


class Counter:
    """Counts modulo `period`. Between `read` and the next `read`, its value is `value`."""

    def __init__(self, name: str, period: int, prologue: list[Op]) -> None:
        self.period = period
        self.value: Expr = bounded(name, 0, period - 1) if period > 1 else ZERO
        self.cell = AllocOp(type=Array.of([1], I32, memory="local").ir).result
        set_name(self.cell, name)
        if period > 1:
            zero = ConstantOp(0, type=I32.ir)
            prologue += [self.cell.op, zero, StoreOp(zero.result, self.cell, ZERO)]  # type: ignore[list-item]

    def read(self) -> list[Op]:
        """Binds `value`, and advances."""
        if self.period == 1:
            return []
        now, following = LoadOp(self.cell, ZERO), IndexOp((self.value + 1) % self.period)
        narrow = CastOp(following.result, type=I32.ir)
        bind = BindOp(now.result, self.value)
        return [now, bind, following, narrow, StoreOp(narrow.result, self.cell, ZERO)]


def pitch(alloc: AllocOp) -> int:
    """The elements from one slot to the next, which keep each aligned as TMA needs."""
    unit = max(LINE, 8 * alloc.swizzle) // alloc.array.dtype.size
    return -(-int(alloc.array.size.hi) // unit) * unit


def make_ring(alloc: AllocOp, slot: Expr, prologue: list[Op]) -> SSAValue:
    """Replaces a buffer by one with all its slots that lives as long as the kernel.

    Every access that there is so far goes to `slot`.
    """
    step = pitch(alloc)
    array = Array.of([step * alloc.stages], alloc.array.dtype, memory="shared")
    ring = AllocOp(type=array.ir, swizzle=alloc.swizzle)
    ring.location, ring.result.name_hint = alloc.location, alloc.result.name_hint
    prologue.append(ring)
    for user in users(alloc.result):
        reindex(user, alloc.result, lambda index: index + slot * step)
    alloc.result.replace_all_uses_with(ring.result)
    block_of(alloc).erase_op(alloc)
    return ring.result


def producers(func: FuncOp) -> dict[IfOp, AllocOp]:
    """The branches in which one thread fills a slot, each with the alloc of the ring's mbarriers.

    That alloc has the `stages` and `specialized` of its ring, until a pass has seen to them.
    """
    found = {}
    for arrival in walk(func, MBarrierArriveOp):
        branch, alloc = arrival.parent_op(), alloc_of(arrival.barriers)
        if arrival.bytes and isinstance(branch, IfOp) and walk(branch, TmaLoadOp) and alloc:
            found[branch] = alloc
    return found


def outline(ops: Sequence[Op], kept: Collection[Op], values: Mapping[Var, Expr]) -> list[Op]:
    """Copies of the ops `kept`, in copies of the loops and branches of `ops` that lead to them."""
    copies: list[Op] = []
    for op in ops:
        if op in kept:
            copies.append(copy := op.clone())
            for inner in walk(copy, Op):
                inner.map_exprs(functools.partial(substitute, values=values))
        elif isinstance(op, ForOp) and (body := outline(ops_in(op.body), kept, values)):
            copies.append(ForOp(op.var, body, op.kind))
        elif isinstance(op, IfOp):
            branches = [outline(ops_in(block), kept, values) for block in (op.then, op.otherwise)]
            if any(branches):
                copies.append(IfOp(substitute(op.condition, values), *branches))
        elif isinstance(op, LetOp):
            values = {**values, op.var: substitute(op.value, values)}
    return [inner for op in copies for inner in _unwrapped(op)]


def _unwrapped(op: Op) -> list[Op]:
    return detach_all(op.then) if isinstance(op, IfOp) and op.condition is TRUE else [op]


def is_self_contained(fill: IfOp, outer: Op) -> bool:
    """Whether `fill` and the way to it use no variable that an op in `outer` reads from data."""
    bound = {op.var for op in walk(outer, BindOp)} - {op.var for op in walk(fill, BindOp)}
    path = outline([outer], [fill], {})
    ops = [op for top in path for op in walk(top, Op)]
    used = [
        *(e for op in ops for e in op.exprs()),
        *(op.extent for op in ops if isinstance(op, ForOp)),
    ]
    return all(e.vars.isdisjoint(bound) for e in used)

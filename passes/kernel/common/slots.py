"""The slots of a buffer that TMA fills or drains, and the counters that say which is next.

A counter lives in a register and advances once for each use, so slot and phase run on across
enclosing loops, whatever their trip counts and guards.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import I32
from fuser.dialects.index import ZERO, Expr, bounded
from fuser.dialects.kernel.hopper import LINE
from fuser.dialects.kernel.memory import AllocOp, LoadOp, StoreOp
from fuser.dialects.navigation import block_of, reindex, users
from fuser.dialects.op import Op, set_name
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


def pitch(alloc: AllocOp, alignment: int = LINE) -> int:
    """The elements from one slot to the next, which keep each aligned and its swizzle in phase.

    `alignment` is in bytes, and is by default what TMA needs.
    """
    unit = max(alignment, 8 * alloc.swizzle) // alloc.array.dtype.size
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

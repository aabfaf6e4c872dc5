"""Shared memory: buffers lie at their offsets, so that reuse is judged by bytes."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from fuser.backend_sim.arrays import POISON, overlapping
from fuser.backend_sim.buffers import Buffer, Region
from fuser.backend_sim.shadow import Shadow
from fuser.backend_sim.wave import Wave
from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.hopper import CHUNK, TmaLoadOp, TmaOp
from fuser.dialects.kernel.memory import AllocOp, Transfer
from fuser.dialects.kernel.tiles import MatrixMove, MmaOp
from fuser.dialects.op import walk

BASE_ALIGNMENT = 1024


@dataclass(frozen=True, eq=False)
class Stretch:
    """The bytes of a block's shared memory that some buffers, which overlap, cover together."""

    start: int
    size: int
    granule: int
    filled_by_tma: bool


class Arena:
    """The shared memory of a kernel. A buffer without an offset gets room of its own.

    `size` counts the bytes that have addresses.
    """

    def __init__(self, func: FuncOp) -> None:
        allocs = [op for op in walk(func, AllocOp) if op.array.memory == "shared"]
        self.size = top = max((op.offset + op.bytes for op in allocs if op.offset >= 0), default=0)
        self._offsets = {op: op.offset for op in allocs}
        for op in allocs:
            if op.offset < 0:
                self._offsets[op] = top + -top % BASE_ALIGNMENT
                top = self._offsets[op] + op.bytes
        self._stretches: dict[AllocOp, Stretch] = {}
        self._tags: dict[Hashable, int] = {}
        spans = [(offset, offset + op.bytes, op) for op, offset in self._offsets.items()]
        for start, end, group in overlapping(spans):
            start, end = start - start % CHUNK, end + -end % CHUNK
            sizes = (n for op in group for n in (self._offsets[op], _narrowest(op)))
            filled = any(isinstance(u.operation, TmaLoadOp) for op in group for u in op.result.uses)
            stretch = Stretch(start, max(end - start, CHUNK), math.gcd(CHUNK, *sizes), filled)
            self._stretches |= dict.fromkeys(group, stretch)

    def allocate(self, wave: Wave, op: AllocOp, name: str, iteration: Hashable) -> Buffer:
        """The buffer that `op` makes in one iteration of its loops. It starts undefined."""
        stretch, offset, dtype = self._stretches[op], self._offsets[op], op.array.dtype
        if offset % dtype.size:
            raise wave.fault("misaligned", 0, f"places {name}, of {dtype}, at byte {offset}")
        if stretch not in wave.regions:
            memory = np.full(stretch.size * len(wave.blocks), POISON, np.uint8)
            cells = len(memory) // stretch.granule
            wave.shadows.append(Shadow(wave.order, cells, shared=True))
            wave.shadows[-1].exposed = stretch.filled_by_tma
            region = Region(stretch.granule, wave.shadows[-1], np.zeros(cells, np.int32))
            wave.regions[stretch] = memory, region
        memory, region = wave.regions[stretch]
        return Buffer(
            name, op.array, memory.view(dtype.numpy), region, 0, int(op.array.size.lo) - 1,
            (offset - stretch.start) // dtype.size, BASE_ALIGNMENT, offset,
            pitch=stretch.size // dtype.size, wave=wave,
            tag=self._tags.setdefault((op, iteration), len(self._tags) + 1),
        )  # fmt: skip


def _narrowest(op: AllocOp) -> int:
    """A number of bytes that divides the size of every access to a buffer."""
    size = op.array.dtype.size

    def moved(user: object) -> int:
        if isinstance(user, TmaOp | MmaOp | MatrixMove):
            return CHUNK
        return user.bytes if isinstance(user, Transfer) else size

    return math.gcd(*(moved(use.operation) for use in op.result.uses))

"""The asynchronous proxy: how TMA and wgmma reach memory, and the fences that they need."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.backend_sim.buffers import Buffer
from fuser.backend_sim.exits import Visits
from fuser.backend_sim.lanes import Ints
from fuser.backend_sim.ordering import SLOT_BITS, Clock
from fuser.backend_sim.shadow import AGENT, ASYNCHRONOUS, Race, time_of
from fuser.backend_sim.wave import Wave
from fuser.dialects.errors import SanitizerError
from fuser.dialects.kernel.hopper import CHUNK
from fuser.dialects.op import Op


def swizzle(addresses: Ints, span: int) -> Ints:
    """XORs bits 7 and up of each address into bits 4 and up: 1, 2 or 3 of them, by `span`."""
    return np.asarray(addresses ^ (addresses >> 7 & max(span // CHUNK - 1, 0)) << 4)


def start_read(
    buffer: Buffer, cells: Ints, threads: Ints, agent: int, place: int | None = None
) -> None:
    """Checks a read that `threads` start. `place` is the block whose shared memory it is."""
    if not (shadow := buffer.region.shadow):
        return
    try:
        stamps = shadow.read_async(cells, threads, agent)
    except Race as race:
        raise buffer.explain(race, "reads") from None
    ordinary = stamps[(stamps > 0) & (stamps < ASYNCHRONOUS)]
    buffer.wave[ProxyFences].require(ordinary, threads, place, f"reads {buffer.name}")


def start_write(
    buffer: Buffer, cells: Ints, thread: int, agent: int, place: int | None = None
) -> None:
    """Checks a write that `thread` starts. `place` is the block whose shared memory it is."""
    assert buffer.region.shadow
    try:
        ordinary = buffer.region.shadow.write_async(cells, thread, agent)
    except Race as race:
        raise buffer.explain(race, "writes") from None
    buffer.wave[ProxyFences].require(ordinary, np.array([thread]), place, f"writes {buffer.name}")
    buffer.define(cells)


class Chunks:
    """The chunks of a shared buffer, in the block at `place`, that one op moves."""

    def __init__(self, buffer: Buffer, place: int, addresses: Ints, lane: int, verb: str) -> None:
        self.buffer, self.place, itemsize = buffer, place, buffer.data.itemsize
        indices, width = (addresses - buffer.address) // itemsize, CHUNK // itemsize
        buffer.check_bounds(indices, width, lane, verb)
        positions = indices + (buffer.origin + place * buffer.pitch)
        self._rows, self._table = positions // width, buffer.data.reshape(-1, width)
        self._cells = buffer.cells(positions, width)

    def read(self, op: Op, threads: Ints, agent: int, used: Any = None) -> NDArray[Any]:
        """Starts a read, for `threads`, that lasts until they know `agent` to be done with it.

        If a mask says which elements are `used`, the others need not be defined.
        """
        buffer, cells, wave = self.buffer, self._cells, self.buffer.wave
        start_read(buffer, cells, threads, agent, self.place)
        if used is not None:
            used = used.reshape(cells.shape[1], -1)
            used = used[:, np.arange(len(cells)) * used.shape[1] // len(cells)].T
        buffer.check_defined(cells if used is None else cells[used], threads[0])
        wave[Visits].add(op, [self.place], [agent])
        return np.asarray(self._table.take(self._rows, 0))

    def write(self, op: Op, values: NDArray[Any], thread: int, agent: int) -> None:
        """Starts a write, which no one may look at who does not know `agent` to be done with it."""
        buffer = self.buffer
        start_write(buffer, self._cells, thread, agent, self.place)
        buffer.wave[Visits].add(op, [self.place], [agent])
        self._table[self._rows] = values.reshape(len(self._rows), -1)


Fence = tuple[int, Ints, Clock]


class ProxyFences:
    """For each block, its proxy fences: when, by which threads, and what those knew."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.fences: dict[int, list[Fence]] = defaultdict(list)

    def add(self, place: int, threads: Ints) -> None:
        block, order = int(self.wave.blocks[place]), self.wave.order
        fence = order.now, block << SLOT_BITS | threads, order.release(block, threads)
        self.fences[block].append(fence)

    def require(self, stamps: Ints, issuers: Ints, place: int | None, access: str) -> None:
        """Checks that a fence lies between each ordinary access of `stamps` and all `issuers`.

        Only a block's own threads can fence its shared memory. Any thread can fence global memory.
        """
        if not len(stamps):
            return
        wave = self.wave
        for block in list(self.fences) if place is None else [int(wave.blocks[place])]:
            stamps = self._uncovered(stamps, issuers, self.fences[block], place is not None)
        if len(stamps):
            issuer, other = (wave.grid.describe(a) for a in (issuers[0], stamps[0] & AGENT))
            op = wave.order.ops[time_of(stamps[0])]
            raise SanitizerError(
                f"missing proxy fence: {issuer} {access} through the asynchronous proxy, after "
                f"{other} used the same bytes with an ordinary op ({op.name} at {op.where}), and "
                "no `kernel.fence proxy` lies between the two"
            )

    def _uncovered(
        self, stamps: Ints, issuers: Ints, fences: Sequence[Fence], shared: bool
    ) -> Ints:
        """Those of `stamps`, which are sorted, that have no fence between them and `issuers`."""
        order = self.wave.order
        for time, fencers, clock in reversed(fences):
            if not len(stamps) or time < time_of(stamps[0]):
                break
            agents, threads = np.tile(fencers, len(issuers)), issuers.repeat(len(fencers))
            seen = order.ordered(agents, np.full(len(agents), time), threads, shared)
            if seen.reshape(len(issuers), -1).any(1).all():
                stamps = stamps[~clock.knows(stamps & AGENT, time_of(stamps), shared)]
        return stamps

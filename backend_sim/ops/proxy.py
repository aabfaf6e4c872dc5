"""The asynchronous proxy: how TMA and wgmma reach shared memory, in chunks of 16 bytes."""

from __future__ import annotations

from collections import defaultdict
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
        assert buffer.region.shadow
        try:
            stamps = buffer.region.shadow.read_async(cells, threads, agent)
        except Race as race:
            raise buffer.explain(race, "reads") from None
        if used is not None:
            used = used.reshape(cells.shape[1], -1)
            used = used[:, np.arange(len(cells)) * used.shape[1] // len(cells)].T
        buffer.check_defined(cells if used is None else cells[used], threads[0])
        if stamps[0] < ASYNCHRONOUS:
            unfenced = wave[ProxyFences].uncovered(stamps[stamps < ASYNCHRONOUS], threads)
            if len(unfenced):
                cell = cells[buffer.region.shadow.stamps[cells] == unfenced[0]][0]
                reader, writer = (wave.grid.describe(a) for a in (threads[0], unfenced[0] & AGENT))
                problem = f"{reader} reads {buffer.element(cell)}, which {writer} wrote"
                raise SanitizerError(f"missing proxy fence: {problem} with an ordinary op")
        wave[Visits].add(op, [self.place], [agent])
        return np.asarray(self._table.take(self._rows, 0))

    def write(self, op: Op, values: NDArray[Any], thread: int, agent: int) -> None:
        """Starts a write, which no one may look at who does not know `agent` to be done with it."""
        buffer = self.buffer
        assert buffer.region.shadow
        try:
            buffer.region.shadow.write_async(self._cells, thread, agent)
        except Race as race:
            raise buffer.explain(race, "writes") from None
        buffer.define(self._cells)
        buffer.wave[Visits].add(op, [self.place], [agent])
        self._table[self._rows] = values.reshape(len(self._rows), -1)


class ProxyFences:
    """For each block, its proxy fences: when, by which threads, and what those knew."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.fences: dict[int, list[tuple[int, Ints, Clock]]] = defaultdict(list)

    def add(self, place: int, threads: Ints) -> None:
        block, order = int(self.wave.blocks[place]), self.wave.order
        fence = order.now, block << SLOT_BITS | threads, order.release(block, threads)
        self.fences[block].append(fence)

    def uncovered(self, stamps: Ints, readers: Ints) -> Ints:
        """The writes for which no fence lies between them and `readers`."""
        order = self.wave.order
        for time, fencers, clock in reversed(self.fences[int(readers[0]) >> SLOT_BITS]):
            if not len(stamps) or time < time_of(stamps[0]):
                break
            agents, threads = np.tile(fencers, len(readers)), readers.repeat(len(fencers))
            seen = order.ordered(agents, np.full(len(agents), time), threads)
            if seen.reshape(len(readers), -1).any(1).all():
                stamps = stamps[~clock.knows(stamps & AGENT, time_of(stamps))]
        return stamps

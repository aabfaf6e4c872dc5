"""Shadow memory finds races: two accesses to a cell, not both reads, that nothing orders."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.backend_sim.lanes import Ints
from fuser.backend_sim.ordering import Ordering
from fuser.dialects.op import Op

TIME_SHIFT = 32
AGENT = (1 << TIME_SHIFT) - 1
ASYNCHRONOUS = 1 << 62
"""Marks the stamp of an asynchronous write, which no barrier alone orders."""


@dataclass
class Race(Exception):
    """`thread` is not ordered after `agent`, which `did` something to `cell` at `time`."""

    cell: int
    thread: int
    agent: int
    time: int
    did: str


def time_of(stamps: Any) -> Any:
    return (stamps & ~ASYNCHRONOUS) >> TIME_SHIFT


def distinct(values: Ints) -> Ints:
    """`np.unique`, but quick if there is one value only."""
    flat = values.ravel()
    return np.unique(flat) if np.count_nonzero(flat != flat[0]) else flat[:1]


class Trail:
    """The reads, or the atomics, since each cell's last write. Those do not race with each other.

    `latest` has the time of each cell's last such access. The record of a time has the cells, the
    agents, and each cell's time before that, so the records form a linked list for each cell.
    """

    def __init__(self, size: int, did: str, shared: bool) -> None:
        self.did, self.shared = did, shared
        self.latest = np.zeros(size, np.int32)
        self.records: dict[int, tuple[Ints, Any, Ints]] = {}

    def add(self, time: int, cells: Ints, agents: Any) -> None:
        self.records[time] = cells, agents, self.latest[cells]
        self.latest[cells] = time

    def check(
        self, order: Ordering, cells: Ints, stamps: Ints, ordinary: list[Ints] | None = None
    ) -> None:
        """Checks that the present access to `cells` comes after all that the trail has for them.

        The caller has already put the present access in `stamps`. If `ordinary` is given, it gets
        the stamps of those earlier accesses that threads made themselves, without TMA or wgmma.
        """
        visited = set(distinct(self.latest[cells]).tolist())
        pending = [-time for time in visited]
        heapq.heapify(pending)
        while pending:
            time = -heapq.heappop(pending)
            if time not in self.records:
                continue
            theirs, agents, earlier = self.records[time]
            found = stamps[theirs]
            hit = found >= order.now << TIME_SHIFT
            hit &= found < ASYNCHRONOUS
            if type(agents) is int:
                threads = distinct(found[hit] & AGENT)
                others = np.full(len(threads), agents)
            else:
                if ordinary is not None and np.count_nonzero(hit):
                    makers = np.broadcast_to(agents, hit.shape)[hit]
                    ordinary.append(distinct(makers) + (time << TIME_SHIFT))
                foreign = hit & (found & AGENT != agents)
                threads, others = (
                    found[foreign] & AGENT,
                    np.broadcast_to(agents, hit.shape)[foreign],
                )
            if len(threads):
                known = order.ordered(others, np.full(len(threads), time), threads, self.shared)
                if not known.all():
                    thread, other = threads[known.argmin()], others[known.argmin()]
                    cell = theirs[hit & (found & AGENT == thread) & (agents == other)][0]
                    raise Race(cell, thread, other, time, self.did)
            for before in set(distinct(earlier[hit]).tolist()) - visited:
                visited.add(before)
                heapq.heappush(pending, -before)


class Shadow:
    """For each cell of some memory, the time and agent of its last write, and its reads since.

    A *stamp* packs a time and an agent into one integer. `cells` are arrays whose last axis runs
    over `threads`. Every thread that can reach the memory directly is ordered after all ordinary
    accesses up to the time `settled`.
    """

    def __init__(self, order: Ordering, size: int, shared: bool) -> None:
        self.order, self.shared = order, shared
        self.stamps = np.zeros(size, np.int64)
        self.reads = Trail(size, "read", shared)
        self.atomics = Trail(size, "updated", shared)
        self.settled = 0
        self.exposed = False
        """Whether an asynchronous op or another block may come here, so that reads are kept."""

    def settle(self) -> None:
        self.settled = self.order.now
        if not self.exposed:
            self.reads.records.clear()

    def read(self, cells: Ints, threads: Ints, remote: bool = False) -> None:
        self.exposed |= remote
        self._after_writes(cells, threads, 0 if remote else self.settled)
        self._after(self.atomics, cells, threads)
        self.reads.add(self.order.now, cells, threads)

    def read_async(self, cells: Ints, threads: Ints, agent: int) -> Ints:
        """A read that all of `threads` start. Gives the distinct stamps of the writes it sees."""
        self.exposed = True
        stamps = self._all_after_writes(cells, threads)
        self._after(self.atomics, cells, threads[:1])  # One thread starts a read of global memory.
        self.reads.add(self.order.now, cells, agent)
        return stamps

    def update(self, cells: Ints, threads: Ints) -> None:
        """An atomic access, which races only with ordinary ones."""
        self._after_writes(cells, threads, self.settled)
        self._after(self.reads, cells, threads)
        self.atomics.add(self.order.now, cells, threads)

    def write(self, cells: Ints, threads: Ints, scatters: frozenset[Op] = frozenset()) -> None:
        """A write. If it is one of `scatters`, it may collide with any of them."""
        now = self.order.now
        self._after_writes(cells, threads, self.settled, scatters)
        stamps = threads + (now << TIME_SHIFT)
        self.stamps[cells] = stamps
        lost = self.stamps[cells] != stamps
        if not scatters and np.count_nonzero(lost):
            cell, thread = cells[lost][0], np.broadcast_to(threads, lost.shape)[lost][0]
            raise Race(cell, thread, self.stamps[cell] & AGENT, now, "wrote")
        self._overwrite(cells)

    def write_async(self, cells: Ints, thread: int, agent: int) -> Ints:
        """A write that one thread starts. Gives the stamps of the ordinary accesses before it."""
        stamps = self._all_after_writes(cells, np.array([thread]))
        self.stamps[cells] = self.order.now << TIME_SHIFT | thread
        ordinary = [stamps[(stamps > 0) & (stamps < ASYNCHRONOUS)]]
        self._overwrite(cells, ordinary)
        self.hand_over(cells, agent)
        return np.sort(np.concatenate(ordinary))

    def hand_over(self, cells: Ints, agent: int) -> None:
        """Makes the write of this moment that of an asynchronous agent."""
        self.stamps[cells] = ASYNCHRONOUS | self.order.now << TIME_SHIFT | agent

    def take_back(self, cells: Ints, threads: Ints) -> None:
        """Makes an asynchronous write that has just ended an ordinary one of `threads`."""
        self.stamps[cells] = threads + (self.order.now << TIME_SHIFT)

    def _overwrite(self, cells: Ints, ordinary: list[Ints] | None = None) -> None:
        for trail in (self.reads, self.atomics):
            if trail.records:
                trail.check(self.order, cells, self.stamps, ordinary)
                trail.latest[cells] = 0

    def _after(self, trail: Trail, cells: Ints, threads: Ints) -> None:
        """Checks accesses that may share cells. A round takes one thread for each cell."""
        if not trail.records or not (visited := trail.latest[cells] > 0).any():
            return
        cells, threads = cells[visited], np.broadcast_to(threads, cells.shape)[visited]
        stamps, now = np.zeros_like(self.stamps), self.order.now << TIME_SHIFT
        while len(cells):
            stamps[cells] = threads + now
            trail.check(self.order, cells, stamps)
            left = stamps[cells] != threads + now
            stamps[cells] = 0
            cells, threads = cells[left], threads[left]

    def _all_after_writes(self, cells: Ints, threads: Ints) -> Ints:
        """Checks every thread against the last write of every cell, and gives those stamps."""
        found = self.stamps[cells]
        stamps = distinct(found)
        pairs, issuers = stamps.repeat(len(threads)), np.tile(threads, len(stamps))
        known = self.order.ordered(pairs & AGENT, time_of(pairs), issuers, self.shared)
        known |= pairs == 0
        if not known.all():
            stamp, thread = pairs[known.argmin()], issuers[known.argmin()]
            raise Race(cells[found == stamp][0], thread, stamp & AGENT, time_of(stamp), "wrote")
        return stamps

    def _after_writes(
        self, cells: Ints, threads: Ints, settled: int, scatters: frozenset[Op] = frozenset()
    ) -> None:
        stamps = self.stamps[cells]
        doubtful = stamps >= (settled + 1) << TIME_SHIFT
        if not np.count_nonzero(doubtful):
            return
        doubtful &= stamps & AGENT != threads
        if not np.count_nonzero(doubtful):
            return
        stamps, threads = stamps[doubtful], np.broadcast_to(threads, doubtful.shape)[doubtful]
        agents, times = stamps & AGENT, time_of(stamps)
        known = self.order.ordered(agents, times, threads, self.shared)
        if scatters:
            known |= np.isin(times, [t for t in distinct(times) if self.order.ops[t] in scatters])
        if not known.all():
            first = known.argmin()
            raise Race(cells[doubtful][first], threads[first], agents[first], times[first], "wrote")

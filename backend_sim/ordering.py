"""Happens-before: which earlier accesses a thread is ordered after.

Whoever accesses memory is an *agent*: a thread, or a stream of asynchronous ops. An agent's number
is `block << SLOT_BITS | thread`; asynchronous agents count as further blocks. Each access takes
the next tick of one logical time.

Barriers within a block, which are most of all synchronisation, update a matrix of times between its
warps, for many blocks at once. All else passes a vector clock from a release to an acquire.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from fuser.backend_sim.lanes import Ints, Mask
from fuser.dialects.op import Op
from fuser.dialects.target import WARP

SLOT_BITS = 10
SLOT = (1 << SLOT_BITS) - 1


class Clock:
    """For some blocks, a time up to which accesses are known: one in all, or one per thread.

    Under the key `~block` is a time up to which only the accesses to shared memory are known.
    """

    def __init__(self, times: dict[int, Any]) -> None:
        self.times = times

    @staticmethod
    def of(agent: int, time: int) -> Clock:
        """Knows of an asynchronous agent."""
        return Clock({agent >> SLOT_BITS: time})

    def __or__(self, other: Clock) -> Clock:
        large, small = (self, other) if len(self.times) >= len(other.times) else (other, self)
        if large is small or not small.times:
            return large
        times = large.times.copy()
        for block, theirs in small.times.items():
            ours = times.setdefault(block, theirs)
            if ours is not theirs:
                times[block] = _later(ours, theirs)
        return Clock(times)

    def for_shared(self) -> Clock:
        """What this clock knows of shared memory, and nothing of global memory."""
        moved = Clock({~block: time for block, time in self.times.items() if block >= 0})
        return moved | Clock({key: time for key, time in self.times.items() if key < 0})

    def knows(self, agents: Ints, times: Ints, shared: bool) -> Mask:
        """Entry by entry: whether it knows of an access, which is to `shared` or global memory."""
        known = np.zeros(len(agents), bool)
        for block, chosen in _by_block(agents):
            horizon = self.times.get(block, 0)
            if shared and ~block in self.times:
                horizon = _later(horizon, self.times[~block])
            if type(horizon) is not int:
                horizon = horizon[agents[chosen] & SLOT]
            known[chosen] = times[chosen] <= horizon
        return known


NOTHING = Clock({})


def _later(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is type(b) is int else np.maximum(a, b)


def _by_block(agents: Ints) -> Iterator[tuple[int, Any]]:
    """Each block among `agents`, with an index that chooses its entries."""
    blocks = agents >> SLOT_BITS
    if blocks[0] == blocks[-1] and not np.count_nonzero(blocks != blocks[0]):
        yield int(blocks[0]), slice(None)
        return
    order = np.argsort(blocks, kind="stable")
    for chosen in np.split(order, np.diff(blocks[order]).nonzero()[0] + 1):
        yield int(blocks[chosen[0]]), chosen


class Ordering:
    """What the threads of one launch know of each other's accesses."""

    def __init__(self, blocks: int, threads: int) -> None:
        self.blocks, self.threads = blocks, threads
        self.now = 0
        self.ops: dict[int, Op] = {}
        """The op that made the access at each time."""
        self.streams: list[str] = []
        """What each asynchronous agent is, in words."""
        warps = -(-threads // WARP)
        self._synced = np.zeros((blocks, warps, warps), np.int32)
        self._acquired: dict[int, Any] = {}

    def tick(self, op: Op) -> int:
        self.now += 1
        self.ops[self.now] = op
        return self.now

    def new_agent(self, description: str) -> int:
        self.streams.append(description)
        return (self.blocks + len(self.streams) - 1) << SLOT_BITS

    def sync_blocks(self, blocks: Ints) -> None:
        """A barrier among all threads, in each of `blocks`."""
        self._synced[blocks] = self.now
        if self._acquired:
            for block in self._acquired.keys() & blocks.tolist():
                self._acquired[block][:] = self._pooled(block, slice(None))

    def sync_warps(self, blocks: Ints, warps: Mask) -> None:
        """A barrier, in each of `blocks`, among the warps that its row of `warps` marks."""
        before, joins = self._synced[blocks], warps[:, :, None]
        pooled = np.where(warps, self.now, (before * joins).max(1))
        self._synced[blocks] = np.where(joins, pooled[:, None], before)
        for block, joined in zip(blocks.tolist(), warps, strict=True):
            if block in self._acquired:
                threads = joined.repeat(WARP)[: self.threads]
                self._acquired[block][threads] = self._pooled(block, threads)

    def release(self, block: int, threads: Ints) -> Clock:
        """All that some threads of a block have done or know of."""
        own: Any = self.now
        if len(threads) < self.threads:
            own = self._synced[block, threads // WARP].max(0).repeat(WARP)
            own[threads] = self.now
        return self._pooled(block, threads) | Clock({block: own})

    def acquire(self, block: int, threads: Ints, clock: Clock) -> None:
        if clock is NOTHING:
            return
        if block not in self._acquired:
            self._acquired[block] = np.full(self.threads, NOTHING, object)
        clocks = self._acquired[block]
        held = clocks[threads]
        distinct = set(held.tolist())
        for old in distinct:
            clocks[threads if len(distinct) == 1 else threads[held == old]] = old | clock

    def _pooled(self, block: int, threads: Any) -> Clock:
        pooled = NOTHING
        if block in self._acquired:
            for clock in set(self._acquired[block][threads].tolist()):
                pooled |= clock
        return pooled

    def forget(self, blocks: Ints) -> None:
        """Drops what blocks that have exited knew."""
        for block in self._acquired.keys() & blocks.tolist():
            del self._acquired[block]

    def ordered(self, agents: Ints, times: Ints, threads: Ints, shared: bool) -> Mask:
        """Entry by entry: whether what an agent did at a time comes before a thread's next op.

        `shared` says whether it did so in shared memory.
        """
        blocks = threads >> SLOT_BITS
        synced = self._synced[blocks, (threads & SLOT) // WARP, (agents & SLOT) // WARP]
        known: Mask = (agents == threads) | ((agents >> SLOT_BITS == blocks) & (times <= synced))
        rest = (~known).nonzero()[0]
        if len(rest):
            for block, chosen in _by_block(threads[rest]):
                if block in self._acquired:
                    entries = rest[chosen]
                    held = self._acquired[block][threads[entries] & SLOT]
                    known[entries] = self._learnt(held, agents[entries], times[entries], shared)
        return known

    @staticmethod
    def _learnt(held: Any, agents: Ints, times: Ints, shared: bool) -> Mask:
        """Entry by entry: whether the clock in `held` knows of an access."""
        distinct: set[Clock] = set(held.tolist())
        if len(distinct) == 1:
            return distinct.pop().knows(agents, times, shared)
        known = np.zeros(len(agents), bool)
        for clock in distinct:
            chosen = held == clock
            known[chosen] = clock.knows(agents[chosen], times[chosen], shared)
        return known

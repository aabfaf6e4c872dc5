"""Asynchronous ops that complete in groups, and `cp.async`. Each ends as late as it may."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.lanes import Ints, Lanes, Mask, Strand
from fuser.backend_sim.ops.memory import copier
from fuser.backend_sim.ordering import Clock
from fuser.backend_sim.wave import Wave
from fuser.dialects.kernel.memory import AsyncCopyOp
from fuser.dialects.kernel.sync import CommitOp, WaitOp

NEVER = np.iinfo(np.int64).max


@dataclass
class Pending:
    """An op that some lanes have started, each in a group of its own count.

    `finish` is told which of those lanes have just waited for it.
    """

    lanes: Ints
    groups: Ints
    finish: Callable[[Mask], None]


class Queue:
    """For each lane, how many groups it has committed, and how many of those it has waited for."""

    def __init__(self, wave: Wave) -> None:
        self.committed = np.zeros(wave.size, np.int64)
        self.retired = np.zeros(wave.size, np.int64)
        self.pending: list[Pending] = []

    def start(self, lanes: Ints, finish: Callable[[Mask], None]) -> None:
        self.pending.append(Pending(lanes, self.committed[lanes], finish))

    def wait(self, lanes: Lanes, newest: int) -> None:
        np.maximum(self.retired, self.committed - newest, out=self.retired, where=lanes.mask)
        left = []
        for op in self.pending:
            done = op.groups < self.retired[op.lanes]
            count = np.count_nonzero(done)
            if count:
                op.finish(done)
            if count < len(done):
                op.groups[done] = NEVER
                if not count or op.groups.min() < NEVER:
                    left.append(op)
        self.pending = left


class Queues(dict[str, Queue]):
    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.copies = wave.order.new_agent("a cp.async")

    def __missing__(self, name: str) -> Queue:
        return self.setdefault(name, Queue(self.wave))

    def start(self, name: str, lanes: Ints, agent: int) -> None:
        """Queues what `agent` has just begun for some lanes of one block."""
        wave, done = self.wave, Clock.of(agent, self.wave.order.now)
        block, threads = int(wave.blocks[wave.place[lanes[0]]]), wave.thread[lanes]
        self[name].start(lanes, lambda waited: wave.order.acquire(block, threads[waited], done))


@translate.register
def _commit(op: CommitOp, compiler: Compiler) -> Step:
    name = op.queue

    def step(strand: Strand) -> None:
        strand.wave[Queues][name].committed += strand.lanes.mask

    return step


@translate.register
def _wait(op: WaitOp, compiler: Compiler) -> Step:
    name, newest = op.queue, op.pending

    def step(strand: Strand) -> None:
        strand.wave.order.tick(op)
        strand.wave[Queues][name].wait(strand.lanes, newest)

    return step


@translate.register
def _async_copy(op: AsyncCopyOp, compiler: Compiler) -> Step:
    """Nothing may touch its target until the wait, which then counts as the thread's own write."""
    copy, target = copier(op, compiler), compiler.value(op.target)

    def step(strand: Strand) -> None:
        wave, lanes, shadow = strand.wave, strand.lanes, strand.slots[target].region.shadow
        cells, threads = copy(strand), lanes.pick(wave.agents)
        shadow.hand_over(cells, wave[Queues].copies)

        def finish(done: Mask) -> None:
            wave.order.tick(op)
            shadow.take_back(cells[:, done], threads[done])

        wave[Queues]["copy"].start(lanes.numbers, finish)

    return step

"""mbarriers. The bytes of a TMA load land only when a thread is waiting for nothing else."""

from __future__ import annotations

from collections import deque

import numpy as np

from fuser.backend_sim.buffers import Buffer
from fuser.backend_sim.compiler import BLOCKED, Compiler, Step, translate
from fuser.backend_sim.exits import Visits
from fuser.backend_sim.lanes import Ints, Lanes, Strand
from fuser.backend_sim.ordering import NOTHING, SLOT_BITS, Clock
from fuser.backend_sim.wave import Wave
from fuser.dialects.errors import SanitizerError
from fuser.dialects.kernel.hopper import MBarrierArriveOp, MBarrierInitOp, MBarrierWaitOp


class MBarrier:
    """One mbarrier, whose current phase still lacks `missing` arrivals and `bytes` bytes.

    `released` is the clock of all arrivals so far, and `complete` that of the phases that have
    ended. `loads` have been issued and have not landed. `observed` says whether some wait has seen
    the last phase end.
    """

    def __init__(self, wave: Wave, name: str, cell: Ints, count: int, lane: int) -> None:
        self.wave, self.name, self.cell, self.count, self.lane = wave, name, cell, count, lane
        self.agent = wave.order.new_agent(f"a TMA load on {name}")
        self.publisher = wave.order.new_agent(f"the initialisation of {name}")
        """Whoever knows of this agent has learnt of the mbarrier from a relaxed barrier."""
        self.made, self.fenced = wave.order.now, 0
        self.phase, self.missing, self.bytes = 0, count, 0
        self.observed = True
        self.released = self.complete = NOTHING
        self.loads: deque[tuple[int, Clock]] = deque()
        self.users: set[tuple[bytes, bool]] = set()

    def admit(self, threads: Ints, outside: bool) -> None:
        """Checks that `threads` come after its initialisation.

        A use from `outside`, by TMA or by another block, must come after its fence too.
        """
        if (threads.tobytes(), outside) in self.users:
            return
        wave = self.wave
        maker = np.full(len(threads), wave.agents[self.lane])
        publisher, made = (np.full(len(threads), n) for n in (self.publisher, self.made))
        published = wave.order.ordered(publisher, made, threads, shared=True)
        for time, problem in ((self.made, "race"), (self.fenced, "missing fence"))[: 1 + outside]:
            known = wave.order.ordered(maker, np.full(len(threads), time), threads, shared=True)
            known = known & (time > 0) | published
            if not known.all():
                user, first = (wave.grid.describe(a) for a in (threads[known.argmin()], maker[0]))
                done = "initialised it" if problem == "race" else "fenced its initialisation"
                raise SanitizerError(
                    f"{problem}: {user} uses {self.name} before {first} has {done}"
                )
        self.users.add((threads.tobytes(), outside))

    def arrive(self, threads: Ints, clock: Clock, expected: int) -> None:
        if len(threads) > self.missing or not self.observed:
            thread = self.wave.grid.describe(threads[-1])
            phase = self.phase - (not self.observed)
            problem = f"phase {phase} has all {self.count} arrivals, and no wait has seen it end"
            raise SanitizerError(f"early arrival: {thread} arrives at {self.name}, but {problem}")
        self.missing -= len(threads)
        self.bytes += expected * len(threads)
        self.released |= clock
        self._complete()

    def passes(self, parity: int) -> bool:
        while self.phase % 2 == parity and not self.missing and self.loads:
            size, clock = self.loads.popleft()
            if size > self.bytes:
                problem = f"a load of {size} bytes lands on {self.name}, which expects {self.bytes}"
                raise SanitizerError(f"wrong byte count: {problem}")
            self.bytes -= size
            self.released |= clock
            self._complete()
        self.observed |= self.phase % 2 != parity
        return self.phase % 2 != parity

    def _complete(self) -> None:
        if not self.missing and not self.bytes:
            self.phase, self.missing, self.observed = self.phase + 1, self.count, False
            self.complete = self.released


class MBarriers:
    """The mbarriers of a wave, by the place of their block and their address."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.live: dict[tuple[int, int], MBarrier] = {}
        self.unfenced: list[MBarrier] = []

    def start(self, buffer: Buffer, slot: int, lane: int, cell: Ints, count: int) -> None:
        wave, place = self.wave, lane // self.wave.threads
        name = f"{buffer.name}[{slot}] of {wave.grid.describe_block(wave.blocks[place])}"
        self.unfenced.append(MBarrier(wave, name, cell, count, lane))
        self.live[place, buffer.address + 8 * slot] = self.unfenced[-1]

    def fence(self, lanes: Lanes) -> None:
        for barrier in self.unfenced:
            if lanes.mask[barrier.lane]:
                barrier.fenced = self.wave.order.now
        self.unfenced = [barrier for barrier in self.unfenced if not barrier.fenced]

    def published_by(self, place: int, threads: Ints) -> Clock:
        """Knows only of the mbarriers that these threads have initialised and fenced."""
        lanes = set((place * self.wave.threads + threads).tolist())
        fenced = (b for b in self.live.values() if b.fenced and b.lane in lanes)
        return Clock({barrier.publisher >> SLOT_BITS: barrier.fenced for barrier in fenced})

    def find(self, buffer: Buffer, slot: int, place: int, threads: Ints, outside: bool) -> MBarrier:
        """The mbarrier that `threads` are about to use."""
        barrier, tags = self.live.get((place, buffer.address + 8 * slot)), buffer.region.tags
        assert tags is not None
        if (
            barrier is None
            or tags[barrier.cell[0, 0]] != buffer.tag
            or not 0 <= slot <= buffer.high
        ):
            grid = self.wave.grid
            name = f"{buffer.name}[{slot}] of {grid.describe_block(self.wave.blocks[place])}"
            kind = "never written" if 0 <= slot <= buffer.high else "out of bounds"
            problem = f"{grid.describe(threads[0])} uses {name}, which is no initialised mbarrier"
            raise SanitizerError(f"{kind}: {problem}")
        barrier.admit(threads, outside)
        return barrier


@translate.register
def _init(op: MBarrierInitOp, compiler: Compiler) -> Step:
    barriers, index, count = compiler.value(op.barriers), compiler.index(op.slot), op.count

    def step(strand: Strand) -> None:
        lanes, buffer, slots = strand.lanes, strand.slots[barriers], strand.slots[index]
        cells = buffer.write(op, lanes, slots, [np.uint64(count)])
        for i, (lane, slot) in enumerate(zip(lanes.numbers, lanes.pick(slots), strict=True)):
            strand.wave[MBarriers].start(buffer, int(slot), int(lane), cells[:, i : i + 1], count)

    return step


@translate.register
def _arrive(op: MBarrierArriveOp, compiler: Compiler) -> Step:
    barriers, index, expected = compiler.value(op.barriers), compiler.index(op.slot), op.bytes
    peer = None if op.peer is None else compiler.index(op.peer)

    def step(strand: Strand) -> None:
        wave, lanes, slots = strand.wave, strand.lanes, strand.slots
        targets = None if peer is None else lanes.spread(wave.peers(lanes, slots[peer]))
        wave.order.tick(op)
        for place, threads, (slot, target) in wave.cohorts(lanes, slots[index], targets):
            block, target = int(wave.blocks[place]), place if target is None else target
            agents = block << SLOT_BITS | threads
            barrier = wave[MBarriers].find(slots[barriers], slot, target, agents, target != place)
            barrier.arrive(agents, wave.order.release(block, threads), expected)
            if target != place:
                wave[Visits].add(op, [target] * len(agents), agents)

    return step


@translate.register
def _wait(op: MBarrierWaitOp, compiler: Compiler) -> Step:
    barriers, index = compiler.value(op.barriers), compiler.index(op.slot)
    parities = compiler.index(op.parity)

    def step(strand: Strand) -> int | None:
        wave, slots = strand.wave, strand.slots
        stalled, passed = np.zeros((len(wave.blocks), wave.threads), bool), []
        for place, threads, (slot, parity) in wave.cohorts(
            strand.lanes, slots[index], slots[parities]
        ):
            block = int(wave.blocks[place])
            agents = block << SLOT_BITS | threads
            barrier = wave[MBarriers].find(slots[barriers], slot, place, agents, False)
            if barrier.passes(parity):
                passed.append((block, threads, barrier.complete))
            else:
                stalled[place, threads] = True
        if np.count_nonzero(stalled):
            strand.stalled = Lanes(stalled.ravel())
            return BLOCKED
        for block, threads, clock in passed:
            wave.order.acquire(block, threads, clock)
        return None

    return step

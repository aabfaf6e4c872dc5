"""Barriers. Each is two steps, an arrival and a wait, so that several strands can meet at one."""

from __future__ import annotations

import numpy as np

from fuser.backend_sim.compiler import BLOCKED, Compiler, Step, translate
from fuser.backend_sim.lanes import Ints, Lanes, Mask, Strand, Value
from fuser.backend_sim.ops.mbarriers import MBarriers
from fuser.backend_sim.ordering import NOTHING, Clock
from fuser.backend_sim.wave import Wave
from fuser.dialects.kernel.sync import NAMED_BARRIERS, BarrierOp
from fuser.dialects.target import WARP

FREE = -1


class BlockBarriers:
    """For each warp, the barrier at which it waits: an id, or a number for a whole-block op.

    `passed` holds, for each id, the warps that have arrived there without waiting.
    """

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.waiting = np.full((len(wave.blocks), -(-wave.threads // WARP)), FREE)
        self.passed: dict[int, Mask] = {}
        self.idle = True

    def arrive(self, lanes: Lanes, ids: Value, threads: int, waits: bool) -> None:
        wave = self.wave
        warps = wave.whole(lanes, WARP)
        if threads == WARP:
            for warp in np.flatnonzero(warps.any(0)):
                self._open(warps & (np.arange(warps.shape[1]) == warp))
            return
        firsts = np.broadcast_to(ids, wave.size).reshape(-1, wave.threads)[:, ::WARP]
        if waits:
            self.waiting[warps] = firsts[warps]
        needed = threads // WARP or warps.shape[1]
        for barrier in np.unique(firsts[warps]):
            here = warps & (firsts == barrier)
            passed = self.passed.setdefault(int(barrier), np.zeros_like(warps))
            if (again := here & passed).any():
                problem = f"comes to barrier {barrier} again before that has opened"
                raise wave.fault("divergent", wave.ungroup(again, WARP).argmax(), problem)
            passed |= here & (not waits)
            joined = self.waiting == barrier
            counts = (joined | passed).sum(1)
            if counts.max() > needed:
                lane = wave.ungroup((joined | passed) & (counts > needed)[:, None], WARP).argmax()
                problem = f"is one of {counts.max() * WARP} at barrier {barrier}, not of {threads}"
                raise wave.fault("divergent", lane, problem)
            self._open(joined & (counts == needed)[:, None])
            passed[counts == needed] = False
        self.idle = bool((self.waiting == FREE).all())

    def _open(self, warps: Mask) -> None:
        places = warps.any(1)
        self.wave.order.sync_warps(self.wave.blocks[places], warps[places])
        self.waiting[warps] = FREE


class ClusterBarriers:
    """How often each warp has arrived and waited, and what was released at each meeting."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.arrived = np.zeros((len(wave.blocks), -(-wave.threads // WARP)), np.int64)
        self.waited = self.arrived.copy()
        self.clocks: dict[tuple[int, int], Clock] = {}

    def arrive(self, lanes: Lanes, op: BarrierOp) -> None:
        wave = self.wave
        warps = wave.whole(lanes, WARP)
        self._check(warps & (self.arrived > self.waited), "arrives again before it has waited")
        for place, threads in wave.by_block(lanes):
            meeting = self._meeting(place, threads)
            if op.relaxed:
                released = wave[MBarriers].published_by(place, threads)
            else:
                released = wave.order.release(int(wave.blocks[place]), threads)
                released = released.for_shared() if op.shared else released
            self.clocks[meeting] = self.clocks.get(meeting, NOTHING) | released
        self.arrived += warps

    def wait(self, lanes: Lanes) -> Lanes:
        """Gives the lanes that must wait on. If there are none, all have passed."""
        wave = self.wave
        warps = wave.whole(lanes, WARP)
        self._check(warps & (self.arrived == self.waited), "waits before it has arrived")
        complete = self.arrived.reshape(len(wave.blocks) // wave.cluster, -1).min(1)
        late = self.arrived > complete.repeat(wave.cluster)[:, None]
        stalled = lanes.where(wave.ungroup(late, WARP))
        if not stalled.count:
            for place, threads in wave.by_block(lanes):
                clock = self.clocks[self._meeting(place, threads)]
                wave.order.acquire(int(wave.blocks[place]), threads, clock)
            self.waited += warps
        return stalled

    def _meeting(self, place: int, threads: Ints) -> tuple[int, int]:
        return place // self.wave.cluster, int(self.waited[place, threads[0] // WARP])

    def _check(self, warps: Mask, problem: str) -> None:
        if warps.any():
            raise self.wave.fault("divergent", self.wave.ungroup(warps, WARP).argmax(), problem)


@translate.register
def _barrier(op: BarrierOp, compiler: Compiler) -> Step | None:
    return _cluster_barrier(op, compiler) if op.scope == "cluster" else _block_barrier(op, compiler)


def _sync_wave(op: BarrierOp, wave: Wave) -> None:
    """The quick way to order all threads within each block, where the whole wave is at `op`."""
    if not op.shared:
        wave.order.sync_blocks(wave.blocks)
    for shadow in wave.shadows:
        shadow.settle()


def _block_barrier(op: BarrierOp, compiler: Compiler) -> Step | None:
    threads, waits = op.threads, not op.half
    whole = threads in (0, compiler.func.launch.threads) and op.id.lo == op.id.hi and waits
    ids = compiler.index(op.id) if threads else compiler.slot(NAMED_BARRIERS + len(compiler.slots))

    def arrive(strand: Strand) -> None:
        if whole and strand.lanes.full:
            _sync_wave(op, strand.wave)
        else:
            strand.wave[BlockBarriers].arrive(strand.lanes, strand.slots[ids], threads, waits)

    def wait(strand: Strand) -> int | None:
        barriers = strand.wave[BlockBarriers]
        if barriers.idle:
            return None
        strand.stalled = strand.lanes.where(strand.wave.ungroup(barriers.waiting != FREE, WARP))
        return BLOCKED if strand.stalled.count else None

    compiler.emit(arrive)
    return wait if waits else None


def _cluster_barrier(op: BarrierOp, compiler: Compiler) -> Step | None:
    def arrive(strand: Strand) -> None:
        strand.wave[ClusterBarriers].arrive(strand.lanes, op)
        if strand.lanes.full and not op.half and not op.relaxed:
            _sync_wave(op, strand.wave)

    def wait(strand: Strand) -> int | None:
        strand.stalled = strand.wave[ClusterBarriers].wait(strand.lanes)
        return BLOCKED if strand.stalled.count else None

    if op.half != "wait":
        compiler.emit(arrive)
    return None if op.half == "arrive" else wait

"""Ops that whole warps or warpgroups run together: stmatrix, and the trading of registers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fuser.backend_sim.compiler import BLOCKED, Compiler, Step, translate
from fuser.backend_sim.lanes import Strand, Value, in_lane, varies
from fuser.backend_sim.wave import Wave
from fuser.dialects.kernel.hopper import WARPGROUP, SetRegistersOp, StMatrixOp
from fuser.dialects.target import REGISTERS, WARP

MOST_REGISTERS = 256


def _firsts(strand: Strand, size: int) -> list[int]:
    """The first lane of each run of `size` threads that is here. Each must be complete."""
    wave = strand.wave
    places, runs = wave.whole(strand.lanes, size).nonzero()
    firsts = places * wave.threads + runs * size
    if len(firsts) * size != strand.lanes.count:
        problem = f"leads fewer than the {size} threads that this op needs"
        raise wave.fault("divergent", firsts[runs.argmax()], problem)
    return [int(first) for first in firsts]


def warpgroups(strand: Strand, *values: Value) -> Iterator[tuple[int, list[int]]]:
    """The first lane of each warpgroup that is here, and `values`, on which it must agree."""
    for first in _firsts(strand, WARPGROUP):
        for value in filter(varies, values):
            differs = value[first : first + WARPGROUP] != value[first]
            if np.count_nonzero(differs):
                problem = "has other operands than the first of its warpgroup"
                raise strand.wave.fault("divergent", first + differs.argmax(), problem)
        yield first, [in_lane(value, first) for value in values]


@translate.register
def _stmatrix(op: StMatrixOp, compiler: Compiler) -> Step:
    """The lane that names a row's address counts as its writer."""
    source, source_index = compiler.value(op.source), compiler.index(op.source_index)
    target, target_index = compiler.value(op.target), compiler.index(op.target_index)
    count = op.count

    def step(strand: Strand) -> None:
        wave, lanes, slots = strand.wave, strand.lanes, strand.slots
        warps = len(_firsts(strand, WARP))
        held = [slots[source].load(op, lanes, slots[source_index] + i) for i in range(2 * count)]
        fragments = np.stack([lanes.pick(value) for value in held])
        rows = fragments.reshape(count, 2, warps, 8, 4).transpose(4, 1, 2, 0, 3).reshape(8, -1)
        writers = lanes.where(wave.thread % WARP < 8 * count)
        slots[target].write(op, writers, slots[target_index], writers.spread(rows))

    return step


class RegisterFile(dict[int, int]):
    """For each warpgroup that has traded, by its first lane, the registers of each thread."""

    def __init__(self, wave: Wave) -> None:
        pass


@translate.register
def _set_registers(op: SetRegistersOp, compiler: Compiler) -> Step:
    """A block starts with all the registers that its launch bounds allow, and never gets more."""
    threads, count = compiler.func.launch.threads, op.count
    initial = min(REGISTERS // (threads * compiler.func.resident) // 8 * 8, MOST_REGISTERS)

    def step(strand: Strand) -> int | None:
        held, stalled = strand.wave[RegisterFile], np.zeros(strand.wave.size, bool)
        for first in _firsts(strand, WARPGROUP):
            start = first - first % threads
            others = [lane for lane in range(start, start + threads, WARPGROUP) if lane != first]
            if count <= initial + sum(initial - held.get(lane, initial) for lane in others):
                held[first] = count
            else:
                stalled[first : first + WARPGROUP] = True
        strand.stalled = strand.lanes.where(stalled)
        return BLOCKED if strand.stalled.count else None

    return step

"""Ordinary accesses."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.exits import Visits
from fuser.backend_sim.lanes import Lanes, Strand, Value
from fuser.dialects.index import TRUE
from fuser.dialects.kernel.memory import (
    AsyncCopyOp,
    CopyOp,
    LoadOp,
    PackOp,
    ShiftOp,
    StoreOp,
    Transfer,
)
from fuser.dialects.scalar_ops import convert
from fuser.dialects.types import array_of, dtype_of


@translate.register
def _load(op: LoadOp, compiler: Compiler) -> Step:
    buffer, result = compiler.value(op.buffer), compiler.value(op.result)
    index, mask = compiler.index(op.index), compiler.test(op.mask)
    peer = None if op.peer is None else compiler.index(op.peer)
    zero = np.zeros((), dtype_of(op.buffer).numpy)
    local = array_of(op.buffer).memory == "local"

    def plain(strand: Strand) -> None:
        slots = strand.slots
        slots[result] = slots[buffer].load(op, strand.lanes, slots[index])

    def general(strand: Strand) -> None:
        slots, wave = strand.slots, strand.wave
        lanes = strand.lanes.where(slots[mask])
        if not lanes.count:
            slots[result] = zero
        elif peer is None:
            value = slots[buffer].load(op, lanes, slots[index])
            slots[result] = _filled(value, lanes, strand, zero) if local else value
        else:
            peers = wave.peers(lanes, slots[peer])
            slots[result] = slots[buffer].read(op, lanes, slots[index], 1, peers)[0]
            wave[Visits].add(op, peers, lanes.pick(wave.agents))

    return plain if op.mask is TRUE and peer is None else general


def _filled(value: Value, lanes: Lanes, strand: Strand, zero: Value) -> Value:
    return value if lanes is strand.lanes else np.where(lanes.mask, value, zero)


@translate.register
def _store(op: StoreOp, compiler: Compiler) -> Step:
    value, buffer = compiler.value(op.value), compiler.value(op.buffer)
    index = compiler.index(op.index)

    def step(strand: Strand) -> None:
        slots = strand.slots
        slots[buffer].store(op, strand.lanes, slots[index], slots[value])

    return step


@dataclasses.dataclass
class Ends:
    """The slots of a transfer's buffers and indices."""

    source: int
    source_index: int
    target: int
    target_index: int

    @staticmethod
    def of(op: Transfer, compiler: Compiler) -> Ends:
        source, target = compiler.value(op.source), compiler.value(op.target)
        return Ends(
            source, compiler.index(op.source_index), target, compiler.index(op.target_index)
        )


def copier(op: CopyOp | AsyncCopyOp, compiler: Compiler) -> Callable[[Strand], Value]:
    """A function that makes the copy. It gives the cells that it wrote, unless they are local."""
    ends, width, mask = Ends.of(op, compiler), op.width, compiler.test(op.mask)
    zero = np.zeros((), dtype_of(op.source).numpy)
    local = array_of(op.source).memory == "local"

    def copy(strand: Strand) -> Value:
        slots = strand.slots
        lanes, values = strand.lanes.where(slots[mask]), [zero] * width
        if lanes.count:
            values = slots[ends.source].read(op, lanes, slots[ends.source_index], width)
            if local:
                values = [_filled(value, lanes, strand, zero) for value in values]
        return slots[ends.target].write(op, strand.lanes, slots[ends.target_index], values)

    return copy


@translate.register
def _copy(op: CopyOp, compiler: Compiler) -> Step:
    copy = copier(op, compiler)

    def step(strand: Strand) -> None:
        copy(strand)

    return step


@translate.register
def _shift(op: ShiftOp, compiler: Compiler) -> Step:
    ends, width = Ends.of(op, compiler), op.width

    def step(strand: Strand) -> None:
        slots, lanes = strand.slots, strand.lanes
        source, target = slots[ends.source], slots[ends.target]
        moved = [source.load(op, lanes, slots[ends.source_index] + i) for i in range(width)]
        for i, value in enumerate(moved):
            target.store(op, lanes, slots[ends.target_index] + i, value)

    return step


@translate.register
def _pack(op: PackOp, compiler: Compiler) -> Step:
    ends, width, dtype = Ends.of(op, compiler), op.width, dtype_of(op.target)

    def step(strand: Strand) -> None:
        slots, lanes = strand.slots, strand.lanes
        source, target = slots[ends.source], slots[ends.target]
        for i in range(0, width, 2):
            pair = [source.load(op, lanes, slots[ends.source_index] + j) for j in (i, i + 1)]
            target.write(op, lanes, slots[ends.target_index] + i, [convert(x, dtype) for x in pair])

    return step

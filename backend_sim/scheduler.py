"""Runs a wave. It starts as one strand, which splits only when some of its threads must wait."""

from __future__ import annotations

import numpy as np

from fuser.backend_sim.compiler import BLOCKED, Program
from fuser.backend_sim.lanes import Strand
from fuser.backend_sim.wave import Wave
from fuser.dialects.errors import SanitizerError
from fuser.dialects.kernel.sync import BarrierOp
from fuser.dialects.target import WARP, WARPGROUP

SHOWN = 4
"""How many waiting strands the report of a deadlock lists."""


def run(program: Program, wave: Wave, slots: list[object], random: np.random.Generator) -> None:
    strands = [Strand(wave, slots)]
    while strands:
        if len(strands) > 1:
            strands = [strands[i] for i in random.permutation(len(strands))]
        moved = [_advance(program, strand) for strand in strands]
        strands = [strand for strand in strands if strand.position < len(program.steps)]
        if strands and not any(moved):
            strands = _split(program, strands)


def _advance(program: Program, strand: Strand) -> bool:
    """Runs a strand until it ends or must wait, and says whether it got anywhere."""
    steps, position, moved = program.steps, strand.position, False
    end = len(steps)
    try:
        while position < end:
            target = steps[position](strand)
            if target is None:
                position += 1
            elif target == BLOCKED:
                break
            else:
                position = target
            moved = True
    except SanitizerError as error:
        op = program.ops[position]
        raise SanitizerError(f"{op.name}: {error.message}", op.where) from None
    strand.position = position
    return moved or position == end


def _split(program: Program, strands: list[Strand]) -> list[Strand]:
    """Frees the warpgroups, or else the warps, that are held up only by others in their strand."""
    wave = strands[0].wave
    for size in (WARPGROUP, WARP):
        parts = []
        for strand in strands:
            held = wave.ungroup(wave.groups(strand.stalled.mask, size), size)
            if not (strand.members.mask > held).any():
                parts.append(strand)
                continue
            free = strand.part(~held)
            if not free.lanes.count:
                free.position = program.exits[free.position].position
            parts += [strand.part(held), free]
        if len(parts) > len(strands):
            return parts
    raise _deadlock(program, strands)


def _deadlock(program: Program, strands: list[Strand]) -> SanitizerError:
    wave = strands[0].wave
    strands = sorted(
        strands, key=lambda strand: isinstance(program.ops[strand.position], BarrierOp)
    )
    waits = []
    for strand in strands[:SHOWN]:
        op, lanes = program.ops[strand.position], strand.stalled
        others = f" and {lanes.count - 1} more" if lanes.count > 1 else ""
        at = f"{op.name} at {op.where}" if op.where else op.name
        waits.append(f"{wave.grid.describe(wave.agents[lanes.numbers[0]])}{others} in {at}")
    op = program.ops[strands[0].position]
    if isinstance(op, BarrierOp):
        problem = "divergent: not all of its threads reach it"
    elif len(wave.blocks) < wave.order.blocks:
        problem = f"deadlock, with {len(wave.blocks)} of {wave.order.blocks} blocks resident"
    else:
        problem = "deadlock"
    return SanitizerError(f"{op.name}: {problem}; waiting are {', '.join(waits)}", op.where)

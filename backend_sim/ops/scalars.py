"""Ops on single values, and the shuffle that moves them between lanes."""

from __future__ import annotations

import numpy as np

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.lanes import Strand, varies
from fuser.dialects.kernel.sync import ShuffleOp
from fuser.dialects.scalar import ApplyOp, BindOp, CastOp, ConstantOp, IndexOp, TestOp
from fuser.dialects.scalar_ops import SCALAR_OPS, compute, convert
from fuser.dialects.target import WARP
from fuser.dialects.types import dtype_of


@translate.register
def _constant(op: ConstantOp, compiler: Compiler) -> None:
    dtype = dtype_of(op.result)
    compiler.slots[compiler.value(op.result)] = np.asarray(dtype.round(op.value), dtype.numpy)


@translate.register
def _apply(op: ApplyOp, compiler: Compiler) -> Step:
    name, function = op.op, SCALAR_OPS[op.op].numpy
    args, result = [compiler.value(arg) for arg in op.args], compiler.value(op.result)
    first, last = args[0], args[-1]

    def general(strand: Strand) -> None:
        slots = strand.slots
        slots[result] = compute(name, *[slots[arg] for arg in args])

    def unary(strand: Strand) -> None:
        slots = strand.slots
        slots[result] = function(slots[first])

    def binary(strand: Strand) -> None:
        slots = strand.slots
        slots[result] = function(slots[first], slots[last])

    if isinstance(function, np.ufunc) and not dtype_of(op.args[-1]).is_narrow_float:
        return {1: unary, 2: binary}.get(len(args), general)
    return general


@translate.register
def _cast(op: CastOp, compiler: Compiler) -> Step:
    source, result, dtype = (
        compiler.value(op.source),
        compiler.value(op.result),
        dtype_of(op.result),
    )

    def step(strand: Strand) -> None:
        strand.slots[result] = convert(strand.slots[source], dtype)

    return step


@translate.register
def _index(op: IndexOp | TestOp, compiler: Compiler) -> Step:
    source = compiler.index(op.index) if isinstance(op, IndexOp) else compiler.test(op.condition)
    result, dtype = compiler.value(op.result), dtype_of(op.result).numpy

    def step(strand: Strand) -> None:
        strand.slots[result] = np.asarray(strand.slots[source], dtype)

    return step


@translate.register
def _bind(op: BindOp, compiler: Compiler) -> None:
    source, result, var = compiler.value(op.value), compiler.slot(), op.var
    limit = compiler.index(var.extent) if var.extent is not None else compiler.slot(var.hi + 1)

    def step(strand: Strand) -> None:
        lanes, value = strand.lanes, np.asarray(strand.slots[source], np.int64)
        stray = lanes.where((value < var.lo) | (value >= strand.slots[limit]))
        if stray.count:
            problem = f"binds {stray.pick(value)[0]} to `{var}`, which does not range so far"
            raise strand.wave.fault("out of bounds", stray.numbers[0], problem)
        if varies(value):
            strand.slots[result] = value if lanes.full else np.where(lanes.mask, value, var.lo)
        else:
            strand.slots[result] = int(value)

    compiler.emit(step)
    compiler.declare(var, slot=result)


@translate.register
def _shuffle(op: ShuffleOp, compiler: Compiler) -> Step:
    """A lane whose partner does not exist gets an unspecified value: here, all bits set."""
    source, result = compiler.value(op.value), compiler.value(op.result)
    threads, dtype = compiler.func.launch.threads, dtype_of(op.value).numpy
    partners = np.arange(threads) ^ op.xor
    absent = (partners >= threads).nonzero()[0]
    poison = np.full(dtype.itemsize, 1 if dtype.kind == "b" else 0xFF, np.uint8).view(dtype)

    def step(strand: Strand) -> None:
        wave, value = strand.wave, strand.slots[source]
        if not strand.lanes.full:
            wave.whole(strand.lanes, WARP)
        if not varies(value):
            value = np.full(wave.size, value)
        moved = value.reshape(-1, threads).take(partners, 1, mode="clip")
        if len(absent):
            moved[:, absent] = poison
        strand.slots[result] = moved.ravel()

    return step

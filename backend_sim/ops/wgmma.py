"""wgmma reads its operands as their descriptors say, and owns its accumulators until the wait."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.lanes import Ints, Lanes, Strand, Value
from fuser.backend_sim.ops.proxy import Chunks, swizzle
from fuser.backend_sim.ops.queues import Queues
from fuser.backend_sim.ops.warpgroups import warpgroups
from fuser.backend_sim.registers import Registers
from fuser.backend_sim.wave import Wave
from fuser.dialects.index import Expr
from fuser.dialects.kernel.hopper import (
    CHUNK,
    MMA_K,
    MMA_M,
    WARPGROUP,
    MatrixLayout,
    PinOp,
    WgmmaOp,
)
from fuser.dialects.op import Op
from fuser.dialects.target import WARP

_TO_REGISTERS = (3, 1, 5, 0, 2, 4)
"""D as [warp, half, row, column block, pair, element], to registers by threads."""


class TensorCores(dict[int, int]):
    """The agent of each warpgroup, by its first lane; and when each lane last ran its fence."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.fenced = np.zeros(wave.size, np.int64)

    def __missing__(self, lane: int) -> int:
        place, thread = divmod(lane, self.wave.threads)
        block = self.wave.grid.describe_block(self.wave.blocks[place])
        name = f"a wgmma of warpgroup {thread // WARPGROUP} of {block}"
        return self.setdefault(lane, self.wave.order.new_agent(name))


@dataclass
class Tile:
    """A warpgroup's matrix D, in `registers`. `group` counts the commits before its last wgmma."""

    lanes: slice
    registers: range
    matrix: NDArray[Any]
    group: int = 0


class Accumulators(Registers):
    """Local buffers of wgmma. Their values stay in tiles until an ordinary op wants one."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tiles: dict[tuple[int, range], Tile] = {}
        self.touched = [0] * len(self.values)

    def fork(self) -> Self:
        twin = super().fork()
        twin.tiles, twin.touched = self.tiles.copy(), self.touched.copy()
        return twin

    def load(self, op: Op, lanes: Lanes, index: Value) -> Value:
        self._claim(lanes, index, "reads")
        return super().load(op, lanes, index)

    def store(self, op: Op, lanes: Lanes, index: Value, value: Value) -> None:
        self._claim(lanes, index, "writes")
        super().store(op, lanes, index, value)

    def tile(self, op: Op, first: int, registers: range, accumulate: bool) -> Tile:
        """The tile that a wgmma of the warpgroup at lane `first` is about to update."""
        if (first, registers) not in self.tiles:
            wave, span = self.wave, slice(first, first + WARPGROUP)
            mask = np.zeros(wave.size, bool)
            mask[span] = True
            lanes, columns = Lanes(mask), len(registers) * 2
            self._elements(lanes, registers.start, len(registers), "accumulates in")
            self._unpack(lanes, registers, "accumulates in")
            if wave[TensorCores].fenced[first] <= max(self.touched[r] for r in registers):
                problem = (
                    f"accumulates in {self.name}[{registers.start}] without `kernel.fence mma`"
                )
                raise wave.fault("missing fence", first, problem)
            held = np.zeros((len(registers), WARPGROUP), np.float32)
            for row, register in zip(held, registers if accumulate else (), strict=False):
                row[:] = lanes.pick(super().load(op, lanes, register))
            matrix = held.reshape(-1, 2, 2, 4, 8, 4).transpose(np.argsort(_TO_REGISTERS))
            self.tiles[first, registers] = Tile(span, registers, matrix.reshape(MMA_M, columns))
        return self.tiles[first, registers]

    def _claim(self, lanes: Lanes, index: Value, verb: str) -> None:
        simple = type(index) is int and 0 <= index < len(self.values)
        for element, some in [(index, lanes)] if simple else self._elements(lanes, index, 1, verb):
            self.touched[element] = self.wave.order.now
            if self.tiles:
                self._unpack(some, range(element, element + 1), verb)

    def _unpack(self, lanes: Lanes, wanted: range, verb: str) -> None:
        """Turns the tiles that hold any of these registers of these lanes into ordinary values."""
        wave, found = self.wave, {}
        for key, tile in list(self.tiles.items()):
            registers, present = tile.registers, lanes.mask[tile.lanes]
            if wanted.start < registers.stop and registers.start < wanted.stop and present.any():
                early = present & (wave[Queues]["mma"].retired[tile.lanes] <= tile.group)
                if early.any():
                    problem = f"{verb} {self.name}[{wanted.start}], which a wgmma may still write"
                    raise wave.fault("race", tile.lanes.start + early.argmax(), problem)
                if registers not in found:
                    rows = np.zeros((len(registers), wave.size), np.float32)
                    found[registers] = rows, np.zeros(wave.size, bool)
                rows, mask = found[registers]
                held = tile.matrix.reshape(4, 2, 8, -1, 4, 2).transpose(_TO_REGISTERS)
                rows[:, tile.lanes], mask[tile.lanes] = held.reshape(-1, WARPGROUP), True
                del self.tiles[key]
        for registers, (rows, mask) in found.items():
            owners = self.scope.where(mask)
            for register, row in zip(registers, rows, strict=True):
                self._set(register, owners, row)


class Operand:
    """One matrix of `rows` by 16 in shared memory, and where its chunks lie from its start."""

    def __init__(
        self, buffer: SSAValue, index: Expr, layout: MatrixLayout, rows: int, compiler: Compiler
    ) -> None:
        self.buffer, self.index = compiler.value(buffer), compiler.index(index)
        self.layout, span, per_chunk = layout, layout.swizzle, CHUNK // 2
        if layout.major == "k":
            row, chunk = np.indices((rows, MMA_K // per_chunk))
            offsets = row // 8 * layout.stride + row % 8 * span + chunk * CHUNK
        else:
            k, chunk = np.indices((MMA_K, rows // per_chunk))
            atom, byte = np.divmod(chunk * CHUNK, span)
            offsets = atom * layout.leading + byte + k // 8 * layout.stride + k % 8 * span
        self.offsets = offsets.ravel()
        self._known: dict[tuple[int, int], Chunks] = {}

    def read(self, op: Op, strand: Strand, first: int, index: int, leaders: Ints) -> NDArray[Any]:
        buffer, wave = strand.slots[self.buffer], strand.wave
        place = first // wave.threads
        chunks = self._known.get((place, index))
        if chunks is None or chunks.buffer is not buffer:
            buffer.check_alignment(np.array([index]), CHUNK, first, "has a descriptor of")
            addresses = swizzle(self.offsets + (buffer.address + 2 * index), self.layout.swizzle)
            chunks = self._known[place, index] = Chunks(buffer, place, addresses, first, "reads")
        wave.order.tick(op)
        values = chunks.read(op, leaders, wave[TensorCores][first]).astype(np.float32)
        return (
            values.reshape(-1, MMA_K) if self.layout.major == "k" else values.reshape(MMA_K, -1).T
        )


@translate.register
def _wgmma(op: WgmmaOp, compiler: Compiler) -> Step:
    a = Operand(op.a, op.a_index, op.a_layout, MMA_M, compiler)
    b = Operand(op.b, op.b_index, op.b_layout, op.n, compiler)
    target, count = compiler.value(op.accumulator), op.n // 2
    uniform = (a.index, b.index, compiler.index(op.index), compiler.test(op.accumulate))

    def step(strand: Strand) -> None:
        wave, slots = strand.wave, strand.slots
        for first, (i, j, index, accumulate) in warpgroups(strand, *(slots[s] for s in uniform)):
            leaders = wave.agents[first : first + WARPGROUP : WARP]
            product = (
                a.read(op, strand, first, i, leaders) @ b.read(op, strand, first, j, leaders).T
            )
            tile = slots[target].tile(op, first, range(index, index + count), accumulate)
            tile.matrix = tile.matrix + product if accumulate else product
            tile.group = wave[Queues]["mma"].committed[first]
            wave[Queues].start("mma", np.arange(first, first + WARPGROUP), wave[TensorCores][first])

    return step


@translate.register
def _pin(op: PinOp, compiler: Compiler) -> None:
    """It matters only to the CUDA compiler."""

"""Products on the tensor cores, as `dialects/kernel/instructions.py` describes them.

An asynchronous product is computed at once, but its registers stay busy until it is waited for.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.lanes import Ints, Lanes, Strand, Value
from fuser.backend_sim.ops.proxy import Chunks, swizzle
from fuser.backend_sim.ops.queues import Queues
from fuser.backend_sim.ops.warpgroups import groups
from fuser.backend_sim.registers import Registers
from fuser.backend_sim.wave import Wave
from fuser.dialects.dtypes import F32
from fuser.dialects.kernel.hopper import CHUNK
from fuser.dialects.kernel.instructions import Fragment
from fuser.dialects.kernel.tiles import MatrixLayout, MmaOp, PinOp
from fuser.dialects.op import Op
from fuser.dialects.target import WARP, WARPGROUP
from fuser.dialects.types import dtype_of

_TF32_BITS = np.uint32(0xFFFFE000)


@functools.cache
def _places(fragment: Fragment, registers: int, threads: int) -> tuple[Ints, Ints]:
    """The row and column that each register of each thread holds."""
    register, thread = np.indices((registers, threads))
    return fragment(thread, register)


def _as_matrices(held: NDArray[Any], fragment: Fragment) -> NDArray[Any]:
    """From [..., register, thread] to [..., row, column]."""
    rows, columns = _places(fragment, *held.shape[-2:])
    matrices = np.zeros((*held.shape[:-2], rows.max() + 1, columns.max() + 1), held.dtype)
    matrices[..., rows, columns] = held
    return matrices


def _multiply(op: MmaOp, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    if op.product.a.dtype is F32:
        a, b = ((x.view(np.uint32) & _TF32_BITS).view(np.float32) for x in (a, b))
    wide = op.product.d.numpy
    return np.asarray(a.astype(wide) @ b.astype(wide).swapaxes(-1, -2))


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
    """The matrix that `lanes` hold in `registers`. `group` counts the commits before its last use.

    If it `is_written` by the tensor cores, only `matrix` has its values. If they only read it, the
    registers still have them too.
    """

    lanes: slice
    registers: range
    fragment: Fragment
    matrix: NDArray[Any]
    is_written: bool = False
    group: int = 0


class TileRegisters(Registers):
    """Local buffers that asynchronous products use. Values stay in tiles until others want one."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tiles: dict[tuple[int, range, Fragment], Tile] = {}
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

    def tile(self, op: MmaOp, first: int, registers: range, fragment: Fragment, read: bool) -> Tile:
        """The tile that `op`, in the warpgroup at lane `first`, is about to use."""
        wave, threads, key = self.wave, op.product.threads, (first, registers, fragment)
        if key not in self.tiles:
            span, mask = slice(first, first + threads), np.zeros(wave.size, bool)
            mask[span] = True
            lanes = Lanes(mask)
            self._elements(lanes, registers.start, len(registers), "multiplies with")
            self._unpack(lanes, registers, "multiplies with")
            if wave[TensorCores].fenced[first] <= max(self.touched[r] for r in registers):
                problem = (
                    f"multiplies with {self.name}[{registers.start}] without `kernel.fence mma`"
                )
                raise wave.fault("missing fence", first, problem)
            held = np.zeros((len(registers), threads), self.array.dtype.numpy)
            for row, register in zip(held, registers if read else (), strict=False):
                row[:] = lanes.pick(super().load(op, lanes, register))
            self.tiles[key] = Tile(span, registers, fragment, _as_matrices(held, fragment))
        self.tiles[key].group = wave[Queues][op.queue].committed[first]
        return self.tiles[key]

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
            overlaps = wanted.start < registers.stop and registers.start < wanted.stop
            if not overlaps or not present.any() or not (tile.is_written or verb == "writes"):
                continue
            early = present & (wave[Queues]["mma"].retired[tile.lanes] <= tile.group)
            if early.any():
                use = "write" if tile.is_written else "read"
                problem = f"{verb} {self.name}[{wanted.start}], which a wgmma may still {use}"
                raise wave.fault("race", tile.lanes.start + early.argmax(), problem)
            del self.tiles[key]
            if tile.is_written:
                if registers not in found:
                    rows = np.zeros((len(registers), wave.size), tile.matrix.dtype)
                    found[registers] = rows, np.zeros(wave.size, bool)
                rows, mask = found[registers]
                held = tile.matrix[_places(tile.fragment, len(registers), len(present))]
                rows[:, tile.lanes], mask[tile.lanes] = held, True
        for registers, (rows, mask) in found.items():
            owners = self.scope.where(mask)
            for register, row in zip(registers, rows, strict=True):
                self._set(register, owners, row)


class Described:
    """One matrix of `rows` by `depth` in shared memory, and where its chunks lie from its start."""

    def __init__(self, buffer: SSAValue, layout: MatrixLayout, rows: int, depth: int) -> None:
        self.layout, self.depth, self.size = layout, depth, dtype_of(buffer).size
        span, per_chunk = layout.swizzle, CHUNK // self.size
        if layout.major == "k":
            row, chunk = np.indices((rows, depth // per_chunk))
            offsets = row // 8 * layout.stride + row % 8 * span + chunk * CHUNK
        else:
            k, chunk = np.indices((depth, rows // per_chunk))
            atom, byte = np.divmod(chunk * CHUNK, span)
            offsets = atom * layout.leading + byte + k // 8 * layout.stride + k % 8 * span
        self.offsets = offsets.ravel()
        self._known: dict[tuple[int, int], Chunks] = {}

    def read(self, op: Op, buffer: Any, first: int, index: int) -> NDArray[Any]:
        wave = buffer.wave
        place = first // wave.threads
        chunks = self._known.get((place, index))
        if chunks is None or chunks.buffer is not buffer:
            buffer.check_alignment(np.array([index]), CHUNK, first, "has a descriptor of")
            start = buffer.address + self.size * index
            addresses = swizzle(self.offsets + start, self.layout.swizzle)
            chunks = self._known[place, index] = Chunks(buffer, place, addresses, first, "reads")
        wave.order.tick(op)
        leaders = wave.agents[first : first + WARPGROUP : WARP]
        values = chunks.read(op, leaders, wave[TensorCores][first])
        if self.layout.major == "k":
            return values.reshape(-1, self.depth)
        return values.reshape(self.depth, -1).T


@translate.register
def _mma(op: MmaOp, compiler: Compiler) -> Step:
    return (_asynchronous if op.queue else _synchronous)(op, compiler)


def _asynchronous(op: MmaOp, compiler: Compiler) -> Step:
    product, counts = op.product, op.product.registers(op.n)
    buffers = [compiler.value(buffer) for buffer in op.reads]
    uniform = [
        *map(compiler.index, (op.a_index, op.b_index, op.index)),
        compiler.test(op.accumulate),
    ]
    sources = [
        Described(buffer, layout, rows, product.k) if layout else wanted.fragment
        for (wanted, buffer, _, layout), rows in zip(op.inputs, (product.m, op.n), strict=True)
    ]

    def step(strand: Strand) -> None:
        wave, slots = strand.wave, strand.slots
        for first, (*starts, adds) in groups(strand, product.threads, *(slots[s] for s in uniform)):
            ranges = [range(start, start + n) for start, n in zip(starts, counts, strict=True)]
            operands = [
                source.read(op, slots[buffer], first, registers.start)
                if isinstance(source, Described)
                else slots[buffer].tile(op, first, registers, source, True).matrix
                for source, buffer, registers in zip(sources, buffers, ranges, strict=False)
            ]
            tile = slots[buffers[2]].tile(op, first, ranges[2], product.fragment, adds)
            result = _multiply(op, *operands)
            tile.matrix, tile.is_written = tile.matrix + result if adds else result, True
            lanes = np.arange(first, first + product.threads)
            wave[Queues].start(op.queue, lanes, wave[TensorCores][first])

    return step


def _synchronous(op: MmaOp, compiler: Compiler) -> Step:
    product, counts = op.product, op.product.registers(op.n)
    buffers = [compiler.value(buffer) for buffer in op.reads]
    starts = [compiler.index(e) for e in (op.a_index, op.b_index, op.index)]
    fragments: list[Any] = [product.a.fragment, product.b.fragment, product.fragment]

    def step(strand: Strand) -> None:
        slots, lanes = strand.slots, strand.lanes
        count = len(list(groups(strand, product.threads, *(slots[start] for start in starts))))
        matrices = []
        for buffer, start, length, fragment in zip(buffers, starts, counts, fragments, strict=True):
            held = [
                lanes.pick(slots[buffer].load(op, lanes, slots[start] + i)) for i in range(length)
            ]
            by_group = np.stack(held).reshape(length, count, -1).swapaxes(0, 1)
            matrices.append(_as_matrices(by_group, fragment))
        rows, columns = _places(product.fragment, counts[2], product.threads)
        sums = (matrices[2] + _multiply(op, *matrices[:2]))[:, rows, columns]
        for i, value in enumerate(lanes.spread(sums.swapaxes(0, 1).reshape(counts[2], -1))):
            slots[buffers[2]].store(op, lanes, slots[starts[2]] + i, value)

    return step


@translate.register
def _pin(op: PinOp, compiler: Compiler) -> None:
    """It matters only to the CUDA compiler."""

"""After `lower-mma`, no loop of kind `mma` is left: each product in such a nest is one wgmma.

The nest must add a product of two shared operands to a local accumulator. Its descriptors are read
off the indices, and then checked for every thread and every element. Adjacent wgmma, with the loops
that hold nothing else, are issued as one batch and waited for together.

    kernel.for r < 32 as mma {                  kernel.fence mma
      kernel.for k < 16 as mma {                kernel.wgmma 64 of %a[0] <k, ...>, %b[0] <k, ...>
        %acc[r] += %a[...] * %b[...]                into %acc[0]
      }                                         kernel.commit mma
    }                                           kernel.wait mma
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import BF16, F16, F32
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import TRUE, Expr, divides
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, Launch, loops_of_kind
from fuser.dialects.kernel.hopper import (
    CHUNK,
    MAX_MMA_N,
    MMA_K,
    MMA_M,
    WARPGROUP,
    FenceOp,
    MatrixLayout,
    PinOp,
    WgmmaOp,
    fragment,
)
from fuser.dialects.kernel.memory import LoadOp, StoreOp, alloc_of
from fuser.dialects.kernel.sync import CommitOp, WaitOp
from fuser.dialects.navigation import replace
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.scalar import ApplyOp, CastOp
from fuser.dialects.target import target_of
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.kernel.common.points import Points, Table, are_fixed, as_thread, separate, zeros


@dataclass(frozen=True)
class LowerMma(ModulePass):
    name = "lower-mma"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        for func in walk(op, FuncOp):
            loops = [loop for loop in walk(func, ForOp) if loop.kind == "mma"]
            roots = [loop for loop in loops if not loops_of_kind(loop, "mma")]
            nests = [root for root in roots if any(walk(root, ApplyOp))]
            if nests and not target.has_wgmma:
                raise ScheduleError(f"mma axes need wgmma, which {target.arch} lacks", func.where)
            for root in nests:
                products = [_Product(root, store, func.launch) for store in walk(root, StoreOp)]
                replace(root, [product.instruction() for product in products])
            for loop in loops:
                loop.kind = "unroll"  # Those that only clear an accumulator stay as loops.
            if nests:
                _batch(func.body)


class _Product:
    """A store in the nest `root` that does `accumulator[i] += left[j] * right[k]`."""

    def __init__(self, root: ForOp, store: StoreOp, launch: Launch) -> None:
        self.root, self.store, self.launch = root, store, launch
        self.loops = [loop.var for loop in walk(root, ForOp)]
        innermost = len(loops_of_kind(store, "mma")) == len(self.loops)
        self.require(innermost and not walk(root, IfOp), "they are innermost, and unguarded")
        self.factors = self._factors()
        self.require(are_fixed(self.loops), "their extents are constants")
        self.require(launch.threads % WARPGROUP == 0, f"warpgroups of {WARPGROUP} threads run them")
        kept = [v for v in self.loops if v in self.store.index.vars]
        self.points = Points(launch.tids[::-1], kept, [v for v in self.loops if v not in kept])

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise ScheduleError(f"mma axes are a wgmma only if {rule}", self.root.where)

    def _factors(self) -> list[LoadOp]:
        """The loads of the two operands, whose product is added to what the store overwrites."""
        rule = "they add the product of two shared f16 or bf16 values to a local f32"
        old, factors = _as_update(self.store.value)
        self.require(isinstance(old, LoadOp) and len(factors) == 2, rule)
        assert isinstance(old, LoadOp)
        accumulator = array_of(self.store.buffer)
        self.require(old.buffer is self.store.buffer and old.index is self.store.index, rule)
        self.require(accumulator.memory == "local" and accumulator.dtype is F32, rule)
        casts = [factor.owner for factor in factors]
        sources = [cast.source.owner for cast in casts if isinstance(cast, CastOp)]
        loads = [load for load in sources if isinstance(load, LoadOp) and load.mask is TRUE]
        self.require({array_of(load.buffer).memory for load in loads} == {"shared"}, rule)
        types = [dtype_of(load.buffer) for load in loads]
        self.require(types in ([F16, F16], [BF16, BF16]), rule)
        return loads

    def instruction(self) -> WgmmaOp:
        _, registers, depth = self.points.shape
        n = 2 * registers
        sized = depth == MMA_K and n % 8 == 0 and n <= MAX_MMA_N
        self.require(
            sized,
            f"they span {MMA_K} steps of K and 4 to {MAX_MMA_N // 2} accumulators, in fours; "
            f"these span {depth} and {registers}",
        )
        index, register = self._separate(self.store.index)
        register = register[:1, :, :1]
        dense = np.array_equal(np.sort(register.ravel()), np.arange(registers))
        same = self.store.index.vars.isdisjoint(self.launch.tids)
        self.require(dense and same, "their accumulators are adjacent in each thread")
        thread, _, k = self.points.axes
        row, column = fragment(thread % WARPGROUP, register)
        for a, b in itertools.permutations(self.factors):
            left, right = self._operand(a, row, k, MMA_M), self._operand(b, column, k, n)
            if left and right:
                return WgmmaOp(n, a.buffer, *left, b.buffer, *right, self.store.buffer, index)
        raise ScheduleError(
            "mma axes are a wgmma only if threads hold the accumulator as wgmma does, and both "
            "operands are in swizzled buffers whose rows are as long as the swizzle",
            self.root.where,
        )

    def _separate(self, index: Expr) -> tuple[Expr, Table]:
        leader = as_thread(self.launch, self.launch.thread // WARPGROUP * WARPGROUP)
        parts = separate(index, zeros(self.loops) | leader, [*self.loops, *self.launch.tids])
        self.require(parts, f"`{index}` moves the same way in each of them")
        assert parts is not None
        return parts[0], self.points.table(parts[1])

    def _operand(
        self, load: LoadOp, mn: Table, k: Table, extent: int
    ) -> tuple[Expr, MatrixLayout] | None:
        """The start and layout of a matrix that has what `load` reads at (mn, k), if any."""
        alloc = alloc_of(load.buffer)
        if alloc is None or not alloc.swizzle:
            return None
        start, offsets = self._separate(load.index)
        span = alloc.swizzle // 2
        group = 8 * span
        matrix = np.zeros((extent, MMA_K), np.int64)
        matrix[mn[:WARPGROUP], k] = offsets[:WARPGROUP]
        if matrix[0, 1] == 1:
            major, width, leading = "k", MMA_K, CHUNK // 2
            stride = matrix[8, 0] if extent > 8 else group
        else:
            major, width, stride = "mn", min(extent, span), matrix[0, 8]
            leading = matrix[span, 0] if extent > span else group
        layout = MatrixLayout(major, alloc.swizzle, 2 * int(leading), 2 * int(stride))
        # The descriptor has no phase, so each group of 8 rows starts where the swizzle does.
        in_phase = stride % group == 0 and (major == "k" or leading % group == 0)
        aligned = divides(CHUNK // 2, start) and (start % group).hi + width <= span
        fits = in_phase and aligned and min(leading, stride) > 0
        return (start, layout) if fits and (offsets == layout.offset(mn, k)).all() else None


def _as_update(value: SSAValue) -> tuple[object, tuple[SSAValue, ...]]:
    """For `c + a * b` in any spelling, the op that gives c, and (a, b)."""
    top = value.owner
    if isinstance(top, ApplyOp) and top.op == "fma":
        return top.args[2].owner, top.args[:2]
    if isinstance(top, ApplyOp) and top.op == "add":
        for old, product in itertools.permutations(arg.owner for arg in top.args):
            if isinstance(product, ApplyOp) and product.op == "mul":
                return old, product.args
    return None, ()


def _only_multiplies(op: Op) -> bool:
    if isinstance(op, ForOp):
        return not op.body.is_empty and all(map(_only_multiplies, ops_in(op.body)))
    return isinstance(op, WgmmaOp)


def _batch(block: Block) -> None:
    for multiplies, group in itertools.groupby(ops_in(block), _only_multiplies):
        run = list(group)
        if not multiplies:
            for region in (region for op in run for region in op.regions):
                _batch(region.block)
            continue
        held = dict.fromkeys(mma.accumulator for op in run for mma in walk(op, WgmmaOp))
        block.insert_ops_before([*map(PinOp, held), FenceOp("mma")], run[0])
        block.insert_ops_after([CommitOp("mma"), WaitOp("mma"), *map(PinOp, held)], run[-1])

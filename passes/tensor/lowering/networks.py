"""Lowers a kernel with a sort or a scan to a network of stages, and schedules those.

Each thread holds a run of adjacent elements of a block in its registers. Each stage of the network
combines every element with one other: from the same thread's registers, or from another thread's
through shared memory. What makes the operands is computed as they are loaded, and what follows as
the results are stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from fuser.dialects.index import (
    ONE,
    ZERO,
    Expr,
    Var,
    all_of,
    ceildiv,
    estimate,
    expr,
    less,
    product,
)
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.host import WriteOp
from fuser.dialects.tensor.ordered import OrderedOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.schedule import Schedule, Stage
from fuser.passes.iterdomain.schedulers.accesses import power_of_two
from fuser.passes.iterdomain.schedulers.addresses import alignment
from fuser.passes.iterdomain.values import Value
from fuser.passes.tensor.lowering.elements import IN_ORDER, Elements

FEWEST_THREADS = 128
HELD_BYTES = 128
"""The most bytes of a block's elements that one thread holds in its registers."""
VECTOR = 16
"""The bytes of the widest load or store."""
COLUMNS = 64
"""Where the axis is not the last, a block takes this many adjacent rows of it."""
MOST_STAGED = 64 << 10
"""The most bytes of results that go through shared memory on their way out."""
_Op = TypeVar("_Op", bound=OrderedOp)


class Spread(NamedTuple):
    """Each of `threads` has `held` elements along the axis, for each of `width` adjacent rows."""

    held: int
    threads: int
    width: int = 1


def most_held(op: OrderedOp) -> int:
    """How many elements a thread can hold."""
    size = sum(max(dtype_of(x).size, 4) for x in op.parts)
    return max(power_of_two(HELD_BYTES // size + 1) // 2, 2)


def columns(op: OrderedOp) -> int:
    """How many rows lie side by side in memory, and in a block, where the axis is not the last."""
    return min(power_of_two(estimate(product(shape_of(op.args[0])[op.axis + 1 :]))), COLUMNS)


def powers(start: int, stop: int) -> Iterator[int]:
    """The powers of two from `start` up to `stop`, which is left out."""
    return (1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1))


def half_of(place: Expr, distance: int) -> Expr:
    """0 or 1, for the half of its run of twice `distance` places in which `place` lies."""
    return place // distance % 2


class Network(Generic[_Op]):
    """Loads the operands, has a subclass `compute` the results, and stores those.

    The axis is cut into blocks, which `number` counts. Element `thread * held + register` of a
    block lies in that register of that thread. The other axes of the operands are the `rows`, and
    one block of threads works on `together` rows. `is_across` says that the axis is not the last,
    so that adjacent threads take adjacent rows.
    """

    def __init__(
        self, schedule: Schedule, elements: Elements, op: _Op, writes: dict[WriteOp, Stage]
    ) -> None:
        self.schedule, self.elements, self.op = schedule, elements, op
        for write in writes:
            op.check(not write.indices and shape_of(write.value) == op.array.shape, IN_ORDER)
        shape, root = shape_of(op.args[0]), schedule.axes.root
        self.held, threads, self.width = self.spread(max(dtype_of(w.value).size for w in writes))
        self.threads, self.is_across = op.block // self.held, columns(op) > 1
        self.together = max(max(threads, FEWEST_THREADS) // self.threads, 1) * self.width
        self.number = root(ceildiv(shape[op.axis], op.block), "block")
        self.outer = [
            ZERO if n is ONE or at == op.axis else root(n, "t") for at, n in enumerate(shape)
        ]
        self.rows = [axis for axis in self.outer if isinstance(axis, Var)] or [root(ONE, "t")]
        self.thread, self.register = root(expr(self.threads), "lane"), root(expr(self.held), "v")
        self.place = self.thread * self.held + self.register

        position = self.number * op.block + self.place
        inside = less(position, shape[op.axis])
        parts = self.loaded(
            self.padded([elements.at(x, self.index(position), inside) for x in op.parts], inside)
        )
        results = self.compute(self.stage("loaded", parts, self._vector(parts)))
        position, is_kept = self.places(position)
        inside = all_of([is_kept, less(position, op.array.shape[op.axis])])
        index, binds = self.index(position), elements.binds_of([position])
        for result, element in zip(op.results, results, strict=True):
            elements.given[result] = tuple(index), element
        stored = [
            values.write(elements.at(write.value, index, inside), target, index, inside, binds)
            for write, target in writes.items()
        ]
        if self._stores_in_pieces(stored, position):
            self._store_through_shared(stored)
        else:
            self.stage("output", (), self._vector(stored)).writes = stored
        schedule.author = "automatic"

    def _stores_in_pieces(self, stored: Sequence[Value], position: Expr) -> bool:
        """Whether the threads of a warp would store into many sectors at once, and fill none."""
        op, size = self.op, sum(write.dtype.size for write in stored)
        fits = self.together * self.threads * self.held * size <= MOST_STAGED
        is_plain = position is self.number * op.block + self.place and not self.is_across
        keeps_all = op.array.shape == shape_of(op.args[0])
        return fits and is_plain and keeps_all and self.held > self._aligned(stored)

    def _aligned(self, stored: Sequence[Value]) -> int:
        """How many elements, up to a vector, lie whole and aligned in every row of the results."""
        along = (self.thread, self.register)
        sizes = (max(alignment(x.with_(args=()), along) // x.dtype.size, 1) for x in stored)
        return min(*sizes, self.held)

    def _store_through_shared(self, stored: Sequence[Value]) -> None:
        """Has neighbouring threads store neighbouring elements, out of a padded shared tile."""
        staged = []
        for write in stored:
            loops, block, row = self.tiled("result", write.args[:1], self.thread, self.register)
            layout = [*map(loops.position, (row, self.thread, self.register))]
            vector = min(VECTOR // write.dtype.size, self.held)
            loops.stage.set_memory("shared").set_layout(layout, vector * (vector < self.held))
            turn, lane = loops.cut(self.register, vector)
            own = (row, "TIDy"), (self.thread, "TIDx"), (turn, "unroll"), (lane, "vectorize")
            loops.arrange((block, "BIDx"), *own)
            staged.append(write.with_(args=(*loops.stage.read_all(), *write.binds)))
        loops, block, row = self.tiled("output", (), self.thread, self.register)
        flat = loops.join(row, self.thread, self.register)
        turn, y, x, lane = loops.cut(flat, self.together, self.threads, self._aligned(stored))
        loops.arrange(
            (block, "BIDx"), (turn, "unroll"), (y, "TIDy"), (x, "TIDx"), (lane, "vectorize")
        )
        loops.stage.writes = staged

    def spread(self, widest: int) -> Spread:
        """How a block is shared out. `widest` is the bytes of the widest element that is stored."""
        raise NotImplementedError

    def compute(self, stage: Stage) -> Sequence[Value]:
        """The results, from the stage that has loaded the operands."""
        raise NotImplementedError

    def loaded(self, parts: Sequence[Value]) -> Sequence[Value]:
        """The values that the threads hold in their registers, given the operands."""
        return parts

    def padded(self, parts: Sequence[Value], inside: Expr) -> Sequence[Value]:
        """The operands, with what they need past the end of the axis."""
        return parts

    def places(self, position: Expr) -> tuple[Expr, Expr]:
        """Where along the axis a result is stored, and whether it is."""
        raise NotImplementedError

    def index(self, along: Expr) -> list[Expr]:
        """The index into an operand or a result of this position along the axis."""
        return [along if at == self.op.axis else axis for at, axis in enumerate(self.outer)]

    def read(self, stage: Stage, *place: Expr) -> list[Value]:
        """A stage's values at a thread, and perhaps a register, of the same block and row."""
        at = (self.number, *self.rows, *place)
        return [values.read(stage, part, at) for part in range(len(stage.values))]

    def tiled(self, label: str, parts: Sequence[Value], *axes: Var) -> tuple[Tiles, Var, Var]:
        """A stage over the rows and `axes`, the axis of its blocks, and that of a block's rows.

        All rows' first blocks come before their second ones, and so on.
        """
        stage = self.schedule.add_stage(label, [self.number, *self.rows, *axes], parts)
        stage.where, loops = self.op.where, Tiles(stage)
        tile, row = loops.cut(loops.join(*self.rows), self.together)
        return loops, loops.join(self.number, tile), row

    def stage(
        self,
        label: str,
        parts: Sequence[Value],
        vector: int = 1,
        whole: bool = True,
        memory: str = "local",
    ) -> Stage:
        """A stage over all elements if it is `whole`, and else over the threads."""
        loops, block, row = self.tiled(label, parts, self.thread, *[self.register] * whole)
        row, beside = loops.cut(row, self.width)
        threads = [self.thread, row] if self.is_across else [row, self.thread]
        turn, lane = loops.cut(self.register, min(vector, self.held)) if whole else (None, None)
        inner: list[Bound] = [(beside, "unroll"), (lane, "vectorize" if vector > 1 else "unroll")]
        if self.width > 1:
            inner = [(lane, "unroll"), (beside, "vectorize")]
        loops.arrange(
            (block, "BIDx"), *zip(threads, ("TIDy", "TIDx"), strict=True), (turn, "unroll"), *inner
        )
        if memory == "shared":  # Threads lie side by side, each with one vector.
            layout = [axis for axis in (turn, *threads, *dict(inner)) if axis is not None]
            loops.stage.set_memory(memory).set_layout([*map(loops.position, layout)])
        return loops.stage

    def _vector(self, roots: Sequence[Value]) -> int:
        accesses = [node for node in values.postorder(roots) if node.source and node.stage.array]
        narrowest = min((node.dtype.size for node in accesses), default=VECTOR)
        return 1 if self.is_across else min(VECTOR // narrowest, self.held)

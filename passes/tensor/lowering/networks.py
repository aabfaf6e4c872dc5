"""Lowers a kernel with a sort or a scan to a network of stages, and schedules those.

Each thread holds a run of adjacent elements of a block in its registers. Each stage of the network
combines every element with one other: from the same thread's registers, or from another thread's
through shared memory. Sorts are bitonic networks, and scans Sklansky's, whose order is fixed. What
makes the operands is computed as they are loaded, and what follows as the results are stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fuser.dialects.dtypes import DType, Number
from fuser.dialects.index import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    ceildiv,
    equal,
    estimate,
    expr,
    less,
    maximum,
    product,
)
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.host import WriteOp
from fuser.dialects.tensor.ordered import Algebra, AssociativeScanOp, OrderedOp, SortOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Tiles
from fuser.passes.iterdomain.schedule import Schedule, Stage
from fuser.passes.iterdomain.schedulers.accesses import power_of_two
from fuser.passes.iterdomain.values import Value
from fuser.passes.tensor.lowering.elements import Elements

FEWEST_THREADS, MOST_THREADS = 128, 512
HELD_BYTES = 128
"""The most that a thread holds of a block."""
SORTED_BYTES = 32 << 10
"""The most that goes through shared memory at once."""
SECTOR, VECTOR = 32, 16
COLUMNS = 64
"""Where the axis is not the last, a block takes this many adjacent scans."""


def _held(op: OrderedOp) -> int:
    """How many elements a thread can hold."""
    size = sum(max(dtype_of(x).size, 4) for x in op.args)
    return max(power_of_two(HELD_BYTES // size + 1) // 2, 2)


def _columns(op: OrderedOp) -> int:
    """How many of them follow each other in memory, where the axis is not the last."""
    return min(power_of_two(estimate(product(shape_of(op.args[0])[op.axis + 1 :]))), COLUMNS)


def longest_scan(op: OrderedOp) -> int:
    return _held(op) * MOST_THREADS // _columns(op)


def longest_sort(op: OrderedOp) -> int:
    return SORTED_BYTES // HELD_BYTES * _held(op)


def largest_keys(dtypes: Sequence[DType]) -> list[Number]:
    """What pads a sort."""
    return [math.nan if len(dtypes) == 1 and t.kind == "f" else t.limits[1] for t in dtypes]


def exchange(
    apply: Callable[..., Any], own: Sequence[Any], other: Sequence[Any], is_first: Any, dtype: DType
) -> list[Any]:
    """Of two tuples of keys, the lesser where `is_first` holds, and else the greater."""
    if len(own) == 1:  # One NaN goes last: `fmin` drops it, and `max` keeps it.
        lesser = apply("fmin" if dtype.kind == "f" else "min", *own, *other)
        return [apply("where", is_first, lesser, apply("max", *own, *other))]
    is_less = apply("lt", own[-1], other[-1])
    for a, b in zip(own[-2::-1], other[-2::-1], strict=True):
        is_less = apply("or", apply("lt", a, b), apply("and", apply("eq", a, b), is_less))
    stays = apply("eq", is_less, is_first)
    return [apply("where", stays, a, b) for a, b in zip(own, other, strict=True)]


def _powers(start: int, stop: int) -> Iterator[int]:
    return (1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1))


def _in_half(place: Expr, distance: int, half: Expr | int, mirrored: bool = False) -> Expr:
    """The like place in that `half` of its run of twice `distance`."""
    inner = distance - 1 - place % distance if mirrored else place % distance
    return place // (2 * distance) * (2 * distance) + half * distance + inner


def _half(place: Expr, distance: int) -> Expr:
    return place // distance % 2


class Network:
    """Element `thread * held + register` of each block is in that register of that thread."""

    def __init__(
        self, schedule: Schedule, elements: Elements, op: OrderedOp, writes: dict[WriteOp, Stage]
    ) -> None:
        self.schedule, self.elements, self.op = schedule, elements, op
        shape, root = shape_of(op.args[0]), schedule.axes.root
        self.length = shape[op.axis]
        widest = max(dtype_of(write.value).size for write in writes)
        wanted = _held(op) if isinstance(op, SortOp) else max(SECTOR // widest, SECTOR // 4)
        fewest = op.block * (1 if isinstance(op, SortOp) else _columns(op)) // MOST_THREADS
        self.held = min(max(min(wanted, _held(op)), fewest), op.block)
        self.threads = op.block // self.held
        extents = [*shape[: op.axis], ceildiv(self.length, op.block), *shape[op.axis + 1 :]]
        self.outer = [ZERO if extent is ONE else root(extent, "t") for extent in extents]
        self.rows = [a for a in self.outer if isinstance(a, Var)] or [root(ONE, "t")]
        self.thread, self.register = root(expr(self.threads), "lane"), root(expr(self.held), "v")
        self.place = self.thread * self.held + self.register
        self.is_across = _columns(op) > 1
        busy = min(
            _columns(op) * self.threads,
            SORTED_BYTES // HELD_BYTES if isinstance(op, SortOp) else MOST_THREADS,
        )
        self.together = max(max(busy, FEWEST_THREADS) // self.threads, 1)
        if self.threads * self.together > MOST_THREADS // 2 and not self.is_across:
            self.together = 1

        stage = self._load()
        results = self._sort(op, stage) if isinstance(op, SortOp) else self._scan(stage)
        self._store(results, writes)
        schedule.author = "automatic"

    def _index(self, along: Expr) -> list[Expr]:
        return [along if at == self.op.axis else axis for at, axis in enumerate(self.outer)]

    def _load(self) -> Stage:
        op = self.op
        position = self.outer[op.axis] * op.block + self.place
        inside = less(position, self.length)
        parts = [self.elements.at(x, self._index(position), inside) for x in op.args]
        if isinstance(op, SortOp) and inside is not TRUE:
            fills = map(
                values.constant, largest_keys([x.dtype for x in parts]), (x.dtype for x in parts)
            )
            pairs = zip(parts, fills, strict=True)
            parts = [values.apply("where", values.test(inside), *pair) for pair in pairs]
        return self._stage("loaded", parts, vector=self._vector(parts))

    def _store(self, results: Sequence[Value], writes: dict[WriteOp, Stage]) -> None:
        op, kept = self.op, self.op.kept or range(self.op.block)
        self.elements.given.update(zip(op.results, results, strict=True))
        position = self.outer[op.axis] * len(kept) + self.place - kept.start
        inside = all_of([
            less(kept.start - 1, self.place),
            less(self.place, kept.stop),
            less(position, op.array.shape[op.axis]),
        ])  # fmt: skip
        index = self._index(position)
        stored = [
            values.write(self.elements.at(write.value, index, inside), target, index, inside)
            for write, target in writes.items()
        ]
        self._stage("output", (), vector=self._vector(stored)).writes = stored

    def _vector(self, roots: Sequence[Value]) -> int:
        accesses = [node for node in values.postorder(roots) if node.source and node.stage.array]
        narrowest = min((node.dtype.size for node in accesses), default=VECTOR)
        return 1 if self.is_across else min(VECTOR // narrowest, self.held)

    def _sort(self, op: SortOp, stage: Stage) -> Sequence[Value]:
        for run in _powers(op.block // 2 if op.merges else 1, op.block):
            for distance in reversed([*_powers(1, 2 * run)]):
                stage = self._compare(stage, distance, mirrored=distance == run and not op.merges)
        return stage.read_all()

    def _compare(self, stage: Stage, distance: int, mirrored: bool) -> Stage:
        thread, register, dtype = self.thread, self.register, stage.dtypes[0]
        if distance < self.held:
            half = _half(register, distance)
            other = self._read(stage, thread, _in_half(register, distance, 1 - half, mirrored))
        else:
            half = _half(thread, distance := distance // self.held)
            partner = _in_half(thread, distance, 1 - half, mirrored)
            theirs = self._read(self._shared(stage), partner, register)
            fetched = self._stage("fetched", theirs, vector=VECTOR // 4)
            other = self._read(fetched, thread, self.held - 1 - register if mirrored else register)
        is_first = values.test(equal(half, 0))
        return self._stage(
            "exchanged", exchange(values.apply, stage.read_all(), other, is_first, dtype)
        )

    def _scan(self, stage: Stage) -> Sequence[Value]:
        thread, register = self.thread, self.register
        for distance in _powers(1, self.held):
            last = register // (2 * distance) * (2 * distance) + distance - 1
            is_later = equal(_half(register, distance), 1)
            parts = self._combine(self._read(stage, thread, last), stage.read_all(), is_later)
            stage = self._stage("running", parts)
        if self.threads == 1:
            return stage.read_all()
        totals = self._totals(self._read(stage, thread, expr(self.held - 1)))
        for distance in _powers(1, self.threads):
            last = thread // (2 * distance) * (2 * distance) + distance - 1
            is_later = equal(_half(thread, distance), 1)
            totals = self._totals(
                self._combine(self._read(totals, last), totals.read_all(), is_later)
            )
        before = self._stage("earlier", self._read(totals, maximum(thread - 1, 0)), whole=False)
        return self._combine(before.read_all(), stage.read_all(), less(0, thread))

    def _combine(self, earlier: Sequence[Value], own: Sequence[Value], where: Expr) -> list[Value]:
        assert isinstance(self.op, AssociativeScanOp)
        combined = self.op.combine(
            Algebra(values.apply, values.cast, values.constant), earlier, own
        )
        pairs = zip(combined, own, strict=True)
        return [values.apply("where", values.test(where), *pair) for pair in pairs]

    def _read(self, stage: Stage, *place: Expr) -> list[Value]:
        return [values.read(stage, part, (*self.rows, *place)) for part in range(len(stage.values))]

    def _totals(self, parts: Sequence[Value]) -> Stage:
        return self._stage("totals", parts, whole=False, memory="shared")

    def _shared(self, stage: Stage) -> Stage:
        return self._stage("offered", stage.read_all(), vector=VECTOR // 4, memory="shared")

    def _stage(
        self,
        label: str,
        parts: Sequence[Value],
        vector: int = 1,
        whole: bool = True,
        memory: str = "local",
    ) -> Stage:
        """A stage over all elements if it is `whole`, and else over the threads."""
        domain = [*self.rows, self.thread, *[self.register] * whole]
        stage = self.schedule.add_stage(label, domain, parts)
        stage.where, loops = self.op.where, Tiles(stage)
        block, row = loops.cut(loops.join(*self.rows), self.together)
        threads = [self.thread, row] if self.is_across else [row, self.thread]
        turn, lane = loops.cut(self.register, min(vector, self.held)) if whole else (None, None)
        spread = [(block, "BIDx"), *zip(threads, ("TIDy", "TIDx"), strict=True)]
        loops.arrange(*spread, (turn, "unroll"), (lane, "vectorize" if vector > 1 else "unroll"))
        if memory == "shared":  # Threads lie side by side, each with one vector.
            layout = [axis for axis in (turn, *threads, lane) if axis is not None]
            stage.set_memory(memory).set_layout([*map(loops.position, layout)])
        return stage

"""What all matmul schedules share: tiles handed out to blocks, and K cut into slices."""

from __future__ import annotations

from fuser.dialects.index import Expr, Var, divides, estimate
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.matmul.problem import Problem, Run, depth
from fuser.passes.iterdomain.values import Value

GROUP = 2048
"""About how many rows the blocks that run together should span, to share their loads in L2."""
RAGGED_GROUP = 8
"""Tiles in a group where no size is known to divide a side. The last group idles in part."""
FINISH_THREADS = 128


class Grid:
    """Tiles the `products` and the `epilogue` of one launch: `outer` loops, then `m` and `n`.

    With `finish="launch"` that epilogue only stores each slice's sums, for a second launch to add
    in order. Given a number of `clusters`, each of them takes one tile in each wave.
    """

    def __init__(
        self,
        problem: Problem,
        tile: tuple[int, int, int],
        parts: int,
        finish: str,
        cluster: tuple[int, int] = (1, 1),
        clusters: int = 0,
    ) -> None:
        self.problem, self.schedule = problem, problem.schedule
        self.products, self.epilogue = list(problem.products), list(problem.epilogue)
        self.rank: Var | None = None
        self.part: Var | None = None
        self._numbers: dict[Run, Var] = {}
        first_steps = self._cut_depth(self.products[0], tile[2], parts)
        if parts > 1 and finish == "launch":
            self._finish_later(first_steps)
        elif parts > 1:
            self.products[0].serialize_grid_reduction()

        first, *others = self.products
        loops = Tiles(first)
        down, self.m = self._cut_side(loops, problem.rows, tile[0], cluster[0])
        across, self.n = self._cut_side(loops, problem.columns, tile[1], cluster[1])
        wanted = (GROUP // (tile[0] * cluster[0]), GROUP // (tile[1] * cluster[1]))
        grouped, size = _grouping((down, across), wanted)
        group, member = loops.cut(grouped, size)
        number = loops.join(*problem.batch, group, across if grouped is down else down, member)
        self.outer: list[Bound] = [(number, "BIDx")]
        if clusters:  # Where one wave always suffices, no block is launched to idle.
            many = number.hi >= clusters
            wave, block = loops.cut(number, clusters if many else 1, inner=many)
            self.outer = [(block, "BIDx"), (wave, "serial")]
        self.inside = list(self.outer)
        """The loops around a whole product."""
        self.choices: list[Stage] = []
        """Stages that sum over the last loop of `inside`, and lie as the accumulators do."""
        if groups := problem.groups:
            side = values.variables([groups.of_row]).isdisjoint(problem.rows)
            run = (problem.rows, problem.columns)[side]
            groups.confine(run, self._numbers[run], tile[side] * cluster[side])
            self.inside.append((groups.axis, "serial"))
            self.choices.append(groups.chosen)
        self.schedule.transform_like(first, [*others, *self.choices, *self.epilogue])
        self.steps = {first: first_steps} | {s: self._cut_depth(s, tile[2], 1) for s in others}
        """For each product, the loop over tiles of K, and the axis of one tile."""

    @property
    def place(self) -> list[Bound]:
        """What tells apart the blocks that have the same `outer` loops."""
        return [(self.part, "BIDy"), (self.rank, "cluster")]

    def cache(self, readers: list[Stage], value: Value) -> Tiles:
        """A stage in shared memory for a value of `readers`, tiled as the first of them is so far.

        Of a side that the value does not run along, it takes on just the number of the tile.
        """
        used, domain = values.variables([value]), [*self.problem.batch]
        if self.problem.groups and readers[0] in self.products:
            domain.append(self.problem.groups.axis)
        for run, number in self._numbers.items():
            domain += [number] if used.isdisjoint(run) else run
        summed = depth(readers[0])
        if value in self.problem.scales and self.problem.promotes:
            domain += summed[:-1]
        elif not used.isdisjoint(summed):
            domain += summed
        (cache,) = self.schedule.cache_reads(readers, [value], "shared", domain)
        self.schedule.transform_like(readers[0], [cache])
        return Tiles(cache)

    def operand_tile(self, product: Stage, operand: Value, via: str | None) -> Tiles:
        """A stage for an operand's tile, whose last three axes are as the tensor cores read it."""
        cache, k = self.cache([product], operand), self.steps[product][1]
        side = self.m if self.m in cache.axes else self.n
        along_side = self.problem.major(operand, product) == self.problem.side(operand)
        cache.put_last(*((k, side) if along_side else (side, k))).copy_via(via).set_tile_layout()
        return cache

    def _cut_depth(self, stage: Stage, tile: int, parts: int) -> tuple[Var, Var]:
        loops = Tiles(stage)
        if self.problem.promotes and self.problem.scales and len(depth(stage)) == 2:
            step, k = depth(stage)  # The scales are indexed by this very axis.
            return step, k
        step, k = loops.cut(loops.join(*depth(stage)), tile)
        if parts > 1:
            self.part, step = loops.cut(step, parts, inner=False)
        return step, k

    def _cut_side(self, loops: Tiles, run: Run, side: int, blocks: int) -> tuple[Var, Var]:
        outer, inner = loops.cut(loops.join(*run), side * blocks)
        if blocks > 1:
            self.rank, inner = loops.cut(inner, side)
        self._numbers[run] = outer
        return outer, inner

    def _finish_later(self, steps: Run) -> None:
        (total,), problem = self.products, self.problem
        stored = total.rfactor([Tiles(total).position(axis) for axis in steps])
        self.products, self.epilogue = [stored.cache_before()], [stored.set_memory("global")]
        width = 4 if divides(4, size_of(problem.columns)) else 1
        for loops in map(Tiles, (total, *problem.epilogue)):
            flat = loops.join(*problem.batch, *problem.rows, *problem.columns)
            block, thread, vector = loops.cut(flat, FINISH_THREADS, width)
            own: list[Bound] = [(self.part, "unroll"), (vector, "vectorize")]
            loops.nest([(block, "BIDx"), (thread, "TIDx")], own)


def _grouping(sides: tuple[Var, Var], wanted: tuple[int, int]) -> tuple[Var, int]:
    """The side whose tiles are taken in groups, rows if they divide well, and a group's size."""
    sizes = [_group(extent_of(side), most) for side, most in zip(sides, wanted, strict=True)]
    for side, size, most in zip(sides, sizes, wanted, strict=True):
        if 4 * size >= most or side.hi < most:
            return side, size
    longer = max(sides, key=lambda side: estimate(extent_of(side)))
    is_long = estimate(extent_of(longer)) >= 6 * RAGGED_GROUP
    return (longer, RAGGED_GROUP) if is_long else (sides[0], sizes[0])


def _group(count: Expr, wanted: int) -> int:
    """The divisor of `count` closest to `wanted`, so that no number is left without a tile."""
    sizes = [size for size in range(1, 4 * wanted) if divides(size, count)]
    return min(sizes, key=lambda size: max(size / wanted, wanted / size))

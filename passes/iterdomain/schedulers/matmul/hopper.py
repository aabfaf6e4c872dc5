"""The schedule of a matmul on `wgmma`: TMA fills a ring, and warpgroups multiply out of it.

The epilogue leaves in strips of 64 rows a warpgroup, so that it needs little shared memory and one
strip is stored while the next is computed.
"""

from __future__ import annotations

import math

from fuser.dialects.index import Var
from fuser.dialects.kernel.hopper import LINE, MMA_K, MMA_M, WARPGROUP
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.matmul.grid import Bound, Grid, Loops
from fuser.passes.iterdomain.schedulers.matmul.plan import Plan
from fuser.passes.iterdomain.schedulers.matmul.problem import Problem, alignment, operands
from fuser.passes.iterdomain.values import Value


def apply(problem: Problem, plan: Plan) -> None:
    problem.schedule.resident = 1
    hopper = _Hopper(problem, plan)
    for access, slots in plan.slots.items():
        if isinstance(access, Value):
            hopper.prefetch(access, slots)
    for stage in hopper.grid.epilogue:
        hopper.finish(stage)
    for stage in hopper.grid.products:
        hopper.multiply(stage)


class _Hopper:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan = problem, plan
        self.grid = Grid(problem, plan.tile, plan.split_k, plan.finish, plan.cluster, plan.clusters)

    def multiply(self, product: Stage) -> None:
        grid, (step, k) = self.grid, self.grid.steps[product]
        for operand in operands(product):
            self._load(product, operand)
        loops = Loops(product)
        strips, team, row, column = self._strip(loops)
        thread, registers = self._fragment(loops, row, column)
        chunk, k = loops.cut(k, MMA_K)
        threads: list[Bound] = [*grid.place, (team, "TIDy"), (thread, "TIDx")]
        instruction = [(axis, "mma") for axis in (strips[1][0], *registers, k)]
        own = [(step, "serial"), *threads, (chunk, "unroll"), strips[0], *instruction]
        loops.nest(grid.outer, own)

    def _load(self, product: Stage, operand: Value) -> None:
        problem, grid, plan = self.problem, self.grid, self.plan
        cache, (step, k) = grid.cache([product], operand), grid.steps[product]
        major = problem.major(operand, product)
        side = grid.m if grid.m in cache.axes else grid.n
        slow, fast = (k, side) if major == problem.side(operand) else (side, k)
        span = MMA_M if fast is grid.m else math.gcd(fast.hi + 1, LINE // 2)
        panel, fast = cache.cut(fast, span)
        _store_as(cache, [panel, slow, fast], swizzle=2 * span)
        if problem.is_boxed(operand, product):
            own: list[Bound] = [(axis, "bulk") for axis in (panel, slow, fast)]
            cache.stage.via = "tma"
            if plan.stages > 1:
                cache.stage.circular_buffer(plan.stages, warp_specialized=True)
        else:
            width = max(alignment(operand, major) // 2, 1)
            parts = cache.cut(cache.join(panel, slow, fast), plan.teams, WARPGROUP, width)
            own = list(zip(parts, ("unroll", "TIDy", "TIDx", "vectorize"), strict=True))
        cache.nest([*grid.outer, (step, "serial")], [*grid.place, *own])

    def finish(self, stage: Stage) -> None:
        """Schedules a stage of the epilogue, and its store."""
        grid, slots = self.grid, self.plan.slots
        loops = Loops(stage)
        strips, team, row, column = self._strip(loops)
        shared, own = [*grid.outer, *strips], [*grid.place, (team, "TIDy")]
        kinds = ["unroll"] * 3 + ["vectorize"]
        if stage in slots:
            computed = Loops(stage.cache_before("shared", via="tma"))
            loops.nest(shared, [*own, (row, "bulk"), (column, "bulk")])
            loops, size = computed, computed.stage.dtypes[0].size
            _store_as(loops, [team, row, column], swizzle=self.plan.strip * size)
            if slots[stage] > 1:
                loops.stage.circular_buffer(slots[stage])
            kinds = ["unroll"] + ["matrix"] * 3 if size == 2 else kinds
        thread, registers = self._fragment(loops, row, column)
        loops.nest(shared, [*own, (thread, "TIDx"), *zip(registers, kinds, strict=True)])

    def prefetch(self, read: Value, slots: int) -> None:
        """Has the producer load an operand of the epilogue: a strip at a time, or a row at once."""
        grid = self.grid
        cache = grid.cache([stage for stage in grid.epilogue if read in stage.reads], read)
        cache.stage.via = "tma"
        cache.stage.circular_buffer(slots, warp_specialized=True)
        if grid.m not in cache.axes:
            cache.nest(grid.outer, [*grid.place, (grid.n, "bulk")])
            return
        strips, team, row, column = self._strip(cache)
        _store_as(cache, [team, row, column], swizzle=self.plan.strip * read.dtype.size)
        tile = [(axis, "bulk") for axis in (team, row, column)]
        cache.nest([*grid.outer, *strips], [*grid.place, *tile])

    def _strip(self, loops: Loops) -> tuple[list[Bound], Var, Var, Var]:
        """The loops over a warpgroup's strips, its number, and the row and column in one strip."""
        team, down, row = loops.cut(
            self.grid.m, self.plan.tile[0] // self.plan.teams // MMA_M, MMA_M
        )
        across, column = loops.cut(self.grid.n, self.plan.strip)
        return [(down, "unroll"), (across, "unroll")], team, row, column

    def _fragment(self, loops: Loops, row: Var, column: Var) -> tuple[Var, list[Var]]:
        """A strip as `wgmma` holds it: the thread, and the axes of its registers."""
        warp, half, quad = loops.cut(row, 2, 8)
        block, matrix, lane, pair = loops.cut(column, 2, 4, 2)
        return loops.join(warp, quad, lane), [block, matrix, half, pair]


def _store_as(loops: Loops, axes: list[Var], swizzle: int) -> None:
    loops.stage.set_layout([loops.position(axis) for axis in axes], swizzle=swizzle)

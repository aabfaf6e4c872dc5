"""The schedule of a matmul on `wgmma`: TMA fills a ring, and warpgroups multiply out of it.

The epilogue leaves in strips of 64 rows a warpgroup, so that it needs little shared memory and one
strip is stored while the next is computed.
"""

from __future__ import annotations

from fuser.dialects.index import Var
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.copies import by_threads
from fuser.passes.iterdomain.schedulers.matmul.grid import Grid
from fuser.passes.iterdomain.schedulers.matmul.plan import Plan
from fuser.passes.iterdomain.schedulers.matmul.problem import (
    Problem,
    alignment,
    operands,
    tma_can_address,
)
from fuser.passes.iterdomain.values import Value


def apply(problem: Problem, plan: Plan) -> None:
    problem.schedule.set_resident(1)
    hopper = _Hopper(problem, plan)
    for access, slots in plan.slots.items():
        if isinstance(access, Value):
            hopper.prefetch(access, slots)
    for stage in hopper.grid.epilogue:
        hopper.finish(stage)
    for stage in hopper.grid.choices:
        hopper.choose(stage)
    for stage in hopper.grid.products:
        hopper.multiply(stage)


class _Hopper:
    def __init__(self, problem: Problem, plan: Plan) -> None:
        assert problem.instruction is not None
        self.problem, self.plan, self.instruction = problem, plan, problem.instruction
        self.grid = Grid(problem, plan.tile, plan.split_k, plan.finish, plan.cluster, plan.clusters)

    def multiply(self, product: Stage) -> None:
        grid, (step, k) = self.grid, self.grid.steps[product]
        for operand in operands(product):
            self._load(product, operand)
        for scale in self.problem.scales if self.plan.stages > 1 else ():
            self._load_scale(product, scale)
        loops = Tiles(product)
        warpgroup, rows = loops.cut(grid.m, self.plan.tile[0] // self.plan.warpgroups)
        own: list[Bound] = [*grid.place, (warpgroup, "TIDz")]
        if self.problem.promotes:
            partial = Tiles(product.rfactor([loops.position(k)], factor_out=True))
            loops.nest(grid.inside, [(step, "serial"), *own])
            loops.put_last(rows, grid.n).hold_as_accumulator(self.instruction.name)
            loops = partial
            loops.nest([*grid.inside, (step, "serial")], own)
        else:
            loops.nest(grid.inside, [(step, "serial"), *own])
        loops.put_last(rows, grid.n, k).use_tensor_cores(self.instruction.name)

    def choose(self, stage: Stage) -> None:
        grid, loops = self.grid, Tiles(stage)
        warpgroup, rows = loops.cut(grid.m, self.plan.tile[0] // self.plan.warpgroups)
        loops.nest(grid.outer, [grid.inside[-1], *grid.place, (warpgroup, "TIDz")])
        loops.put_last(rows, grid.n).hold_as_accumulator(self.instruction.name)

    def _load_scale(self, product: Stage, scale: Value) -> None:
        """Scales that lie along a side of the tile come through the ring, with the operands."""
        grid, side = self.grid, self.problem.side(scale)
        whole = side and scale.op == "read" and values.variables([scale]).issuperset(side)
        if whole and scale in product.reads and tma_can_address(scale, side, []):
            cache, axis = (
                grid.cache([product], scale),
                grid.m if side == self.problem.rows else grid.n,
            )
            cache.stage.copy_via("tma").circular_buffer(self.plan.stages, warp_specialized=True)
            step = grid.steps[product][0]
            cache.nest([*grid.inside, (step, "serial")], [*grid.place, (axis, "bulk")])

    def _load(self, product: Stage, operand: Value) -> None:
        problem, grid, plan = self.problem, self.grid, self.plan
        boxed = problem.is_boxed(operand, product)
        tile = grid.operand_tile(product, operand, "tma" if boxed else None)
        own: list[Bound] = list(tile.stage.loops[-3:])
        if not boxed:
            aligned = alignment(operand, problem.major(operand, product))
            width = max(aligned // operand.dtype.size, 1)
            own = by_threads(tile, self.instruction, plan.warpgroups, width)
        elif plan.stages > 1:
            tile.stage.circular_buffer(plan.stages, warp_specialized=True)
        tile.nest([*grid.inside, (grid.steps[product][0], "serial")], [*grid.place, *own])

    def finish(self, stage: Stage) -> None:
        """Schedules a stage of the epilogue, and its store."""
        grid, slots = self.grid, self.plan.slots
        loops = Tiles(stage)
        strips, warpgroup, row, column = self._strip(loops)
        shared, own = [*grid.outer, *strips], [*grid.place, (warpgroup, "TIDz")]
        staged = stage in slots
        if staged:
            computed = Tiles(stage.cache_before("shared", via="tma"))
            loops.nest(shared, [*own, (row, "bulk"), (column, "bulk")])
            loops, size = computed, computed.stage.dtypes[0].size
            _store_as(loops, [warpgroup, row, column], swizzle=self.plan.strip * size)
            if slots[stage] > 1:
                loops.stage.circular_buffer(slots[stage])
        loops.nest(shared, own)
        loops.put_last(row, column).hold_as_accumulator(self.instruction.name, stmatrix=staged)

    def prefetch(self, read: Value, slots: int) -> None:
        """Has the producer load an operand of the epilogue: a strip at a time, or a row at once."""
        grid = self.grid
        cache = grid.cache([stage for stage in grid.epilogue if read in stage.reads], read)
        cache.stage.copy_via("tma").circular_buffer(slots, warp_specialized=True)
        if grid.m not in cache.axes:
            cache.nest(grid.outer, [*grid.place, (grid.n, "bulk")])
            return
        strips, warpgroup, row, column = self._strip(cache)
        _store_as(cache, [warpgroup, row, column], swizzle=self.plan.strip * read.dtype.size)
        tile = [(axis, "bulk") for axis in (warpgroup, row, column)]
        cache.nest([*grid.outer, *strips], [*grid.place, *tile])

    def _strip(self, loops: Tiles) -> tuple[list[Bound], Var, Var, Var]:
        """The loops over a warpgroup's strips, its number, and the row and column in one strip."""
        warpgroup, rows = loops.cut(self.grid.m, self.plan.tile[0] // self.plan.warpgroups)
        down, row = loops.cut(rows, self.instruction.m)
        across, column = loops.cut(self.grid.n, self.plan.strip)
        return [(down, "unroll"), (across, "unroll")], warpgroup, row, column


def _store_as(loops: Tiles, axes: list[Var], swizzle: int) -> None:
    loops.stage.set_layout([loops.position(axis) for axis in axes], swizzle=swizzle)

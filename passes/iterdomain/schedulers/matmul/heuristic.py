"""Chooses the tile, cluster and split of K of a matmul on `wgmma`, by a model of its time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fuser.dialects.errors import ScheduleError
from fuser.dialects.kernel.hopper import MMA_K, MMA_M
from fuser.passes.iterdomain.schedulers.matmul.options import MatmulSchedule
from fuser.passes.iterdomain.schedulers.matmul.plan import (
    ENOUGH_STAGES,
    Footprint,
    Moves,
    Plan,
    teams,
)
from fuser.passes.iterdomain.schedulers.matmul.problem import Problem, depth, extent, size

ROWS = (128, 64, 256)
COLUMNS = (256, 192, 128, 96, 64, 32, 16)

# Times are in cycles of a multiprocessor.
DEVICE_BYTES = 1700
"""What device memory delivers in a cycle."""
BLOCK_BYTES = 44
"""What L2 delivers to one block in a cycle."""
STEP = 130
"""The gap between one warpgroup's batches of wgmma, which a second warpgroup fills."""
TILE = 1000
LAUNCH = 4000
TURN = 3000
"""What a block of a serial reduction takes to hear that it is next, and to tell the next."""


class Choice(NamedTuple):
    tile: tuple[int, int, int]
    cluster: tuple[int, int]
    split_k: int
    finish: str


def choose(problem: Problem, options: MatmulSchedule) -> Plan:
    model = _Model(problem, options)
    choice = min(model.choices(), key=model.cycles)
    footprint, parts = model.footprint, choice.split_k
    moved: Moves = {}
    if options.store != "direct" and (parts == 1 or choice.finish == "serial"):
        moved |= footprint.stores
    if parts == 1 and options.stages != 1:  # Which block ends a split tile is known too late.
        moved |= footprint.loads
    stages, strip, slots = footprint.share_out(choice.tile, options.stages, moved)
    count, most = model.tiles(choice), model.clusters(choice)
    if any(extent(run).vars for run in (problem.batch, problem.rows, problem.columns)):
        clusters = most
    else:  # As few as need no more turns, so that all have the same work.
        clusters = _ceil(count, _ceil(count, most))
    return Plan(
        choice.tile,
        stages,
        parts,
        choice.finish,
        choice.cluster,
        clusters * (parts == 1),
        strip,
        slots,
    )


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


class _Model:
    def __init__(self, problem: Problem, options: MatmulSchedule) -> None:
        self.options, self.footprint = options, Footprint(problem)
        self.multiprocessors = problem.schedule.target.multiprocessors
        self.batch, self.sides = size(problem.batch), (size(problem.rows), size(problem.columns))
        self.depths = [size(depth(stage)) for stage in problem.products]

    def choices(self) -> Iterator[Choice]:
        options = self.options
        for tile, cluster in itertools.product(self._tiles(), self._clusters()):
            whole = Choice(tile, cluster, 1, "serial")
            most = min(
                self.clusters(whole) // self.tiles(whole), _ceil(self.depths[0], 4 * tile[2])
            )
            splits = {1, most, most // 2} - {0} if len(self.depths) == 1 else {1}
            finish = options.finish or ("serial" if options.split_k else "launch")
            for parts in [options.split_k] if options.split_k else sorted(splits):
                yield Choice(tile, cluster, parts, finish)

    def _tiles(self) -> list[tuple[int, int, int]]:
        options, flaw = self.options, self.footprint.flaw
        if options.tile:
            tiles = [options.tile]
        else:
            tiles = [(m, n, k) for m in ROWS for n in COLUMNS for k in (64, 128)]
        for stages in [options.stages] if options.stages else range(ENOUGH_STAGES, 0, -1):
            if fitting := [tile for tile in tiles if not flaw(tile, stages)]:
                return fitting
        least = min(tiles, key=sum)
        raise ScheduleError(f"MatmulSchedule: a tile of {least} {flaw(least, options.stages or 1)}")

    def _clusters(self) -> list[tuple[int, int]]:
        if self.options.cluster:
            return [self.options.cluster]
        boxed = all(boxed for _, boxed in self.footprint.operands)
        return [(1, 1), (2, 1), (1, 2)] if boxed and self.multiprocessors > 1 else [(1, 1)]

    def tiles(self, choice: Choice) -> int:
        """How many tiles of a whole cluster there are."""
        down, across = (_ceil(self.sides[i], choice.tile[i] * choice.cluster[i]) for i in (0, 1))
        return self.batch * down * across

    def clusters(self, choice: Choice) -> int:
        """How many run at once."""
        return max(self.multiprocessors // max(choice.cluster), 1)

    def cycles(self, choice: Choice) -> float:
        (m, n, k), parts, footprint = choice.tile, choice.split_k, self.footprint
        turns = _ceil(self.tiles(choice) * parts, self.clusters(choice))
        steps = sum(_ceil(_ceil(length, k), parts) for length in self.depths) / len(self.depths)
        # One wgmma is bound by the tensor cores, or by reading its operands from shared memory.
        multiply = footprint.matmuls * (m // MMA_M) * (k // MMA_K) * max(n / 2, (MMA_M + n) / 4)
        multiply += STEP * (teams(m) == 1)
        loaded = sum(
            2 * k * min(choice.tile[across], self.sides[across]) / choice.cluster[not across]
            for across, _ in footprint.operands
        )
        # Traffic costs power even where it is hidden, and power limits the clock.
        step = max(multiply, loaded / BLOCK_BYTES) + loaded / BLOCK_BYTES / 8
        working = turns * (steps * step + TILE + m * n / 32)
        arrays = self.batch * sum(self.sides[across] for across, _ in footprint.operands)
        streaming = 2 * arrays * sum(self.depths) / len(self.depths) / DEVICE_BYTES
        total = (
            max(working, streaming)
            + min(working, streaming) / 16
            + TILE * (choice.cluster != (1, 1))
        )
        if parts == 1:
            return total
        sums = 4 * footprint.matmuls * m * n / BLOCK_BYTES
        if choice.finish == "serial":
            return total + parts * (TURN + 2 * sums)
        return total + LAUNCH + 2 * sums

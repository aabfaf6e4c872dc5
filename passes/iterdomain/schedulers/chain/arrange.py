"""Gives the stages of a streamed chain their loops, their threads and their shared tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.dialects.index import ONE, TRUE, Var, divides
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.dialects.kernel.hopper import CHUNK, LINE
from fuser.dialects.kernel.instructions import WORD
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.loops import Bound, Tiles
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.addresses import alignment, stride_along, tma_can_address
from fuser.passes.iterdomain.schedulers.chain.plan import (
    DEPTH,
    MOST_FEATURES,
    Plan,
    padding,
    sources_of,
    staged_axes,
)
from fuser.passes.iterdomain.schedulers.chain.streaming import Stream
from fuser.passes.iterdomain.schedulers.copies import by_threads
from fuser.passes.iterdomain.values import Value


class Arrangement:
    """`down` and `step` number the tiles of rows and of columns; `row` and `column` lie in one."""

    def __init__(self, stream: Stream, plan: Plan) -> None:
        self.stream, self.plan, self.schedule = stream, plan, stream.schedule
        self.name, self.by_tma = plan.instruction.name, bool(plan.instruction.queue)
        self.schedule.set_resident(1)
        # Equal splits give equal axes in any stage, so a stage that is thrown away can name them.
        loops = Tiles(self.schedule.add_stage("tiles", stream.scores, ()))
        self.down, self.row = loops.cut(stream.row, plan.tile[0])
        self.step, self.column = loops.cut(stream.column, plan.columns)
        self.schedule.stages.remove(loops.stage)
        self.walk: list[Bound] = [(axis, "serial") for axis in (*stream.chain.laps, self.step)]

    def apply(self) -> None:
        stream, schedule = self.stream, self.schedule
        for stage in stream.firsts:
            self._first(stage)
        if self.plan.staged:
            self._stage_reads()
        for stage in stream.seconds:
            self._second(stage)
        for stage in stream.outputs:
            self._output(stage)
        reference = stream.firsts[0]
        schedule.transform_like(reference, stream.between)
        schedule.parallelize_like(reference, stream.between)
        for stage in stream.between:
            loops = Tiles(stage)
            stage.inline(loops.position(self.step) + (self.step in stage.kept_axes))
            if stage in stream.masked:
                stage.parallelize(-3, "unswitch")

    def _outer(self, loops: Tiles) -> list[Bound]:
        """Hands out the tiles, so that blocks that run together stream the same operands."""
        stream, plan, down = self.stream, self.plan, self.down
        if stream.row in loops.axes:
            loops.cut(stream.row, plan.tile[0])
        if stream.column in loops.axes:
            loops.cut(stream.column, plan.columns)
        order = [*stream.batch, down]
        if plan.backwards:
            loops.stage.reverse(at := loops.position(down))
            order[-1] = loops.axes[at]
        if plan.uneven and stream.batch:
            count = size_of(stream.batch)
            sizes = range(min(plan.together, count.hi), 0, -1)
            size = next(n for n in sizes if divides(n, count))
            group, member = loops.cut(loops.join(*stream.batch), size)
            order = [group, order[-1], member]
        number = loops.join(*order)
        if not plan.blocks:
            return [(number, "BIDx")]
        wave, block = loops.cut(number, plan.blocks)
        return [(block, "BIDx"), (wave, "serial")]

    def _rows(self, loops: Tiles) -> tuple[tuple[Var, str], Var]:
        group, row = loops.cut(self.row, self.plan.instruction.m)
        return (group, "TIDz"), row

    def _first(self, stage: Stage) -> None:
        whole = k = stage.domain[-1]
        streams = whole.hi >= MOST_FEATURES
        for operand in dict.fromkeys(self.stream.operands[stage]):
            is_streamed = self.stream.column in values.variables([operand])
            side = self.stream.column if is_streamed else self.stream.row
            self._load([stage], operand, side, whole, DEPTH if streams else 0)
        loops = Tiles(stage)
        outer, steps = self._outer(loops), []
        if streams:
            step, k = loops.cut(whole, DEPTH)
            steps.append((step, "serial"))
        group, row = self._rows(loops)
        loops.nest([*outer, *self.walk], [*steps, group])
        self._multiply(loops, row, self.column, k)
        if self.plan.turns:
            stage.take_turns()

    def _second(self, stage: Stage) -> None:
        width = stage.keeps[-1]
        weights, streamed = self.stream.operands[stage]
        self._load([stage], streamed, self.stream.column, width, 0)
        if weights.dtype not in self.plan.instructions and weights.stage.memory == "local":
            self._outer(tile := Tiles(weights.stage))
            tile.put_last(self.row, self.column).set_memory("shared")
            tile.stage.set_layout([-2, -1], padding(weights.dtype))
        loops = Tiles(stage)
        outer = self._outer(loops)
        group, row = self._rows(loops)
        loops.nest(outer, [*self.walk, group])
        self._multiply(loops, row, width, self.column)
        if self.plan.delay:
            stage.delay()

    def _multiply(self, loops: Tiles, row: Var, column: Var, k: Var) -> None:
        dtype = self.stream.operands[loops.stage][0].dtype
        if instruction := self.plan.instructions.get(dtype):
            loops.put_last(row, column, k).use_tensor_cores(instruction.name)
            return
        chunk, step = loops.cut(k, padding(dtype))
        loops.put_last(chunk, row, column).hold_as_accumulator(self.name)
        loops.put_last(step).parallelize(-1, "unroll")

    def _cache(self, readers: Sequence[Stage], value: Value, axes: Sequence[Var]) -> Tiles:
        """A shared stage for `value`, with `axes` and the axes that pick a block's tile."""
        stream = self.stream
        down = [] if stream.row in axes else [self.down]
        domain = [*stream.batch, *down, *axes]
        return Tiles(self.schedule.cache_reads(readers, [value], "shared", domain)[0])

    def _load(
        self,
        readers: list[Stage],
        operand: Value,
        side: Var,
        other: Var,
        depth: int,
        is_source: bool = False,
    ) -> None:
        """Loads the tile of an operand, whose axes are `side` and the features `other`.

        With a `depth`, the features are too many for one tile, and come that many at a time. If
        a streamed operand is computed, each of its sources is fetched ahead into a ring of its own.
        """
        stream, plan = self.stream, self.plan
        streamed = side is stream.column or bool(depth)
        used = values.variables([operand])
        walk = [loop for loop in self.walk if streamed or loop[0] in used]
        extra = [lap for lap in stream.chain.laps if streamed or lap in used]
        extra += [self.step] * (streamed and side is not stream.column)
        tile = self._cache(readers, operand, [side, other, *extra])
        shared = self._outer(tile) + walk
        sources = sources_of(operand, side, other) if side is stream.column else []
        by_fma = operand.dtype not in plan.instructions
        can_transpose = is_source or by_fma or operand.dtype.size == 2
        strides = [stride_along((sources or [operand])[0], (axis,)) for axis in (side, other)]
        along_side = can_transpose and strides[0] is ONE and strides[1] is not ONE
        fast, slow = (side, other) if along_side else (other, side)
        is_read = operand.op == "read"
        may_box = self.by_tma and is_read
        boxed = may_box and tma_can_address(self._unpadded(operand), (fast,), [(slow,)])
        aligned = alignment(operand, (fast,)) if is_read else 0
        via = "tma" if boxed else "cp.async" if aligned >= WORD else None
        for source in sources:
            self._load([tile.stage], source, side, other, depth, is_source=True)
        if depth:
            step, other = tile.cut(other, depth)
            shared.append((step, "serial"))
        pair = [self.row if side is stream.row else self.column, other]
        tile.put_last(*(pair[::-1] if along_side else pair)).copy_via(via)
        if is_source:
            tile.stage.set_layout([-2, -1]).split(-2, 1, False)
        elif by_fma:
            tile.stage.set_layout([-2, -1], padding(operand.dtype)).split(-1, 1)
        else:
            tile.stage.set_tile_layout()
        own: list[Bound] = [(axis, "bulk") for axis in tile.axes[-3:]]
        if not boxed:
            width = max((CHUNK if sources else aligned) // operand.dtype.size, 1)
            own = by_threads(tile, plan.instruction, plan.groups, width)
        tile.nest(shared, own)
        if streamed and via and plan.slots > 1:
            tile.stage.circular_buffer(plan.slots * (2 if depth else 1), warp_specialized=boxed)
        elif boxed and plan.blocks:
            tile.stage.circular_buffer(plan.held, warp_specialized=True)

    def _unpadded(self, access: Value) -> Value:
        """The access without the mask for padding, which TMA does not need."""
        used = {v for e in access.index for v in e.vars}
        return access.with_(mask=TRUE) if access.mask is self.stream.inside(used) else access

    def _stage_reads(self) -> None:
        """Has the producer load the biases, masks and statistics that a step needs."""
        stream = self.stream
        for read in dict.fromkeys(read for stage in stream.between for read in stage.reads):
            if not (axes := staged_axes(self._unpadded(read), stream.row, stream.column)):
                continue
            readers = [stage for stage in stream.between if read in stage.reads]
            tile = self._cache(readers, read, [*stream.chain.laps, *axes])
            tile.stage.copy_via("tma").circular_buffer(self.plan.slots, warp_specialized=True)
            shared, own = [*self._outer(tile), *self.walk], [(self.column, "bulk")]
            if len(axes) > 1:
                sides = [self.row if axis is stream.row else self.column for axis in axes]
                own = list(tile.put_last(*sides).set_tile_layout().loops[-3:])
            tile.nest(shared, own)

    def _output(self, stage: Stage) -> None:
        """Stores a result by TMA if it is contiguous `across` or `down`, else from registers."""
        stream, loops = self.stream, Tiles(stage)
        width = stage.domain[len(stream.batch) + 1 :]
        outer = self._outer(loops)
        group, row = self._rows(loops)
        if not width:
            self.schedule.transform_like(stream.firsts[0], [stage])
            self.schedule.parallelize_like(stream.firsts[0], [stage])
            stage.inline(len(outer))
            return
        (column,), write = width, self._unpadded(stage.writes[0].with_(args=()))
        size = write.dtype.size
        staged = self.plan.stores and len(stage.writes) == 1 and size in (2, 4)
        across = staged and tma_can_address(write, (column,), [(stream.row,)])
        down = staged and size == 2 and tma_can_address(write, (stream.row,), [(column,)])
        fast = column if across else stream.row
        true = next(old for old, new in stream.padded.items() if new is fast)
        if staged := (across or down) and divides(CHUNK, extent_of(true) * size):
            span = math.gcd((column if across else row).hi + 1, LINE // size)
            panel, inner = loops.cut(column if across else row, span)
            row, column = (row, inner) if across else (inner, column)
            box = (panel, row, column) if across else (panel, column, row)
            computed = Tiles(stage.cache_before("shared", via="tma"))
            loops.nest(outer, [group, *((axis, "bulk") for axis in box)])
            order = [*map(computed.position, (group[0], *box))]
            loops = Tiles(computed.stage.set_layout(order, swizzle=span * size))
            loops.nest(outer, [group, (panel, "unroll")])
        else:
            loops.nest(outer, [group])
        loops.put_last(row, column).hold_as_accumulator(self.name, stmatrix=staged and across)

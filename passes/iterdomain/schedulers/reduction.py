"""Schedules reductions and normalisations, over inner or outer axes, by one tiling."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.index import ONE, ZERO, Var, divides, estimate
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.accesses import reads_of, size_of
from fuser.passes.iterdomain.schedulers.knobs import Knobs
from fuser.passes.iterdomain.schedulers.loops import Axis, Loops
from fuser.passes.iterdomain.schedulers.rows import Rows, find_rows, overwrites
from fuser.passes.iterdomain.schedulers.tiling import Chooser, Tiling, reused, streams_of
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value

_CACHED = 1 << 20
"""Bytes of a broadcast operand beyond which the order of blocks matters to the cache."""


def schedule_reductions(schedule: Schedule, knobs: Knobs) -> None:
    """Schedules what one launch can do, and leaves the other stages for later ones."""
    rows = find_rows(schedule)
    tiling = Chooser(rows, schedule.target, knobs).choose()
    if tiling is None:
        rows = find_rows(schedule, columns=False)
        tiling = Chooser(rows, schedule.target, knobs).choose()
        assert tiling is not None
    if tiling.parts > 1:
        rows = find_rows(schedule, columns=False, finished=False)
    _Scheduler(schedule, rows, tiling).run()


class _Scheduler:
    def __init__(self, schedule: Schedule, rows: Rows, tiling: Tiling) -> None:
        self.schedule, self.rows, self.tiling = schedule, rows, tiling
        self.domain = rows.kept + rows.reduced
        self.row_order = _order_for_reuse(rows)

    def run(self) -> None:
        schedule, rows, t = self.schedule, self.rows, self.tiling
        schedule.resident = t.resident
        for stage in rows.later:
            stage.launch = 1
        rows.levels = [self._fuse(level) for level in rows.levels]
        partial = rows.columns if t.parts == 1 else [s for s in rows.wide if s.reducers]
        narrow = [schedule.fuse(rows.narrow)] if rows.narrow else []
        for stage in rows.wide:
            readers = [c for c in schedule.consumers(stage) if c in rows.later]
            if readers and stage not in partial:
                narrow.append(stage.copy_for(readers, "global"))
        for stage in narrow:
            loops = Loops(stage)
            loops.arrange(*self._tile_rows(loops))
        self._cache()
        for stage in rows.wide:
            spread = self._tile(stage, "turn")
            if stage in partial:
                kept = stage.kept_axes
                local = [
                    at
                    for at, (axis, _) in enumerate(stage.loops)
                    if axis not in kept and axis is not spread
                ]
                (stage.rfactor(local) if local else stage.cache_before()).set_memory("global")
                stage.launch = 1

    def _fuse(self, level: Sequence[Stage]) -> list[Stage]:
        """One stage for the row reductions of a level, one for its columns, one for its outputs."""
        kept = set(self.rows.kept)
        sums = [s for s in level if s.reducers and set(s.keeps) == kept]
        columns = [s for s in level if s.reducers and s not in sums]
        writers = [s for s in level if not s.reducers]
        # Together they compute common values once; but a state of several parts takes two passes.
        if sums and all(len(s.values) == len(s.reducers) for s in sums):
            sums += [s for s in writers if not overwrites(s)]
            writers = [s for s in writers if s not in sums]
        return [self.schedule.fuse(group) for group in (sums, columns, writers) if group]

    def _cache(self) -> None:
        """Loads each step's vectors before it computes, and rows that are used twice only once."""
        rows, t = self.rows, self.tiling
        streams = [read.node for read in streams_of(rows)]
        if rows.inner and len(rows.levels) > 1:
            self._cache_row_operands()
        if t.prefetch > 1:
            for cache in self._copy(rows.wide, streams, "shared", "turn"):
                cache.circular_buffer(t.prefetch)
                self._tile(cache.cache_after(), "turn")
        elif t.held == "local":
            self._copy(rows.wide, streams, "local", "turn")
        else:
            held = self._copy(
                rows.wide, [read.node for read in reused(rows) if t.held], "shared", "turn"
            )
            for level in rows.levels:
                nodes = {read for stage in level for read in stage.reads}
                own = [
                    read for read in (*streams, *(c.read_all()[0] for c in held)) if read in nodes
                ]
                self._copy(level, own, "local", "step")

    def _cache_row_operands(self) -> None:
        """Loads what has one value for each row first, so that no later level waits for it."""
        rows = self.rows
        reads = {read: None for stage in rows.wide for read in stage.reads if read.stage.array}
        used = {read: values.variables([read]) for read in reads if not read.binds}
        own = [r for r, axes in used.items() if axes & {*rows.kept} and not axes & {*rows.reduced}]
        for cache in self.schedule.cache_reads(rows.wide, own, domain=rows.kept):
            loops = Loops(cache)
            loops.arrange(*self._tile_rows(loops))
            cache.depth = len(cache.loops)
            if self.tiling.walkers:
                cache.circular_buffer(2)

    def _copy(
        self, readers: Sequence[Stage], reads: Sequence[Value], memory: str, inside: str
    ) -> list[Stage]:
        caches = self.schedule.cache_reads(readers, reads, memory, self.domain) if reads else []
        for cache in caches:
            self._tile(cache, inside)
            cache.via = "cp.async" if memory == "shared" and not cache.values[0].binds else ""
        return caches

    def _tile_rows(self, loops: Loops) -> list[tuple[Axis, str]]:
        t, inner = self.tiling, self.rows.inner
        rest, lane = loops.split(loops.merge(self.row_order), 1 if inner else t.vector)
        block, thread = loops.split(rest, t.rows)
        turn, block = loops.split(block, t.walkers, always=True) if t.walkers else (None, block)
        return [
            (block, "BIDx"),
            (turn, "serial"),
            (thread, "TIDy" if inner else "TIDx"),
            (lane, "vectorize"),
        ]

    def _tile(self, stage: Stage, inside: str) -> Axis:
        """Tiles a stage over the whole domain, and inlines it `inside` the "turn" or the "step".

        Gives the axis along which its partial results are left to a later launch.
        """
        t, inner, loops = self.tiling, self.rows.inner, Loops(stage)
        *outer, row_lane = self._tile_rows(loops)
        rest, lane = loops.split(loops.merge(self.rows.reduced), t.vector if inner else 1, t.shift)
        rest, thread = loops.split(rest, t.threads)
        rest, unrolled = loops.split(rest, t.unroll)
        rest, rank = loops.split(rest, t.cluster)
        step, part = loops.split(rest, t.parts)
        tile = t.threads * t.unroll * (t.vector if inner else 1)
        ragged = t.shift is not ZERO or not divides(tile, size_of(self.rows.reduced))
        whole = None
        if ragged and step is not None and step.extent is not ONE:
            step, whole = loops.split(step, 1, always=True)
        turn = [*outer, (part, "BIDy"), (rank, "cluster")]
        steps = [(step, "serial"), (whole, "unswitch")]
        own = [
            (unrolled, "unroll"),
            (thread, "TIDx" if inner else "TIDy"),
            row_lane,
            (lane, "vectorize"),
        ]
        loops.arrange(*turn, *steps, *own)
        stage.depth = sum(axis is not None for axis, _ in turn + steps * (inside == "step"))
        return outer[0][0] if t.walkers else part


def _order_for_reuse(rows: Rows) -> list[Var]:
    """The row axes, with those last along which a large operand repeats, if rows are long."""
    if rows.inner and not rows.columns and estimate(size_of(rows.reduced)) >= 256:
        shared = [
            r for r in reads_of(rows.wide) if r.bytes >= _CACHED and not r.axes >= set(rows.kept)
        ]
        if shared:
            largest = max(shared, key=lambda read: read.bytes)
            return sorted(rows.kept, key=lambda axis: axis not in largest.axes)
    return rows.kept

"""Chooses how the rows of a reduction are spread over threads, blocks and memories."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.dialects.index import ZERO, Expr, estimate, substitute
from fuser.dialects.target import MAX_CLUSTER, MAX_THREADS, REGISTERS, WARP, Target
from fuser.passes.iterdomain.schedulers.accesses import (
    Access,
    power_of_two,
    reads_of,
    size_of,
    widest_vector,
    writes_of,
)
from fuser.passes.iterdomain.schedulers.knobs import Knobs
from fuser.passes.iterdomain.schedulers.rows import Rows

_SHORT = 64 << 10
"""Bytes that one block reads in about the time of a launch."""
_LINE = 128
_MAX_UNROLL = 32


@dataclass
class Tiling:
    """A row is cut into `parts` x `cluster` blocks of `threads`, which take `unroll` steps at once.

    A block has `rows` rows, or vectors of rows, side by side. Vectors of `vector` elements run
    along the axis that is fastest in memory, moved by `shift` to where they are aligned. A row that
    is used twice is `held` in "local" or "shared" memory, or else read again. With column
    reductions, each of `walkers` blocks takes many rows in turn, and loads `prefetch` at a time.
    """

    vector: int
    shift: Expr = ZERO
    threads: int = 1
    unroll: int = 1
    rows: int = 1
    cluster: int = 1
    parts: int = 1
    held: str = ""
    walkers: int = 0
    prefetch: int = 1
    resident: int = 0


def streams_of(rows: Rows) -> list[Access]:
    """The reads that differ in every row and column, or failing those, in every column."""
    reads = [read for read in reads_of(rows.wide) if not read.axes.isdisjoint(rows.reduced)]
    return [read for read in reads if len(read.axes) == len(rows.kept + rows.reduced)]


def reused(rows: Rows) -> list[Access]:
    """The streams that more than one level reads."""
    by_level = [{read.node for read in reads_of(level)} for level in rows.levels]
    return [read for read in streams_of(rows) if sum(read.node in nodes for nodes in by_level) > 1]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


class Chooser:
    def __init__(self, rows: Rows, target: Target, knobs: Knobs) -> None:
        self.rows, self.target, self.knobs = rows, target, knobs
        self.count, self.length = estimate(size_of(rows.kept)), estimate(size_of(rows.reduced))
        self.tiling = self._vectors()
        vector, streams = self.tiling.vector, streams_of(rows)
        self.loaded = vector * max(sum(read.itemsize for read in streams), 1)
        """Bytes that a thread loads in one step."""
        self.kept = vector * sum(read.itemsize for read in reused(rows))
        """Bytes of those that are used again."""
        self.most_cluster = MAX_CLUSTER if target.has_clusters else 1
        self.enough = target.multiprocessors * knobs.occupancy
        self.unroll = min(max(knobs.in_flight // self.loaded, 1), 8)

    def _vectors(self) -> Tiling:
        rows, writes = self.rows, writes_of(self.rows.wide)
        large = [*writes, *streams_of(rows)] or reads_of(rows.wide)
        axes, most = rows.reduced if rows.inner else rows.kept, widest_vector(large)
        if not large or not axes:
            return Tiling(1)
        deciding = writes or large
        width = max(access.width(axes, most) for access in deciding)
        if width < most and rows.inner and not rows.columns and self.length >= 8 * most:
            leader = max(deciding, key=lambda access: access.bytes)
            shift = substitute(leader.offset, dict.fromkeys(axes, ZERO)) % most
            if not leader.node.binds and leader.width(axes, most, shift) == most:
                return Tiling(most, shift)
        return Tiling(min(width, power_of_two(estimate(size_of(axes)))))

    def _steps(self, most: bool = False) -> int:
        """The vectors, or elements, that a row typically has; or the `most` that it can have."""
        length = size_of(self.rows.reduced).hi if most else self.length
        return (
            _ceil(length + self.tiling.shift.hi, self.tiling.vector) if self.rows.inner else length
        )

    def choose(self) -> Tiling | None:
        """None if the rows are too long to be reduced along with their columns."""
        if self.rows.columns:
            return self._with_columns()
        if self.rows.inner:
            self._inner()
        else:
            self._outer()
        self._hold()
        t = self.tiling
        if self.knobs.spare:
            registers = t.unroll * self.loaded // 4 + self.knobs.spare
            t.resident = min(REGISTERS // registers, self.target.threads) // (t.threads * t.rows)
        return self.tiling

    def _spread(self, steps: int, unroll: int, most: int) -> tuple[int, int]:
        """Threads that cover `steps` with few idle, in about `unroll` steps each; and that number."""

        def cost(threads: int) -> float:
            each = _ceil(steps, threads)
            uneven = 1.0 if threads.bit_count() == 1 else 1.05
            return threads * each / steps * uneven * (1 + 0.3 * abs(math.log2(each / unroll)))

        least = min(_LINE // 2 * self.tiling.vector // self.loaded, power_of_two(steps), 4)
        choices = [n for n in (1, 2, 4, 8, 16, *range(WARP, most + 1, WARP)) if n >= least]
        threads = min(choices, key=cost)
        return threads, _ceil(steps, threads)

    def _inner(self) -> None:
        t, knobs, steps = self.tiling, self.knobs, self._steps()
        if self.kept and self._steps(most=True) <= 4 * steps:
            steps = self._steps(most=True)
        if self.kept and steps * self.kept > 2 * knobs.held:
            t.cluster = min(power_of_two(steps * self.kept / knobs.held), self.most_cluster)
        while (
            t.cluster < self.most_cluster
            and self.count * t.cluster * knobs.threads < self.enough // 2
            and steps * self.loaded > t.cluster * knobs.held // 2
        ):
            t.cluster *= 2
        if self._is_starved(self.count * t.cluster, steps * self.loaded // t.cluster):
            most = _ceil(steps, knobs.threads * self.unroll)
            t.cluster, t.parts = 1, min(_ceil(self.enough, self.count * knobs.threads), most)
        steps = _ceil(steps, t.cluster * t.parts)
        blocks = self.count * t.cluster * t.parts
        unroll = min(self.unroll, max(4 * blocks * steps // self.enough, 1))
        few = blocks * knobs.threads < self.enough // 2
        widest = max(knobs.threads, 512) if few or (self.kept and t.cluster == 1) else knobs.threads
        if self.kept and steps * self.kept > 2 * knobs.held:
            widest = MAX_THREADS // 2
        t.threads, t.unroll = self._spread(steps, unroll, widest)
        spare = self.count // (2 * self.target.multiprocessors)
        t.rows = max(
            min(knobs.threads // t.threads, power_of_two(spare + 1) // 2), WARP // t.threads, 1
        )

    def _is_starved(self, blocks: int, bytes_each: int) -> bool:
        """Whether so few blocks have so much to read that a second launch is the quicker way."""
        return blocks < 0.7 * self.target.multiprocessors and bytes_each > 2 * _SHORT

    def _outer(self) -> None:
        t, knobs, steps = self.tiling, self.knobs, self._steps()
        vectors = _ceil(self.count, t.vector)
        ways = min(power_of_two(self.enough / vectors), power_of_two(steps / 4))
        if (
            self.kept
            and steps * self.kept <= knobs.in_registers * knobs.threads * self.most_cluster // 4
        ):
            ways = max(ways, power_of_two(steps * self.kept / knobs.in_registers))
        line = max(_LINE * max(len(streams_of(self.rows)), 1) // self.loaded, 4)
        wanted = min(
            knobs.threads, max(knobs.threads // ways, min(line * (2 if ways > 64 else 1), WARP))
        )
        t.rows = (
            vectors
            if vectors <= min(2 * wanted, WARP)
            else min(power_of_two(wanted), power_of_two(vectors))
        )
        whole = WARP // math.gcd(t.rows, WARP)
        t.threads = max(min(knobs.threads // t.rows, ways) // whole, 1) * whole
        tiles, rest = _ceil(vectors, t.rows), max(ways // power_of_two(t.threads), 1)
        t.cluster = min(rest, self.most_cluster)
        each = steps * self.loaded * t.rows // t.cluster
        if each * t.cluster <= _SHORT // 2 and not self.kept:
            t.cluster = 1
        if rest > t.cluster and self._is_starved(tiles * t.cluster, each):
            t.cluster, t.parts = (
                1,
                min(
                    _ceil(self.enough, tiles * t.rows * t.threads),
                    _ceil(steps, t.threads * self.unroll),
                ),
            )
        most = (
            self._steps(most=True) if self.kept and self._steps(most=True) <= 4 * steps else steps
        )
        t.unroll = _ceil(most, t.threads * t.cluster * t.parts)

    def _hold(self) -> None:
        """Given all the steps of a thread in `unroll`, decides where they stay and cuts it down."""
        t = self.tiling
        covered = t.unroll * t.threads * t.cluster >= self._steps(most=True)
        if self.kept and covered and t.parts == 1:
            if t.unroll * self.kept <= self.knobs.in_registers and t.unroll <= _MAX_UNROLL:
                t.held = "local"
                return
            padded = _ceil(t.unroll, self.unroll) * self.unroll
            if padded * self.kept * t.threads * t.rows <= self.target.shared - (16 << 10):
                t.held = "shared"
        if t.unroll > 3 * self.unroll // 2 or t.held:
            t.unroll = self.unroll

    def _with_columns(self) -> Tiling | None:
        t, knobs, steps = self.tiling, self.knobs, self._steps(most=True)
        state = t.vector * sum(dtype.size for stage in self.rows.columns for dtype in stage.dtypes)
        each = state + self.loaded
        unroll = max(min(2 * knobs.in_flight // each, _MAX_UNROLL), 1)
        most = max(min(256 // each, _MAX_UNROLL), 1)
        widest = MAX_THREADS // 2
        t.cluster = power_of_two(steps / (most * widest))
        if t.cluster > self.most_cluster or each > 512:
            return None
        t.threads, t.unroll = self._spread(_ceil(steps, t.cluster), unroll, widest)
        t.rows, t.held = max(2 * knobs.threads // t.threads, 1), "local"
        threads = t.threads * t.rows
        registers = t.unroll * each // 4 + (knobs.spare or 48)
        t.resident = max(min(REGISTERS // (threads * registers), knobs.occupancy // threads), 1)
        turns = _ceil(self.count, t.rows)
        t.resident = max(min(t.resident, turns // (16 * self.target.multiprocessors)), 1)
        ring = t.unroll * threads * self.loaded
        if all(read.itemsize * t.vector >= 4 for read in streams_of(self.rows)):
            room = (
                self.target.shared // t.resident
                - (4 << 10)
                - (t.rows > 1) * t.unroll * threads * state
            )
            t.prefetch = max(min(knobs.prefetch, room // ring), 1)
        walkers = self.target.multiprocessors * t.resident // t.cluster
        t.walkers = max(_ceil(turns, _ceil(turns, max(min(walkers, turns // 2), 1))), 1)
        return t

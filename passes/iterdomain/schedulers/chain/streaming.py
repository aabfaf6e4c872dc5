"""Rewrites a chain into stages that walk the streamed axis once, a tile at a time.

The axes are padded to whole tiles. Arguments read as 0 past their ends, and each reduction gets its
identity there, so no stage needs a guard.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from fuser.dialects.dtypes import F32
from fuser.dialects.index import (
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    ceildiv,
    const,
    less,
    stride_of,
)
from fuser.dialects.kernel.control import extent_of
from fuser.dialects.kernel.instructions import DEPTH_BYTES
from fuser.dialects.reducers import REDUCERS
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.schedulers.chain import masks, terms
from fuser.passes.iterdomain.schedulers.chain.masks import select
from fuser.passes.iterdomain.schedulers.chain.problem import Factors
from fuser.passes.iterdomain.schedulers.chain.softmax import softmax_of
from fuser.passes.iterdomain.schedulers.chain.summary import Summary
from fuser.passes.iterdomain.schedulers.chain.terms import Terms, product
from fuser.passes.iterdomain.schedulers.scores import multiply, operands, scaling
from fuser.passes.iterdomain.tensor_cores import PAIR, ROW_LANES
from fuser.passes.iterdomain.values import Value, apply, constant

FEATURES = 16
"""The axes of the products are padded to a multiple of this."""
EXACT = 1 << 24
"""Integers up to this are exact in float32."""
Range = tuple[Value, Value]
"""A first tile, and the one after the last. None in its place stands for all tiles."""


def feature_step(factors: Factors) -> int:
    """What a product's own axis is padded to a multiple of. An instruction spans no more."""
    return max(FEATURES, DEPTH_BYTES // factors.dtype.size)


class Stream:
    """The new stages of a schedule. `step` is the axis that counts the tiles of `column`.

    `firsts` and `seconds` are the products. `between` are the other stages of one step, and those
    that are `masked` evaluate a mask. `outputs` follow the walk. With several `parts`, each is a
    batch of its own, and the stages `merging` join them in later launches.
    """

    def __init__(
        self, found: Terms, tile: tuple[int, int], parts: int = 1, summarise: bool = True
    ) -> None:
        self.chain = chain = found.chain
        self.terms, self.tile, self.schedule = found, tile, chain.schedule
        self.softmax = softmax_of(found)
        sides = {chain.row: tile[0], chain.column: tile[1]}
        sides |= {
            f.axis: feature_step(f) for f in (*chain.firsts.values(), *chain.seconds.values())
        }
        self.padded = {axis: self._pad(axis, side) for axis, side in sides.items()}
        self._renaming: dict[Var, Var] = self.padded
        self.row, self.column = self.padded[chain.row], self.padded[chain.column]
        self.step = self.schedule.axes.split(self.column, const(tile[1]), False, ZERO).outputs[0]
        self.part = [self.schedule.axes.root(const(parts), "part")] * (parts > 1)
        self.batch = (*chain.batch, *self.part)
        self.rows = (*self.batch, self.row)
        self.scores = (*self.batch, *chain.laps, self.row, self.column)
        self.firsts: list[Stage] = []
        self.seconds: list[Stage] = []
        self.operands: dict[Stage, Sequence[Value]] = {}
        """What each product multiplies: first the operand along the rows, then the streamed one."""
        self.between: list[Stage] = []
        self.masked: list[Stage] = []
        self.launches_before, self._summarise = 0, summarise
        self.merging: list[Stage] = []
        self._known: dict[tuple[Stage, int], Value] = {}
        self._where = next(iter(chain.firsts)).where
        self.schedule.stages = []

        for old, factors in chain.firsts.items():
            pair = [self._moved(x) for x in (factors.of_rows, factors.streamed)]
            stage = self._product("scores", old, self.scores, [self.padded[factors.axis]], pair)
            self.firsts.append(stage)
            self._known[old, 0] = stage.read_all()[0]
        self._walk()
        if self.part:
            self.outputs = [self._partial(stage) for stage in self._lasting]
            self._merge()
        else:
            self.outputs = self._finish(chain.outputs)

    def _pad(self, axis: Var, side: int) -> Var:
        extent = ceildiv(extent_of(axis), side) * side
        return axis if extent is axis.extent else self.schedule.axes.root(extent, f"padded_{axis}")

    def inside(self, axes: Sequence[Var] | set[Var]) -> Expr:
        """Whether those of `axes` that are padded are within their true extents."""
        return all_of(less(new, extent_of(old)) for old, new in self.padded.items() if new in axes)

    def _moved(self, value: Value, domain: Sequence[Var] = ()) -> Value:
        """A value of the chain, in terms of the new axes and stages."""

        def change(node: Value) -> Value:
            if node.op == "read" and node.stage.array is None:
                return self._known[node.stage, node.detail]
            node = values.substituted(node, self._renaming)
            if node.op in ("read", "write"):
                used = {v for e in node.index for v in e.vars}
                inside = self.inside(used if node.op == "read" else domain)
                return node.with_(mask=all_of([node.mask, inside]))
            return self._cheaper(node) if node.op == "cast" else node

        return values.rewrite([value], change)[0]

    def _cheaper(self, cast: Value) -> Value:
        """Spares most conversions of an index to a float, as in a bias of `row - column`.

        The columns of one thread differ by constants. So it converts one index, and adds those.
        """
        source = cast.args[0]
        slope = stride_of(source.index[0], self.column) if source.op == "index" else None
        if cast.dtype is not F32 or slope is None or slope.lo != slope.hi or slope is ZERO:
            return cast
        block, place = PAIR * ROW_LANES, self.column % self.tile[1]
        known = (place // block * block + place % PAIR) * slope
        parts = [source.index[0] - known, known]
        if any(max(-e.lo, e.hi) >= EXACT for e in (*parts, source.index[0])):
            return cast
        return apply("add", *(values.cast(values.index(e, source.binds), F32) for e in parts))

    def _stage(
        self,
        label: str,
        keeps: Sequence[Var],
        computed: Sequence[Value],
        summed: Sequence[Var] = (),
        reducers: Sequence[str] = (),
    ) -> Stage:
        stage = self.schedule.add_stage(label, (*keeps, *summed), computed)
        stage.keeps, stage.reducers, stage.where = tuple(keeps), tuple(reducers), self._where
        return stage

    def _product(
        self,
        label: str,
        old: Stage,
        keeps: Sequence[Var],
        summed: Sequence[Var],
        pair: Sequence[Value],
    ) -> Stage:
        term = apply("mul", *(values.cast(x, old.dtypes[0]) for x in pair))
        stage = self._stage(label, keeps, [term], summed, ["sum"])
        stage.matmul, self.operands[stage] = True, pair
        return stage

    def _work(self, label: str, computed: Sequence[Value], masked: bool = False) -> list[Value]:
        """A stage that has values for each score."""
        self.between.append(stage := self._stage(label, self.scores, computed))
        self.masked += [stage] * masked
        return stage.read_all()

    def _walk(self) -> None:
        """Makes the stages of one step, from the scores to the second products.

        `_lasting` maps each reduction of the program to the stage that accumulates it over all
        steps. `needs` lists, for each of those, the conditions without which a term adds nothing.
        A tile is skipped if it fails a condition that all of them need.
        """
        found, chain = self.terms, self.chain
        bounds = self._bounds()
        inner = {s: masks.plainly(self._moved(product(t.inner))) for s, t in found.sums.items()}
        needs = [masks.needed_by(inner[s]) for s, term in found.sums.items() if not term.weighted]
        inner = {s: _contracted(term) for s, term in inner.items()}
        needs += [[] for _ in found.others]
        self._lasting: dict[Stage, Stage] = {}
        self.maximum: Stage | None = None
        self._rescaled: list[Stage] = []
        weight = factor = tops = None
        if self.softmax is not None:
            if (mild := masks.mild_mask(self.softmax.plain)) is not None:
                self.schedule.notes.append(
                    f"The chain at {self._where} skips no tiles for its mask of {mild:g}, which "
                    "may leave a weight above 0; write -inf for what is hidden."
                )
            hiding = [*map(self._moved, self.softmax.hiding)]
            finite = (masks.Finite(*map(self._moved, mask)) for mask in self.softmax.finite)
            needs.append([*hiding, *finite])
        live = self._live([c for c in needs[0] if all(c in more for more in needs)] + bounds)
        if self.softmax is not None:
            plain = self._moved(self.softmax.plain)
            plain = masks.plainly(plain) if self.softmax.finite else plain
            shown = select(hiding + bounds, plain, constant(-math.inf, plain.dtype))
            (score,) = self._work("shown", [shown], masked=True)
            weight, factor, tops = self._running_softmax(score)
            self.maximum = self._stage("maximum", self.rows, [live(tops)], [self.step], ["max"])
            self.between.append(self.maximum)
            self._lasting[self.maximum] = self.maximum

        def term(old: Stage) -> Value:
            if weight is None or not found.sums[old].weighted:
                return _or_zero(bounds, inner[old])
            if not found.sums[old].inner:
                return weight
            safe = all(map(terms.is_small, found.sums[old].inner))
            whole = multiply(weight, inner[old])
            return whole if safe else _or_zero(bounds, whole)

        def lasting(old: Stage, new: Stage) -> None:
            if factor is not None and old in found.sums and found.sums[old].weighted:
                by = values.cast(factor, new.dtypes[0])
                new.values = [values.rescale(new.values[0], by, self.step)]
                self._rescaled.append(new)
            new.values, self._lasting[old] = [*map(live, new.values)], new

        for old in chain.statistics:
            if old in found.sums:
                parts, reducers = [term(old)], old.reducers if len(old.dtypes) == 1 else ("sum",)
            elif old in found.others:
                parts, reducers = [*map(self._moved, found.others[old])], old.reducers
                empty = REDUCERS[reducers[0]].identity([part.dtype for part in parts])
                parts = [
                    select(bounds, x, constant(e, x.dtype))
                    for x, e in zip(parts, empty, strict=True)
                ]
            else:
                continue
            new = self._stage(old.label, self.rows, parts, [self.column], reducers)
            self.between.append(new)
            lasting(old, new)
        rounded = {s: values.cast(term(s), f.of_rows.dtype) for s, f in chain.seconds.items()}
        if distinct := list(dict.fromkeys(rounded.values())):
            held = dict(zip(distinct, self._work("weights", distinct, weight is None), strict=True))
        for old, factors in chain.seconds.items():
            pair = [held[rounded[old]], self._moved(factors.streamed)]
            keeps = (*self.rows, self.padded[factors.axis])
            new = self._product("weighted", old, keeps, (*chain.laps, self.column), pair)
            self.seconds.append(new)
            lasting(old, new)

    def _bounds(self) -> list[Value]:
        """The conditions for a column to be one of the array, and of this part."""
        tests = [self.inside([self.column])]
        for part in self.part:
            span = ceildiv(extent_of(self.step), extent_of(part)) * self.tile[1]
            tests += [less(part * span - 1, self.column), less(self.column, part * span + span)]
        return [values.test(test) for test in tests if test is not TRUE]

    def _running_softmax(self, score: Value) -> tuple[Value, Value, Value]:
        """The weights of a step, the factor for the sums before it, and its own maximum."""
        steps = (*self.rows, self.step)
        tile = self._stage("tile_maximum", self.rows, [score], [self.column], ["max"])
        tile.keeps = steps
        tile.split(-1, self.tile[1])
        running = self._stage("running_maximum", steps, tile.read_all(), (), ["max"])
        running.running = self.step
        new, old = running.read_all()
        shift = _finite(new)
        correction = self._stage("correction", steps, [shift, self._weight(old, shift)])
        self.between += [tile, running, correction]
        shift, factor = correction.read_all()
        (weight,) = self._work("exponential", [self._weight(score, shift)])
        return weight, factor, tile.read_all()[0]

    def _weight(self, score: Value, shift: Value) -> Value:
        assert self.softmax is not None
        return self.softmax.weight(score, shift)

    def _live(self, needs: Sequence[masks.Need]) -> functools.partial[Value]:
        """A function that marks a term as live only in tiles where all `needs` may be met."""
        batch = (*self.batch, *self.chain.laps)
        summary = Summary(self.schedule, batch, self.row, self.column, self.tile)

        def tiles_with(conditions: Sequence[Value]) -> Range | None:
            by_index = masks.live_tiles(conditions, self.row, self.column, self.tile)
            return _overlap(by_index, summary.live_tiles(conditions) if self._summarise else None)

        ends = tiles_with([need for need in needs if isinstance(need, Value)])
        finite = [need for need in needs if isinstance(need, masks.Finite) and self._summarise]
        for doubt in filter(summary.can_find, dict.fromkeys(mask.doubt for mask in finite)):
            if shown := tiles_with([mask.condition for mask in finite if mask.doubt is doubt]):
                first, end = summary.doubted_tiles(doubt, self.inside(values.variables([doubt])))
                ends = _overlap(ends, (apply("min", shown[0], first), apply("max", shown[1], end)))
        self.launches_before = summary.launches
        return functools.partial(_within, ends=ends, axis=self.step)

    def _partial(self, old: Stage) -> Stage:
        """Stores what a part has found, without the padding."""
        stage, true = self._lasting[old], {new: axis for axis, new in self.padded.items()}
        keeps = [true.get(axis, axis) for axis in stage.keeps]
        arrays = [self.schedule.add_temporary(stage.label, keeps, dtype) for dtype in stage.dtypes]
        store, inside = self._stage(stage.label, stage.keeps, ()), self.inside(stage.keeps)
        store.writes = [
            values.write(value, array, stage.keeps, inside)
            for value, array in zip(stage.read_all(), arrays, strict=True)
        ]
        return store

    def _merge(self) -> None:
        """The parts merge as the tiles of one part do, but against their common maximum.

        Each element of an output merges the statistics of its row again, which spares a launch.
        """
        chain, true = self.chain, {new: axis for axis, new in self.padded.items()}
        stored = dict(zip(self._lasting.items(), self.outputs, strict=True))
        self._renaming, self.rows, maximum = {}, (*chain.batch, chain.row), self.maximum
        for output in chain.outputs:
            keeps = (*self.rows, *([chain.widths[output]] if output in chain.widths else ()))
            shift = top = None
            for (old, stage), store in stored.items():
                index = [true.get(axis, axis) for axis in stage.keeps]
                if not {*keeps, *self.part}.issuperset(index):
                    continue
                parts = [values.read(write.stage, 0, index) for write in store.writes]
                if shift is not None and top is not None and stage in self._rescaled:
                    parts = [multiply(parts[0], self._weight(top, shift))]
                merged = self._stage(stage.label, keeps, parts, self.part, stage.reducers)
                self._lasting[old] = merged
                self.merging.append(merged)
                if stage is maximum:
                    top, shift, self.maximum = parts[0], _finite(merged.read_all()[0]), merged
            self.merging += self._finish([output])
        for stage in self.merging:
            stage.run_later(1 + self.launches_before)

    def _finish(self, wanted: Sequence[Stage]) -> list[Stage]:
        """The outputs. Each result of the program is first put together from the new sums."""
        found, chain = self.terms, self.chain
        if self.softmax is not None and self.maximum is not None:
            top = self.softmax.scaled(self.maximum.read_all()[0])
            joint = [s for s in found.sums if s.reducers == ("max_sum_exp",)]
            self._known |= {(stage, 0): top for stage in (*found.maxima, *joint)}
        for old in (*chain.statistics, *chain.seconds):
            if old in found.derived:
                self._known[old, 0] = self._moved(found.derived[old])
            if old not in self._lasting:
                continue
            results = self._lasting[old].read_all()
            if old in found.sums:
                term = found.sums[old]
                outer, shown = ([*map(self._moved, part)] for part in (term.outer, term.shown))
                moved = terms.Term(outer=outer, shown=shown, masked=term.masked)
                total = values.cast(results[0], old.dtypes[-1])
                self._known[old, len(old.dtypes) - 1] = moved.finish(total)
            else:
                self._known |= {(old, part): value for part, value in enumerate(results)}
        outputs = []
        for old in wanted:
            width = [self._renaming.get(w, w) for w in [chain.widths.get(old)] if w is not None]
            outputs.append(stage := self._stage(old.label, (*self.rows, *width), ()))
            stage.writes = [self._moved(write, stage.domain) for write in chain.terms[old]]
        return outputs


def _contracted(term: Value) -> Value:
    """Makes one fma of `x * c - y` where c is a power of two, since that product is exact."""

    def change(node: Value) -> Value:
        if (args := operands(node, "sub")) and node.dtype is F32:
            rest, scale = scaling(args[0])
            if rest is not args[0] and math.frexp(scale)[0] == 0.5 and scale < 1:
                return apply("fma", rest, constant(scale, F32), apply("neg", args[1]))
        return node

    return values.rewrite([term], change)[0]


def _finite(maximum: Value) -> Value:
    """What scores are shifted by: the maximum, or 0 while nothing has been shown."""
    is_shown = apply("ne", maximum, constant(-math.inf, maximum.dtype))
    return apply("where", is_shown, maximum, constant(0, maximum.dtype))


def _or_zero(conditions: Sequence[Value], term: Value) -> Value:
    return select(conditions, term, constant(0, term.dtype))


def _overlap(a: Range | None, b: Range | None) -> Range | None:
    return (apply("max", b[0], a[0]), apply("min", b[1], a[1])) if a and b else a or b


def _within(term: Value, ends: Range | None, axis: Var) -> Value:
    return values.live(term, *ends, axis) if ends else term

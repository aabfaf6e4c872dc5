"""Stages that find the live tiles of masks that are data, in launches before the chain's own."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.dtypes import I32, I64
from fuser.dialects.index import ZERO, Expr, Var, const
from fuser.dialects.kernel.control import extent_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers.chain.masks import is_bound, is_scored, select
from fuser.passes.iterdomain.values import Value, apply, constant

MIN_STEPS = 8
"""With fewer tiles in a row, to find the live ones costs more than it spares."""
_MIRRORED = {"eq": "eq", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class Summary:
    """`row` and `column` span whole tiles. `launches` counts the launches that this has added."""

    def __init__(
        self, schedule: Schedule, batch: Sequence[Var], row: Var, column: Var, tile: tuple[int, int]
    ) -> None:
        self.schedule, self.batch, self.row, self.column = schedule, batch, row, column
        self.tile, self.launches = tile, 0
        self._steps = extent_of(column) // tile[1]
        self._down = schedule.axes.root(extent_of(row) // tile[0], "tile")
        self._inside = schedule.axes.root(const(tile[0]), "row")

    def live_tiles(self, conditions: Sequence[Value]) -> tuple[Value, Value] | None:
        """The range of tiles of columns in which some row of a tile may pass all conditions.

        It is given as its first tile and the one after its last, or as None if it would not pay.
        """
        cheap = filter(self._is_cheap, conditions)
        data = [condition for condition in cheap if not is_bound(condition, self.row, self.column)]
        if not data or self._steps.hi < MIN_STEPS:
            return None
        relaxed = [self._for_any_row(condition) for condition in data]
        needs_ranges = relaxed != data  # A launch of their own finds the ranges of the rows' data.
        self.launches = max(self.launches, 1 + needs_ranges)
        return self._tiles_with(relaxed, *[self.column // self.tile[1]] * 2)

    def can_find(self, doubt: Value) -> bool:
        """Whether a doubt needs no score and varies along one side at most, and rows are long."""
        sides = values.variables([doubt]) & {self.row, self.column}
        return len(sides) < 2 and not is_scored(doubt) and 2 * self._steps.hi >= MIN_STEPS

    def doubted_tiles(self, doubt: Value, inside: Expr) -> tuple[Value, Value]:
        """The range of tiles of columns in which `doubt` holds for some row and column."""
        self.launches = max(self.launches, 1)
        conditions, step = [doubt, values.test(inside)], self.column // self.tile[1]
        if self.column in values.variables([doubt]):
            return self._tiles_with(conditions, step, step)
        return self._tiles_with(conditions, ZERO, self._steps - 1)

    def _tiles_with(
        self, conditions: Sequence[Value], least: Expr, greatest: Expr
    ) -> tuple[Value, Value]:
        """The range of tiles that spans `least` to `greatest`, wherever all conditions hold."""
        terms = [
            select(conditions, values.cast(values.index(step), I32), constant(none, I32))
            for step, none in ((least, self._steps.hi), (greatest, -1))
        ]
        extremes = self._extremes("live", terms, self.row // self.tile[0])
        first, last = (values.cast(x, I64) for x in extremes)
        return first, apply("add", last, constant(1, I64))

    def _is_cheap(self, condition: Value) -> bool:
        """Whether it needs no score, and is evaluated far less often here than in the chain."""
        used = values.variables([condition])
        shared = self.row not in used or not used.issuperset(self.batch)
        return self.column in used and shared and not is_scored(condition)

    def _for_any_row(self, condition: Value) -> Value:
        """A condition that holds wherever `condition` does for some row of a tile.

        To compare a row's integer with a column's, as with document ids, the least and the greatest
        integer among the rows are enough.
        """
        name, args = condition.detail, condition.args
        if condition.op != "apply" or name not in _MIRRORED or args[0].dtype.kind not in "iu":
            return condition
        if self.row in values.variables(args[1:]):
            name, args = _MIRRORED[name], args[::-1]
        left, right = (values.variables([arg]) for arg in args)
        if self.row not in left or self.column in left or self.row in right:
            return condition
        low, high = self._extremes("range", [args[0]] * 2, self._down)
        if name == "eq":
            return apply("and", apply("le", low, args[1]), apply("ge", high, args[1]))
        return apply(name, low if name in ("lt", "le") else high, args[1])

    def _extremes(self, label: str, terms: Sequence[Value], tile: Expr) -> list[Value]:
        """The least of the first term and the greatest of the second in a tile, read at `tile`."""
        at = {self.row: self._down * self.tile[0] + self._inside}
        terms = values.rewrite(terms, lambda node: values.substituted(node, at))
        used = values.variables(terms)
        keeps = [axis for axis in self.batch if axis in used]
        tiled = [self._down] * (self._down in used)
        summed = [axis for axis in (self._inside, self.column) if axis in used]
        summed = summed or [self._inside]  # A reduction needs an axis, even if all terms are equal.
        found = []
        for term, reducer in zip(terms, ("min", "max"), strict=True):
            stage = self.schedule.add_stage(f"{label}_{reducer}", [*keeps, *tiled, *summed], [term])
            stage.keeps, stage.reducers = (*keeps, *tiled), (reducer,)
            found.append(values.read(stage.set_memory("global"), 0, [*keeps, *[tile] * len(tiled)]))
        return found

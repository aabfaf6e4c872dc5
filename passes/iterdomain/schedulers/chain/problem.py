"""Reads a fusion as a chain: products, work on their results, and reductions along one axis.

In attention the *scores* are the first product, the *rows* are the queries, the *streamed* axis
runs over the keys, and the values come in by a *second* product.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fuser.dialects.dtypes import BF16, F16, F32, F64, I8, I32, DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import ONE, Expr, Var, bounded, estimate, unflatten
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Schedule, Stage
from fuser.passes.iterdomain.values import Value

ENOUGH_ROWS = 128
"""With fewer, all axes along which the streamed operands repeat are packed into the rows."""
LONG_WALK = 128
"""With so many columns, a walk is long enough to be a lap of its own."""
OPERAND_TYPES = {F32: (F16, BF16, F32), F64: (F64,), I32: (I8,)}
"""For each type that a product may sum in, the types that it may multiply."""
Place = tuple[Stage, Var]
"""An axis of one stage. Axes that correspond are all known by one of their places."""


class NoChain(ScheduleError):
    """Says why a fusion is not a chain."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise NoChain(f"products form a chain only if {rule}")


@dataclass
class Factors:
    """The operand of a product that runs along the rows, and the one along the streamed axis.

    `axis` is the one that the product has beyond those: a first product's K, a second's columns.
    """

    of_rows: Value
    streamed: Value
    axis: Var

    @property
    def dtype(self) -> DType:
        return self.streamed.dtype


class Chain:
    """All stages of a fusion, in terms of the same `batch` axes, `row` and streamed `column`.

    In `terms`, a read of a stage has no index: it is at the reader's own place. `widths` has the
    further axis of the second products and of the outputs that follow from them. If the scores are
    only multiplied, the products may also sum over an axis such as the heads of a group. `laps`
    then has that axis, and the columns are walked once for each place on it.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, stages = schedule, schedule.stages
        firsts = [s for s in schedule.reductions if not s.producers]
        later = [s for s in schedule.reductions if s.producers]
        self.outputs = [s for s in stages if not s.reducers]
        require(firsts and later, "a product's result is reduced or multiplied again")
        self._classes = _classes(stages)
        scores, streamed = self._of(firsts[0], firsts[0].keeps), self._summed(later[0])
        alike = all(self._of(s, s.keeps).keys() == scores.keys() for s in firsts)
        require(alike, "they have one shape")
        kept = {c: axis for c, axis in scores.items() if c not in streamed}
        for stage in later:
            along = self._summed(stage).keys() == streamed.keys() <= scores.keys()
            require(along and streamed, "all that follows the first reduces along the same axis")
        for stage in (*later, *self.outputs):
            has_rows = kept.keys() <= self._of(stage, stage.keeps).keys()
            require(has_rows, "each result keeps the rows")
        for stage in self.outputs:
            inside = streamed.keys().isdisjoint(self._of(stage, stage.domain))
            require(inside and not stage.values, "the result of the first is not needed outside")
        sources = {read.stage for stage in stages for read in stage.reads}
        in_place = any(write.stage in sources for stage in stages for write in stage.writes)
        require(not in_place, "no argument is updated in place")

        self._places: dict[Place, Expr] = {}
        self._binds: dict[tuple[Value, int, int], Var] = {}
        columns = {c: scores[c] for c in scores if c in streamed}
        outer, *inner = columns
        is_long = estimate(size_of([columns[c] for c in inner])) >= LONG_WALK
        in_laps = is_long and all(self._of(s, s.keeps).keys() > kept.keys() for s in later)
        self.laps = (self._join({outer: columns.pop(outer)}, "lap"),) if in_laps else ()
        self.column = self._join(columns, "key")
        rows = self._rows(kept, columns, scores, [*firsts, *later])
        self.row = self._join(rows, "row")
        self.batch = tuple(self._join({c: a}, "batch") for c, a in kept.items() if c not in rows)
        self.widths: dict[Stage, Var] = {}
        joined: dict[frozenset[Place], Var] = {}
        for stage in (*later, *self.outputs):
            if more := {c: a for c, a in self._of(stage, stage.keeps).items() if c not in kept}:
                if (key := frozenset(more)) not in joined:
                    require(stage.reducers, "each result is as wide as a product")
                    joined[key] = self._join(more, "feature")
                self.widths[stage] = joined[key]
        depths = {stage: self._join(self._summed(stage), "depth") for stage in firsts}
        self.terms = {stage: self._translated(stage) for stage in stages}
        self.firsts = {stage: self._factors(stage, depths[stage]) for stage in firsts}
        self.seconds = {s: self._factors(s, self.widths[s]) for s in later if s in self.widths}
        floats = all(factors.dtype.kind == "f" for factors in self.seconds.values())
        require(floats, "the second multiplies floats")
        self.statistics = [stage for stage in later if stage not in self.widths]
        is_last = all(self.seconds.keys().isdisjoint(stage.producers) for stage in later)
        require(is_last, "there are two in a row at most")

    def uses(self, value: Value) -> set[Var]:
        """The axes along which a value of `terms` varies."""
        found = values.variables([value])
        for node in values.postorder([value]):
            if node.op == "read" and node.stage.array is None:
                found.add(self.row)
                found.update([self.column] * (not node.stage.producers))
        return found

    def _of(self, stage: Stage, axes: Iterable[Var]) -> dict[Place, Var]:
        """Some axes of a stage, by the places that they are known by, less those of extent 1."""
        return {self._classes[stage, axis]: axis for axis in axes if axis.extent is not ONE}

    def _summed(self, stage: Stage) -> dict[Place, Var]:
        return self._of(stage, [axis for axis in stage.domain if axis not in stage.keeps])

    def _rows(
        self,
        kept: Mapping[Place, Var],
        streamed: Mapping[Place, Var],
        scores: Mapping[Place, Var],
        stages: Sequence[Stage],
    ) -> dict[Place, Var]:
        """The kept axes along which no product's streamed operand varies."""
        free = dict(kept)
        for stage in stages:
            own = self._of(stage, stage.domain)
            is_product = own.keys() > scores.keys()
            for operand in stage.values[0].args if is_product else ():
                reads = [node for node in values.postorder([operand]) if node.op == "read"]
                used = self._of(stage, values.variables([operand]).intersection(stage.domain))
                if all(r.stage.array for r in reads) and not used.keys().isdisjoint(streamed):
                    free = {c: axis for c, axis in free.items() if c not in used}
        lengths = {c: estimate(extent_of(axis)) for c, axis in free.items()}
        longest = max(reversed(free), key=lengths.__getitem__, default=None)
        return {longest: free[longest]} if longest and lengths[longest] >= ENOUGH_ROWS else free

    def _join(self, parts: Mapping[Place, Var], name: str) -> Var:
        """A new axis that walks several as one."""
        axis = self.schedule.axes.root(size_of(parts.values()), name)
        digits = unflatten(axis if axis.hi else axis * 0, [extent_of(a) for a in parts.values()])
        self._places.update(zip(parts, digits, strict=True))
        return axis

    def _translated(self, stage: Stage) -> list[Value]:
        at = {a: self._places.get(self._classes[stage, a], a * 0) for a in stage.domain}

        def change(node: Value) -> Value:
            # Equal data gets one variable, so that equal values are one node.
            if node.op == "bind":
                old, key = node.detail, (node.args[0], node.detail.lo, node.detail.hi)
                if key not in self._binds:
                    self._binds[key] = bounded(self.schedule.axes.names.fresh("g"), old.lo, old.hi)
                at[old] = self._binds[key]
                return node.with_(detail=at[old])
            if node.op == "read" and node.stage.array is None:
                return node.with_(index=())
            return values.substituted(node, at)

        return values.rewrite([*stage.values, *stage.writes], change)

    def _factors(self, stage: Stage, axis: Var) -> Factors:
        term = self.terms[stage][0]
        require(stage.reducers == ("sum",) and term.detail == "mul", "each of them sums products")
        pair = [arg.args[0] if arg.op == "cast" else arg for arg in term.args]
        types = OPERAND_TYPES.get(term.dtype, ())
        if pair[0].dtype is not pair[1].dtype or pair[0].dtype not in types:
            pair = list(term.args)
        require(pair[0].dtype in types, "they multiply floats or int8")
        is_first = not stage.producers
        a, b = sorted(pair, key=lambda x: (self.column if is_first else axis) in self.uses(x))
        apart = (self.column if is_first else axis) not in self.uses(a)
        loaded = all(node.stage.array for node in values.postorder([b]) if node.op == "read")
        require(apart and loaded and self.row not in self.uses(b), "each is a matrix product")
        return Factors(a, b, axis)


def _classes(stages: Sequence[Stage]) -> dict[Place, Place]:
    """One name for all axes that reads between stages pass through."""
    groups = {(stage, axis): [(stage, axis)] for stage in stages for axis in stage.domain}
    for stage in stages:
        for read in (read for read in stage.reads if read.stage.array is None):
            for axis, at in zip(read.stage.keeps, read.index, strict=True):
                if axis.extent is ONE:
                    continue
                plain = isinstance(at, Var) and at in stage.domain and at.extent is axis.extent
                require(plain and read.mask.lo, "their results are used whole, element by element")
                assert isinstance(at, Var)
                first, second = groups[read.stage, axis], groups[stage, at]
                if first is not second:
                    first += second
                    groups.update(dict.fromkeys(second, first))
    distinct = all(len({stage for stage, _ in group}) == len(group) for group in groups.values())
    require(distinct, "each element of a result is used at one place")
    return {place: group[0] for place, group in groups.items()}

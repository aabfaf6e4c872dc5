"""Finds the tensor map, and the boxes, with which TMA does what a nest of scalar copies does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Var,
    all_of,
    ceildiv,
    conjuncts,
    divides,
    estimate,
    expr,
    is_size,
    less,
    maximum,
    minimum,
    substitute,
    total,
)
from fuser.dialects.kernel.control import ForOp, IfOp
from fuser.dialects.kernel.hopper import CHUNK, FAR, LINE, MAX_BOX, TensorMapOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, StoreOp, alloc_of
from fuser.dialects.op import Op, set_name, walk
from fuser.dialects.types import array_of
from fuser.passes.kernel.common.points import Points, Table, are_fixed, separate, zeros


@dataclass
class _Axis:
    """An axis of the array as TMA sees it, and the coordinate of an element along it."""

    extent: Expr
    stride: Expr
    coordinate: Expr


@dataclass(frozen=True)
class Box:
    coordinates: tuple[Expr, ...]
    index: Expr


def _is_implied(part: Expr, coordinate: Expr, extent: Expr) -> bool:
    """Whether `part` tests the number of a tile, and so holds wherever `coordinate < extent`."""
    if part.op != "lt":
        return False
    excess = part.args[0]  # Where `part` fails this is not negative.
    scales = {dict(coordinate.terms).get(term, 0) // c for term, c in excess.terms if term.vars}
    return any(less(extent - 1, coordinate - excess * s) is TRUE for s in scales if s > 0)


class Copy:
    """The nest `root`, which moves one element for each value of `covered` to or from an argument.

    `far` is its access to the argument, and `near` that to shared memory. TMA checks the bounds of
    the array itself. Of the nest's other conditions, `filter` picks the elements of a tile that are
    moved, and `guard` says whether the tile is moved at all.
    """

    def __init__(self, store: StoreOp, root: Op, threads: Sequence[Var]) -> None:
        self.store, self.root, self._threads = store, root, threads
        load = store.value.owner
        inside = walk(root, Op)
        rest = [op for op in inside if not isinstance(op, ForOp | IfOp)]
        if not isinstance(load, LoadOp) or rest != [load, store]:
            self.refuse("it is a plain copy, in loops of its own")
        self.load = load
        self.loads = array_of(store.buffer).memory == "shared"
        self.far: LoadOp | StoreOp = load if self.loads else store
        self.near: LoadOp | StoreOp = store if self.loads else load
        alloc = alloc_of(self.near.buffer)
        if alloc is None or alloc.array.memory != "shared" or alloc_of(self.far.buffer):
            self.refuse("it goes between an argument and shared memory")
        self.alloc: AllocOp = alloc
        used = self.far.index.vars | self.near.index.vars
        loops = [op.var for op in inside if isinstance(op, ForOp)]
        self.covered = [*loops, *(v for v in threads if v in used)]
        # A thread index that no element depends on only picks an owner, and TMA has its own.
        idle = zeros([v for v in threads if v not in used])
        tests = (op.condition for op in inside if isinstance(op, IfOp))
        self.conditions = substitute(all_of(tests), idle)
        if not are_fixed(self.covered):
            self.refuse("its tile has a constant size")
        self.offset: Expr = ZERO
        self.back: Expr = ZERO
        self._checked: list[Expr] = []
        self.axes = self._axes()
        self.filter: Expr = TRUE
        self.guard: Expr = TRUE
        self._absorb_conditions()

    def refuse(self, rule: str) -> NoReturn:
        raise ScheduleError(f"TMA can move a stage only if {rule}", self.store.where)

    @property
    def variables(self) -> frozenset[Var]:
        """All that the nest uses in its indices and conditions."""
        return (
            self.far.index.vars | self.near.index.vars | self.conditions.vars | self.load.mask.vars
        )

    def depends_on(self, v: Var) -> bool:
        return any(v in e.vars for e in (self.near.index, *(a.coordinate for a in self.axes)))

    def _separate(self, e: Expr) -> tuple[Expr, Expr] | None:
        return separate(e, zeros(self.covered), self.covered)

    def _axes(self) -> list[_Axis]:
        """The view's axes from the slowest in memory on."""
        store = self.store
        given = list(map(_Axis, store.shape, store.strides, store.coordinates))
        real = [a for a in given if a.stride is not ZERO and a.extent is not ONE]
        rest = self.far.index - total(axis.coordinate * axis.stride for axis in given)
        for axis in given:  # A tile may reach past an axis of extent 1, whose stride is then free.
            if axis.extent is ONE and not axis.coordinate.vars.isdisjoint(self.covered):
                real.append(_Axis(ONE, expr(CHUNK), axis.coordinate))
        self.offset = total(term * c for term, c in rest.terms if is_size(term))
        rest -= self.offset
        rest += self._end_where_data_says(real)
        if rest is not ZERO:  # Such as the start of a gathered row.
            if rest.lo < 0 or not rest.vars.isdisjoint(self.covered):
                self.refuse(f"strides describe its tile, and they do not describe `{rest}`")
            real.append(
                _Axis(expr(rest.hi // rest.divisor + 1), expr(rest.divisor), rest // rest.divisor)
            )
        # An axis of extent 1 goes first, or it might part two axes that have to merge.
        axes = sorted(
            real, key=lambda a: (a.stride is ONE, a.extent is not ONE, -estimate(a.stride))
        )
        if not axes or axes[-1].stride is not ONE:
            self.refuse(f"it has an axis of stride 1; its strides are {list(store.strides)}")
        while len(axes) > 1 and self._spans_rows(row := axes[-1], outer := axes[-2]):
            coordinate = outer.coordinate * row.extent + row.coordinate
            self._checked.append(less(outer.coordinate, outer.extent))
            axes[-2:] = [_Axis(outer.extent * row.extent, ONE, coordinate)]
        return axes

    def _spans_rows(self, row: _Axis, outer: _Axis) -> bool:
        """Whether a box must span several rows as one, and can, since no gap lies between them.

        It must if a row is too short for TMA, or if the tiles are cut from the merged rows.
        """
        least = max(CHUNK, self.alloc.swizzle) // self.alloc.array.dtype.size
        inside = row.coordinate.lo >= 0 and less(row.coordinate, row.extent) is TRUE
        must = row.extent.hi < least or self._separate(row.coordinate) is None
        return must and outer.stride is row.extent and inside

    def _end_where_data_says(self, axes: Sequence[_Axis]) -> Expr:
        """Makes TMA check a condition `coordinate < end`, for an end that only the kernel knows.

        The axis is made `FAR` long, and slid until its own end lies there: the map starts that much
        earlier, and what this returns, which is `end` strides, is left for an extra axis to add.
        """
        parts = conjuncts(all_of([self.conditions, self.load.mask]))
        ends = {v for part in parts for v in part.vars if v.extent is None and v.hint is None}
        for axis, end in itertools.product(axes, ends):
            spanned = not axis.coordinate.vars.isdisjoint(self.covered) and axis.stride is not ONE
            if spanned and end.lo >= 0 and less(axis.coordinate, end) in parts:
                self._checked += [less(axis.coordinate, last) for last in (end, axis.extent)]
                nearer = minimum(end, axis.extent)
                axis.coordinate += FAR - nearer
                axis.extent, self.back = expr(FAR), axis.stride
                return nearer * axis.stride
        return ZERO

    def _absorb_conditions(self) -> None:
        for part in conjuncts(self.conditions):
            if part.vars.isdisjoint(self.covered):
                self.guard = all_of([self.guard, part])
            elif part.vars.issubset(self._threads):
                # Surplus threads have no place in the buffer, whatever the array's bounds are.
                self.filter = all_of([self.filter, part])
            elif self._is_bound(part, narrow=not self.loads):
                pass
            elif part.vars.issubset(self.covered):
                self.filter = all_of([self.filter, part])
            elif not self.loads:  # To load more than was asked for does no harm.
                self.refuse(f"its guards are bounds of the array, and `{part}` is not")
        if not self.loads and self.load.mask is not TRUE:
            self.refuse("it stores no padding")
        unchecked = [part for part in conjuncts(self.load.mask) if not self._is_bound(part, True)]
        for part in unchecked:
            if part.vars.issubset(self.covered) and self._holds_throughout(part):
                continue
            is_mixed = part.vars - {*self.covered} and part.vars & {*self.covered}
            if part.op != "lt" or is_mixed:
                self.refuse(f"its zeros lie past bounds of the array, and `{part}` is not one")
            # A whole box of zeros: where the mask fails, move it past the end of the array.
            fails, outer = maximum(minimum(part.args[0] + 1, 1), 0), self.axes[0]
            beyond = ceildiv(outer.extent - min(outer.coordinate.lo, 0), CHUNK) * CHUNK
            outer.coordinate += fails * beyond

    def _holds_throughout(self, part: Expr) -> bool:
        points = Points(self.covered)
        return bool((points.table(part) >= points.table(self.filter)).all())

    def _is_bound(self, part: Expr, narrow: bool) -> bool:
        """Whether TMA checks `part` anyway; if `narrow`, once an axis is cut short for that."""
        if part in self._checked:
            return True
        for axis in self.axes:
            c = axis.coordinate
            inside = all_of([less(-1, c), less(c, axis.extent)])
            if all_of([inside, part]) is inside or _is_implied(part, c, axis.extent):
                return True
        for axis in self.axes if narrow and part.op == "lt" else ():
            c, coefficients = axis.coordinate, dict(axis.coordinate.terms)
            for term, coefficient in part.args[0].terms:
                scale = coefficients.get(term, 0) // coefficient if not is_size(term) else 0
                edge = (c // abs(scale) - part.args[0] * (1 if scale > 0 else -1)) if scale else c
                if scale > 0 and is_size(edge) and less(c, edge * scale) is part:
                    axis.extent = minimum(axis.extent, edge * scale)
                    return True
                start = (edge + 1) * -scale
                if scale < 0 and is_size(start) and less(start - 1, c) is part:
                    axis.coordinate, axis.extent = c - start, axis.extent - start
                    self.offset += start * axis.stride
                    return True
        return False

    def boxes(self, shares: int = 1) -> tuple[TensorMapOp, list[Box]]:
        """The map, and the boxes that tile the copy: if it can be, a multiple of `shares`."""
        points = Points(self.covered)
        bases, tables = [], []
        for e in (self.near.index, *(axis.coordinate for axis in self.axes)):
            parts = self._separate(e)
            if parts is None:
                self.refuse(f"every tile has the same shape, and that of `{e}` varies")
            bases.append(parts[0])
            tables.append(points.table(parts[1]))
        elements = np.stack(tables, axis=1)[points.table(self.filter) != 0]
        elements = elements[np.argsort(elements[:, 0], kind="stable")]
        elements = elements[np.r_[True, np.diff(elements, axis=0).any(axis=1)]]
        sides, corners = self._tile(elements, shares)
        order = [*(a for a in range(len(self.axes)) if a not in sides), *reversed(sides)]
        described = TensorMapOp(
            self.far.buffer,
            [self.axes[a].extent for a in order],
            [self.axes[a].stride for a in order],
            [sides.get(a, 1) for a in order],
            self.alloc.swizzle,
            self.offset,
            self.back,
        )
        set_name(described.result, f"{self.far.buffer.name_hint or 'tensor'}_map")
        if flaw := described.flaw():
            raise ScheduleError(f"TMA cannot move this stage: {flaw}", self.store.where)
        boxes = [
            Box(tuple(bases[a + 1] + int(at[a + 1]) for a in order), bases[0] + int(at[0]))
            for at in corners
        ]
        size = self.alloc.array.dtype.size
        if not self.loads and not divides(CHUNK, described.shape[-1] * size):
            self.refuse(f"the rows that it stores end at a multiple of {CHUNK} bytes")
        for box in boxes:
            if not divides(self.alignment, box.index * size):
                self.refuse(f"boxes of {list(described.box)} lie {self.alignment} bytes apart")
            if not divides(CHUNK, box.coordinates[-1] * size):
                self.refuse(
                    f"rows start at multiples of {CHUNK} bytes, not `{box.coordinates[-1]}`"
                )
            if not self.loads and any(less(-1, c) is not TRUE for c in box.coordinates):
                self.refuse("no tile that it stores starts before the array")
        return described, boxes

    @property
    def alignment(self) -> int:
        """The bytes that must divide the shared address of a box."""
        return max(LINE, 8 * self.alloc.swizzle)

    def _tile(self, elements: Table, shares: int) -> tuple[dict[int, int], Table]:
        """Grows a box, innermost axis first. Rows of `elements` are (index, *coordinates), sorted.

        Returns the box's side along each axis that it spans, and the first element of each box.
        """
        size = self.alloc.array.dtype.size
        sides: dict[int, int] = {}
        axis, volume = len(self.axes) - 1, 1
        while axis not in sides:
            step = np.zeros(elements.shape[1], np.int64)
            step[0], step[axis + 1] = volume, 1
            breaks = np.flatnonzero((np.diff(elements, axis=0) != step).any(axis=1)) + 1
            run = int(np.gcd.reduce([*breaks, len(elements)]))
            most = self.alloc.swizzle // size if self.alloc.swizzle and not sides else MAX_BOX
            fitting = [side for side in range(min(run, most), 0, -1) if run % side == 0]
            aligned = [side for side in fitting if side * volume * size % self.alignment == 0]
            shared = [side for side in aligned if len(elements) // side % shares == 0]
            whole = fitting[0] == len(elements) and shares == 1
            swizzled_row = self.alloc.swizzle and not sides
            sides[axis] = (fitting if whole or swizzled_row else shared or fitting)[0]
            elements, volume = elements[:: sides[axis]], volume * sides[axis]
            if len(elements) > 1:
                axis = int(np.argmax(elements[1, 1:] != elements[0, 1:]))
        return sides, elements

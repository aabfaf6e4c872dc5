"""Applies schedule primitives to axes, rather than to their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fuser.dialects.index import ONE, ZERO, Expr, Var, const

if TYPE_CHECKING:
    from fuser.passes.iterdomain.stage import Stage

Axis = Var | None
"""None stands for an axis that would have extent 1."""
Bound = tuple[Axis, str]
"""An axis, and how its loop is run."""


class Loops:
    """Transforms a stage, but leaves out the splits that would give an axis of extent 1."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def position(self, axis: Var) -> int:
        return [loop.axis for loop in self.stage.loops].index(axis)

    def _put_first(self, axes: Sequence[Var]) -> None:
        first = [self.position(axis) for axis in axes]
        others = [at for at in range(len(self.stage.loops)) if at not in first]
        self.stage.reorder([*first, *others])

    def merge(self, axes: Sequence[Axis]) -> Axis:
        present = [axis for axis in axes if axis is not None]
        self._put_first(present)
        for _ in present[1:]:
            self.stage.merge(0)
        return self.stage.loops[0].axis if present else None

    def split(
        self, axis: Axis, factor: int, shift: Expr = ZERO, always: bool = False
    ) -> tuple[Axis, Axis]:
        """The outer and the inner part. Unless `always`, nothing is split off that has extent 1."""
        if axis is None or (not always and (factor == 1 or axis.extent is ONE)):
            return axis, None
        if not always and axis.extent is const(factor) and shift is ZERO:
            return None, axis
        at = self.position(axis)
        outer, inner = self.stage.split(at, factor, shift=shift).loops[at : at + 2]
        return outer.axis, inner.axis

    def arrange(self, *loops: Bound) -> None:
        """Puts the axes in this order, each with its kind."""
        present = [(axis, kind) for axis, kind in loops if axis is not None]
        self._put_first([axis for axis, _ in present])
        for at, (_, kind) in enumerate(present):
            self.stage.parallelize(at, kind)


class Tiles(Loops):
    """Every cut is made, also where a part has extent 1, so that all stages get the same axes."""

    @property
    def axes(self) -> list[Var]:
        return [loop.axis for loop in self.stage.loops]

    def cut(self, axis: Var, *factors: int, inner: bool = True) -> list[Var]:
        """The parts of `axis`, outermost first. `factors` are the extents of all but the first."""
        at = self.position(axis)
        for factor in reversed(factors):
            self.stage.split(at, factor, inner)
        return self.axes[at : at + len(factors) + 1]

    def join(self, *axes: Var) -> Var:
        self.merge(axes)
        return self.axes[0]

    def put_last(self, *axes: Var) -> Stage:
        others = [axis for axis in self.axes if axis not in axes]
        return self.stage.reorder([*map(self.position, (*others, *axes))])

    def nest(self, shared: Sequence[Bound], own: Sequence[Bound]) -> None:
        """Puts the loops `shared` first and `own` next, and inlines the stage in the former.

        Loops over axes that the stage does not have are left out.
        """
        self.arrange(*(loop for loop in (*shared, *own) if loop[0] in self.axes))
        self.stage.inline(sum(axis in self.axes for axis, _ in shared))

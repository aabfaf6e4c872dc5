"""Applies schedule primitives to axes, rather than to their positions."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.index import ONE, ZERO, Expr, Var, const
from fuser.passes.iterdomain.stage import Stage

Axis = Var | None
"""None stands for an axis that would have extent 1."""


class Loops:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def position(self, axis: Var) -> int:
        return [loop.axis for loop in self.stage.loops].index(axis)

    def _put_first(self, axes: Sequence[Var]) -> None:
        first = [self.position(axis) for axis in axes]
        self.stage.reorder(
            [*first, *(at for at in range(len(self.stage.loops)) if at not in first)]
        )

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

    def arrange(self, *loops: tuple[Axis, str]) -> None:
        """Puts the axes in this order, each with its kind."""
        present = [(axis, kind) for axis, kind in loops if axis is not None]
        self._put_first([axis for axis, _ in present])
        for at, (_, kind) in enumerate(present):
            self.stage.parallelize(at, kind)

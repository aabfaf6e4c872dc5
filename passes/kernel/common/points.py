"""The proof by enumeration that some loops and threads do what one instruction does.

An index is separated, by algebra, into a base that is fixed for one instruction and an offset that
depends only on the variables that the instruction covers. Those have few values, so the offset is
computed for all of them and compared with the instruction's own pattern.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.dialects.index import ZERO, Const, Expr, Var, evaluate, substitute, unflatten
from fuser.dialects.kernel.control import Launch, extent_of
from fuser.dialects.kernel.sync import NAMED_BARRIERS, BarrierOp
from fuser.dialects.target import WARP

Table = NDArray[np.int64]


def as_thread(launch: Launch, thread: Expr) -> dict[Var, Expr]:
    """The thread indices of the thread with this number."""
    tids = launch.tids[::-1]
    return dict(zip(tids, unflatten(thread, [extent_of(v) for v in tids]), strict=True))


def slab_barrier(launch: Launch) -> BarrierOp | None:
    """A named barrier for each *slab*: the threads that agree in the block's last dimension.

    There is none unless a slab is whole warps, and there are enough names besides the block's own.
    """
    slab = next((tid for tid in launch.tids[:0:-1] if tid.hi), None)
    if slab is None or (count := slab.hi + 1) >= NAMED_BARRIERS or launch.threads // count % WARP:
        return None
    return BarrierOp(id=slab + 1, threads=launch.threads // count)


def separate(
    e: Expr, first: Mapping[Var, Expr], covered: Collection[Var]
) -> tuple[Expr, Expr] | None:
    """`e` as its value at the point `first` plus an offset in `covered` alone, if it is that."""
    base = substitute(e, first)
    offset = e - base
    return (base, offset) if offset.vars.issubset(covered) else None


def zeros(variables: Collection[Var]) -> dict[Var, Expr]:
    return dict.fromkeys(variables, ZERO)


def are_fixed(variables: Collection[Var]) -> bool:
    """Whether each has a constant extent, so that their values can be enumerated."""
    return all(isinstance(v.extent, Const) for v in variables)


def digit_sum(offsets: Table) -> Callable[[Expr], Expr] | None:
    """A formula for `offsets[i]`, if each binary digit of i adds a fixed amount."""
    runs: list[list[int]] = []  # Digits that count as one: their lowest place, weight and range.
    for place in (1 << bit for bit in range((len(offsets) - 1).bit_length())):
        if runs and offsets[place] == runs[-1][1] * runs[-1][2]:
            runs[-1][2] *= 2
        else:
            runs.append([place, int(offsets[place]), 2])

    def formula(i: Any) -> Any:
        return sum((i // place % count * weight for place, weight, count in runs), i * 0)

    return formula if (formula(np.arange(len(offsets))) == offsets).all() else None


class Points:
    """All values of some variables. Each group is an axis of a table, its last one fastest."""

    def __init__(self, *groups: Sequence[Var]) -> None:
        self.values: dict[str, Table] = {}
        sizes = [[v.hi + 1 for v in group] for group in groups]
        self.shape = tuple(int(np.prod(extents)) for extents in sizes)
        self.axes = np.ogrid[tuple(slice(size) for size in self.shape)]
        for group, extents, axis in zip(groups, sizes, self.axes, strict=True):
            if group:
                indices = np.unravel_index(axis.ravel(), extents)
                for v, index in zip(group, indices, strict=True):
                    self.values[v.name] = index.reshape(axis.shape)

    def table(self, e: Expr) -> Table:
        return np.broadcast_to(np.asarray(evaluate(e, self.values), np.int64), self.shape)

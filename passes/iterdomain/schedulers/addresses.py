"""How a read or write of an argument steps through memory, and whether TMA can follow it."""

from __future__ import annotations

from collections.abc import Collection

from fuser.dialects.index import (
    ONE,
    Expr,
    Var,
    conjuncts,
    divides,
    estimate,
    is_size,
    less,
    stride_of,
)
from fuser.dialects.kernel.control import size_of
from fuser.dialects.kernel.hopper import CHUNK, MAX_BOX_RANK
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.values import Value

Run = tuple[Var, ...]
"""Axes that are walked as one, outermost first. A view may have cut M, N or K into several."""


def size(run: Run) -> int:
    return estimate(size_of(run))


def stride_along(access: Value, run: Run) -> Expr | None:
    """The step of an access from each point of `run` to the next, if that is even."""
    if access.source is None or access.source.array is None:
        return None
    offset = access.source.array.offset(access.index)
    steps = [stride_of(offset, axis) for axis in run]
    last = steps[-1]
    if last is None or not is_size(last):
        return None
    return last if all(s is last * size_of(run[at + 1 :]) for at, s in enumerate(steps)) else None


def alignment(access: Value, inner: Run) -> int:
    """The bytes, up to 16, that divide the address of each row along `inner`; 0 without rows."""
    array = access.source.array if access.source else None
    if array is None or stride_along(access, inner) is not ONE:
        return 0
    along = sum(axis * size_of(inner[at + 1 :]) for at, axis in enumerate(inner))
    start = (array.offset(access.index) - along) * array.dtype.size
    return next(n for n in (16, 8, 4, 2, 1) if n <= array.align and divides(n, start))


def end_along(access: Value, axis: Var) -> Value | None:
    """If the mask of an access says `axis < end` for an end that is data, the bind of that end."""
    parts = conjuncts(access.mask)
    return next((end for end in access.binds if less(axis, end.detail) in parts), None)


def tma_can_address(access: Value, inner: Run, others: Collection[Run]) -> bool:
    """Whether a tensor map describes the access, with boxes that span `inner` and `others`.

    Data may say where a box starts, and where the array ends along one of `others`.
    """
    if access.source is None or access.source.array is None:
        return False
    spanned = {axis for run in (inner, *others) for axis in run}
    used = {v for e in access.index for v in e.vars}
    axes = [v for v in used if v.extent is not None and v.hi]
    steps = [stride_along(access, run) for run in (*others, *((axis,) for axis in axes))]
    ends = [less(run[0], end.detail) for run in others if (end := end_along(access, run[0]))]
    return (
        all(part in ends for part in conjuncts(access.mask))
        and spanned.isdisjoint(values.variables(access.binds))
        and not (access.op == "write" and access.detail)
        and alignment(access, inner) == CHUNK
        and len(axes) + bool(access.binds) <= MAX_BOX_RANK
        and all(step is not None and step.lo > 0 for step in steps)
        and all(size_of(run) is not ONE for run in (inner, *others))
    )

"""Gives the unscheduled stages of a fusion axes that correspond to each other.

After a reshape, one stage may see an axis of 12 where another sees 3 by 4. `refine_axes` cuts the
12 in two as well. `unify_axes` then gives matching axes one name, so that a transform of one stage
can be repeated on the others.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fuser.dialects.index import ONE, Expr, Var, const, divides, is_size, less, loop_var, stride_of
from fuser.dialects.kernel.control import extent_of, size_of
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value

_MAX_AXES = 16
_PARTS = (2, 4, 8)


def refine_axes(schedule: Schedule) -> None:
    """Cuts axes in two wherever an index divides one evenly, or another access sees two axes."""
    while cut := next(_cuts(schedule), None):
        _cut(*cut)


def _accesses(stage: Stage) -> list[Value]:
    return [*stage.reads, *stage.writes]


def _pieces(stage: Stage, e: Expr) -> Iterator[tuple[Var, Expr]]:
    """The axes of `stage` in which `e` is linear, each with its stride."""
    for axis in stage.domain:
        stride = stride_of(e, axis) if axis in e.vars else None
        if stride is not None and is_size(stride):
            yield axis, stride


def _divisions(e: Expr) -> Iterator[tuple[Expr, Expr]]:
    for atom in (atom for term, _ in e.terms for atom in term.atoms):
        if atom.op in ("floordiv", "mod"):
            yield atom.args[0], atom.args[1]
            yield from _divisions(atom.args[0])


def _edges(access: Value) -> Iterator[tuple[Var, Expr, Expr]]:
    """The axes along which a mask ends an access, as in a concatenation, with stride and end."""
    for axis in (v for v in access.mask.vars if v.extent is not None and not access.binds):
        ends = (const(axis.hi + 1) // parts for parts in _PARTS)
        yield from ((axis, ONE, end) for end in ends if access.mask is less(axis, end))


def _cuts(schedule: Schedule) -> Iterator[tuple[Stage, Var, Expr]]:
    """The axes that should be cut, each with its stage and the extent of its inner part.

    `views` lists, for each dimension of each array, the axes that walk it and their strides. A wish
    is such an axis and stride, and a place in the dimension at which a boundary should lie.
    """
    views: dict[tuple[Stage, int], list[tuple[Stage, Var, Expr]]] = {}
    wishes: list[tuple[Stage, Var, Expr, Expr]] = []
    for stage in schedule.stages:
        for dim, axis in enumerate(stage.keeps if stage.values else ()):
            views.setdefault((stage, dim), []).append((stage, axis, ONE))
        for access in _accesses(stage):
            for dim, e in enumerate(access.index):
                found = views.setdefault((access.stage, dim), [])
                found += [(stage, *piece) for piece in _pieces(stage, e)]
                for dividend, divisor in _divisions(e):
                    wishes += [(stage, *piece, divisor) for piece in _pieces(stage, dividend)]
            wishes += [(stage, *edge) for edge in _edges(access) if stage.matmul]
    for pieces in views.values():
        strides = dict.fromkeys(stride for _, _, stride in pieces)
        wishes += [(*piece, stride) for piece in pieces for stride in strides]
    for stage, axis, stride, place in wishes:
        if min(stride.lo, place.lo) > 0 and place is not stride and divides(stride, place):
            inner, extent = place // stride, extent_of(axis)
            is_long = is_size(inner) and inner.hi > 1
            has_room = len(stage.domain) < _MAX_AXES
            if is_long and has_room and inner is not extent and divides(inner, extent):
                yield stage, axis, inner


def _cut(stage: Stage, axis: Var, size: Expr) -> None:
    root = stage.schedule.axes.root
    parts = root(extent_of(axis) // size, "t"), root(size, "t")

    def with_parts(axes: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(new for old in axes for new in (parts if old is axis else (old,)))

    if axis in stage.keeps:
        dim = stage.keeps.index(axis)
        for reader in stage.schedule.consumers(stage):

            def finer(v: Value) -> Value:
                if v.source is not stage:
                    return v
                at = v.index
                return v.with_(index=(*at[:dim], at[dim] // size, at[dim] % size, *at[dim + 1 :]))

            reader.rewrite(finer)
    stage.domain, stage.keeps = with_parts(stage.domain), with_parts(stage.keeps)
    stage.reset_loops()
    stage.substitute({axis: parts[0] * size + parts[1]})


class _Classes:
    """Sets of axes that will have one name. None has two axes of one stage."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.of = {(stage, axis): {stage: axis} for stage in stages for axis in stage.domain}

    def join(self, first: tuple[Stage, Var], second: tuple[Stage, Var]) -> None:
        a, b = sorted((self.of[first], self.of[second]), key=len)
        if first[1].extent is second[1].extent and a.keys().isdisjoint(b):
            b.update(a)
            self.of.update(dict.fromkeys(a.items(), b))


def unify_axes(schedule: Schedule, by_extent: bool) -> None:
    """Gives one name to axes that a read passes through, and to those that walk an argument alike.

    To share a name changes no value. So with `by_extent`, the axes that are left over are matched
    with those of the largest stage by their extents alone.
    """
    stages = schedule.stages
    classes = _Classes(stages)
    for stage in reversed(stages):
        for read in stage.reads:
            for kept, e in zip(read.stage.keeps, read.index, strict=False):
                if isinstance(e, Var) and e in stage.domain:
                    classes.join((stage, e), (read.stage, kept))
    first: dict[tuple[Stage, int, Expr, Expr | None], list[tuple[Stage, Var]]] = {}
    for stage in stages:
        ranks = {v: len({a for e in v.index for a in e.vars}) for v in _accesses(stage)}
        for access in sorted(_accesses(stage), key=lambda v: -ranks[v]):
            for dim, e in enumerate(access.index if access.stage.array else ()):
                for axis, stride in _pieces(stage, e):
                    alike = first.setdefault((access.stage, dim, stride, axis.extent), [])
                    for other in alike[:1]:
                        classes.join(other, (stage, axis))
                    alike.append((stage, axis))
    if by_extent and stages:
        largest = max(stages, key=lambda stage: size_of(stage.domain).hi)
        for stage in stages:
            for pair in itertools.product(largest.domain[::-1], stage.domain[::-1]):
                classes.join((largest, pair[0]), (stage, pair[1]))
    _rename(schedule, classes)


def _rename(schedule: Schedule, classes: _Classes) -> None:
    spare = itertools.chain("ijkl", (f"i{n}" for n in itertools.count(4)))
    names: dict[int, Var] = {}
    for stage in schedule.stages:
        new: dict[Var, Var] = {}
        for axis in stage.domain:
            key = id(classes.of[stage, axis])
            if key not in names:
                names[key] = loop_var(schedule.axes.names.fresh(next(spare)), extent_of(axis))
            new[axis] = names[key]
        stage.domain = tuple(new[axis] for axis in stage.domain)
        stage.keeps = tuple(new[axis] for axis in stage.keeps)
        stage.reset_loops()
        stage.substitute(new)

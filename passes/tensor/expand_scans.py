"""Afterwards there is no `tensor.scan`.

An axis is cut into blocks. An element is one of the running results of its own block, which is
elementwise work, combined with the reduction of all earlier blocks, which is a shorter scan.

    y[i] = sum(x[j] for j <= i)  ->  totals[p] = sum(x[p * BLOCK + j] for j < BLOCK)
                                     p, q = divmod(i, BLOCK)
                                     y[i] = sum(x[p * BLOCK + j] for j <= q) + scan(totals)[p - 1]
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import Number
from fuser.dialects.index import ONE, Expr, ceildiv
from fuser.dialects.reducers import REDUCERS
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import ScanOp
from fuser.passes.tensor.rewriting import rewrite

BLOCK = 16


@dataclass(frozen=True)
class ExpandScans(ModulePass):
    name = "expand-scans"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, ScanOp, _expand)


def _expand(b: Builder, op: ScanOp) -> SSAValue:
    axis, shape, reducer = op.axis, op.array.shape, REDUCERS[op.reducer]
    head, length, tail = shape[:axis], shape[axis], shape[axis + 1 :]
    (identity,) = reducer.identity([op.array.dtype])
    block = min(max(length.hi, 1), BLOCK)
    count = ceildiv(length, block) if length.hi > block else ONE
    padded = _pad(b, op.source, axis, 0, count * block - length, identity)
    blocks = b.reshape(padded, [*head, count, block, *tail])

    def column(q: int) -> SSAValue:
        starts = [q * (a == axis + 1) for a in range(len(shape) + 1)]
        part = b.slice(blocks, starts, [1] * len(starts), [*head, count, 1, *tail])
        return b.reshape(part, [*head, count, *tail])

    place, running = b.iota([*head, count, block, *tail], axis + 1), column(0)
    chosen = _repeat(b, running, axis, block)
    for q in range(1, block):
        running = b.map(reducer.folds[0], running, column(q))
        chosen = b.map("where", b.map("eq", place, q), _repeat(b, running, axis, block), chosen)
    within = _join(b, chosen, axis, length)
    if length.hi <= block:
        return within
    (totals,) = b.reduce(op.reducer, blocks, [axis + 1])
    earlier = _head(b, _pad(b, b.scan(op.reducer, totals, axis), axis, 1, 0, identity), axis, count)
    return b.map(reducer.folds[0], _join(b, _repeat(b, earlier, axis, block), axis, length), within)


def _pad(
    b: Builder, x: SSAValue, axis: int, before: int, after: Expr | int, value: Number
) -> SSAValue:
    axes = range(len(shape_of(x)))
    widths = ([width if a == axis else 0 for a in axes] for width in (before, after))
    return b.pad(x, next(widths), next(widths), value)


def _head(b: Builder, x: SSAValue, axis: int, length: Expr) -> SSAValue:
    """The first `length` elements along `axis`."""
    shape = [length if a == axis else extent for a, extent in enumerate(shape_of(x))]
    return b.slice(x, [0] * len(shape), [1] * len(shape), shape)


def _repeat(b: Builder, x: SSAValue, axis: int, times: int) -> SSAValue:
    """With a new axis after `axis`."""
    old = shape_of(x)
    axes = [a + (a > axis) for a in range(len(old))]
    return b.broadcast(x, [*old[: axis + 1], times, *old[axis + 1 :]], axes)


def _join(b: Builder, x: SSAValue, axis: int, length: Expr) -> SSAValue:
    """Merges `axis` with the next, and drops the padding past `length`."""
    old = shape_of(x)
    merged = b.reshape(x, [*old[:axis], old[axis] * old[axis + 1], *old[axis + 2 :]])
    return _head(b, merged, axis, length)

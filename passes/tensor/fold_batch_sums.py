"""Afterwards no product that ends a chain is rounded before it is summed over an axis of its batch.

In attention with grouped heads, the gradients of the keys and of the values are such sums. The axis
joins the product's K, so that one block adds all terms in its accumulators:

    %p = tensor.matmul %a, %b            // [G, M, K] by [G, K, N]
    %r = tensor.cast %p to bf16
    %w = tensor.cast %r to f32     ->    %c = tensor.matmul %x, %y    // [M, G * K] by [G * K, N]
    %c = tensor.reduce sum(%w) over [0]

Where that would leave too few blocks to keep the device busy, the sum stays, and reads `%p` itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import ZERO, Expr, Var, const, estimate, flatten, substitute
from fuser.dialects.kernel.control import extent_of
from fuser.dialects.op import ops_in
from fuser.dialects.target import target_of
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, MatmulOp, ReduceOp
from fuser.dialects.tensor.views import PermuteOp, ReshapeOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain.schedulers.chain.problem import ENOUGH_ROWS, LONG_WALK
from fuser.passes.tensor.chains import candidates
from fuser.passes.tensor.graph import any_index, is_half_cast, made_from, programs
from fuser.passes.tensor.rewriting import Replacement, rewrite

BUSY = 0.8
"""The blocks of a folded product must fill this share of the waves that they run in."""


@dataclass(frozen=True)
class FoldBatchSums(ModulePass):
    name = "fold-batch-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rule = functools.partial(
            _fold, rows=_rows_of_seconds(op), width=target_of(op).multiprocessors
        )
        rewrite(op, ReduceOp, rule)


def _rows_of_seconds(module: ModuleOp) -> dict[MatmulOp, int]:
    """The second products that need no reduction of the scores, and how many rows each has."""
    rows = {}
    for chain in (c for f in programs(module) for c in candidates(ops_in(f.body))):
        reduced = (end.results[0] for end in chain.ends if isinstance(end, ReduceOp))
        weighted = made_from(reduced, chain.inputs() | set(chain.scores))
        for second in (op for op in chain.seconds if weighted.isdisjoint(op.operands)):
            rows[second] = estimate(second.array.shape[-2 if second.left in chain.scores else -1])
    return rows


def _fold(b: Builder, op: ReduceOp, rows: Mapping[MatmulOp, int], width: int) -> Replacement:
    value, shape = op.args[0], shape_of(op.args[0])
    place, is_rounded = any_index(shape), False
    index: Sequence[Expr] = place
    while value.has_one_use() and isinstance(step := value.owner, CastOp | ReshapeOp | PermuteOp):
        if not isinstance(step, CastOp):
            index = step.source_index(index)
        elif not (is_rounded := is_half_cast(step)):
            return None
        value = step.source
    product = value.owner
    if op.reducer != "sum" or not isinstance(product, MatmulOp) or product not in rows:
        return None
    if not value.has_one_use() or dtype_of(value) is not dtype_of(op.results[0]):
        return None
    order = _batch_first(place, index, shape_of(value))
    summed = [at for at, axis in enumerate(order) if axis in op.axes]
    if len(summed) != 1 or summed[0] >= len(order) - 2:
        return None

    (at,), batch = summed, [shape[axis] for axis in order[:-2]]
    others = math.prod(map(estimate, (*batch[:at], *batch[at + 1 :])))
    waves = others * math.ceil(rows[product] / ENOUGH_ROWS) / width
    is_long = estimate(shape_of(product.left)[-1]) >= LONG_WALK
    if is_long and waves > 1 and waves >= BUSY * math.ceil(waves):
        total = b.matmul(
            _joined(b, product.left, batch, at, 1), _joined(b, product.right, batch, at, 0)
        )
    elif is_rounded:
        (total,) = b.reduce("sum", b.reshape(value, [shape[axis] for axis in order]), [at])
    else:
        return None
    kept = [axis for axis in order if axis not in op.axes]
    return b.reshape(b.permute(total, [*map(kept.index, sorted(kept))]), shape_of(op.results[0]))


def _batch_first(place: Sequence[Expr], index: Sequence[Expr], shape: Sequence[Expr]) -> list[int]:
    """The axes of a view of a product in the product's own order, or none if it mixes them.

    Element `place` of the view is element `index` of the product, which has this `shape`.
    """
    if ZERO in index[-2:] or not set(place).issuperset(index[-2:]):
        return []
    flat = flatten(index[:-2], shape[:-2])
    batch = [v for v in place if isinstance(v, Var) and v not in index[-2:]]
    batch.sort(key=lambda v: -estimate(substitute(flat, {w: const(int(w is v)) for w in batch})))
    is_reshape = flatten(batch, [*map(extent_of, batch)]) is flat
    return [place.index(v) for v in (*batch, *index[-2:])] if is_reshape else []


def _joined(b: Builder, x: SSAValue, batch: Sequence[Expr], at: int, side: int) -> SSAValue:
    """Gives an operand these `batch` axes, but makes the one `at` the outer part of a side."""
    sides = list(shape_of(x)[-2:])
    order = [axis for axis in range(len(batch) + 2) if axis != at]
    order.insert(len(batch) - 1 + side, at)
    moved = b.permute(b.reshape(x, [*batch, *sides]), order)
    sides[side] *= batch[at]
    return b.reshape(moved, [*batch[:at], *batch[at + 1 :], *sides])

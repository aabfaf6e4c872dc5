"""Afterwards no columns are joined to a product's result only to be reduced with it and dropped.

Attention with a sink is often written so. The work on the joined array is done on each of its
pieces, and the product can then start a chain. A sum is taken in another order.

    %c = tensor.concat (%scores, %sink) along 1       %e = tensor.map exp(%scores)
    %w = tensor.map exp(%c)                           %f = tensor.map exp(%sink)
    %t = tensor.reduce sum(%w) over [1]         ->    %a = tensor.reduce sum(%e) over [1]
    %e = tensor.slice %w ...  (all but the sink)      %b = tensor.reduce sum(%f) over [1]
                                                      %t = tensor.map add(%a, %b)

A pad along one axis counts as a concatenation with constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE, TRUE, ZERO, Expr, all_of, less
from fuser.dialects.navigation import users
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import CastOp, MapOp, MatmulOp, ReduceOp
from fuser.dialects.tensor.views import ConcatOp, PadOp, SliceOp, ViewOp
from fuser.passes.tensor.chains import MAX_OPS
from fuser.passes.tensor.graph import ELEMENTWISE, elements, programs
from fuser.passes.tensor.merge_views import merge_view
from fuser.passes.tensor.rewriting import erase_unused, replace
from fuser.passes.tensor.unroll_short_reductions import MAX_TERMS, merge_states


class Span(NamedTuple):
    """Where a piece lies along the joined axis."""

    start: Expr
    length: Expr


@dataclass(frozen=True)
class DistributeConcats(ModulePass):
    name = "distribute-concats"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in programs(op):
            ops = ops_in(function.body)
            for joined in (x for x in ops if isinstance(x, ConcatOp | PadOp) and x.parent):
                if (found := _pieces(joined)) and (reached := _reached(joined, *found)):
                    _distribute([x for x in ops_in(function.body) if x in reached], *found)
                    erase_unused(function)


def _pieces(op: ConcatOp | PadOp) -> tuple[int, list[Span]] | None:
    """The joined axis and the pieces along it, if just a few columns are joined to scores.

    Each of those columns is a piece, so that they need no reduction of their own.
    """
    if isinstance(op, ConcatOp):
        axis, part = op.axis, max(op.args, key=elements)
        start = sum((shape_of(x)[axis] for x in op.args[: op.args.index(part)]), ZERO)
    else:
        axes = [at for at, n in enumerate(shape_of(op.source)) if n is not op.array.shape[at]]
        if len(axes) != 1:
            return None
        axis, part, start = axes[0], op.source, op.before[axes[0]]
    length = shape_of(part)[axis]
    after = op.array.shape[axis] - start - length
    if start.vars or after.vars or start.hi + after.hi > MAX_TERMS or not _is_from_product(part):
        return None
    columns = [*range(start.hi), *(start + length + at for at in range(after.hi))]
    return axis, [Span(start, length), *(Span(ZERO + at, ONE) for at in columns)]


def _is_from_product(part: SSAValue) -> bool:
    """Whether the part is made element by element from the result of a matmul."""
    pending, seen = [part], set[SSAValue]()
    while pending and len(seen) < MAX_OPS:
        if (value := pending.pop()) not in seen and elements(value) == elements(part):
            seen.add(value)
            if isinstance(value.owner, (*ELEMENTWISE, ViewOp)):
                pending += value.owner.operands
    return any(isinstance(value.owner, MatmulOp) for value in seen)


def _reached(joined: ConcatOp | PadOp, axis: int, spans: Sequence[Span]) -> set[Op]:
    """The ops that work on the joined array, if some reduce it and none needs it in one piece."""
    found: set[Op] = set()
    pending: list[SSAValue] = [joined.result]
    while pending and len(found) <= MAX_OPS:
        for user in set(users(pending.pop())) - found:
            found.add(user)
            if isinstance(user, MapOp | CastOp):
                pending.append(user.result)
            elif not _ends(user, axis, spans):
                return set()
    return found if not pending and any(isinstance(op, ReduceOp) for op in found) else set()


def _ends(op: Op, axis: int, spans: Sequence[Span]) -> bool:
    """Whether `op` reduces the joined axis, or takes a slice from just one piece."""
    if isinstance(op, ReduceOp):
        return axis in op.axes
    return isinstance(op, SliceOp) and _holder(op, axis, spans) is not None


def _holder(op: SliceOp, axis: int, spans: Sequence[Span]) -> int | None:
    """The number of the piece that holds all of a slice."""
    ends = op.starts[axis], op.source_index([extent - 1 for extent in op.shape])[axis]
    for number, (start, length) in enumerate(spans):
        if (
            all_of(x for at in ends for x in (less(start - 1, at), less(at, start + length)))
            is TRUE
        ):
            return number
    return None


def _distribute(ops: Sequence[Op], axis: int, spans: list[Span]) -> None:
    """Builds `ops` again for each piece. The old ones are left unused."""
    pieces: dict[SSAValue, list[SSAValue]] = {}

    def cut(b: Builder, value: SSAValue) -> list[SSAValue]:
        if value not in pieces:
            pieces[value] = [_piece(b, value, axis, span) for span in spans]
        return pieces[value]

    for op in ops:
        b = Builder(op)
        operands = [cut(b, operand) for operand in op.operands]
        if isinstance(op, MapOp):
            pieces[op.result] = [b.map(op.op, *args) for args in zip(*operands, strict=True)]
        elif isinstance(op, CastOp):
            pieces[op.result] = [b.cast(x, op.dtype) for x in operands[0]]
        elif isinstance(op, ReduceOp):
            parts = [ReduceOp(op.reducer, args, op.axes) for args in zip(*operands, strict=True)]
            replace(op, merge_states(b, op.reducer, [b.insert(part).results for part in parts]))
        else:
            assert isinstance(op, SliceOp)
            number, starts = _holder(op, axis, spans) or 0, list(op.starts)
            starts[axis] -= spans[number].start
            replace(op, [_slice(b, operands[0][number], starts, op.steps, op.shape)])


def _piece(b: Builder, value: SSAValue, axis: int, span: Span) -> SSAValue:
    shape = list(shape_of(value))
    starts = [ZERO] * len(shape)
    starts[axis], shape[axis] = span
    return _slice(b, value, starts, [1] * len(shape), shape)


def _slice(
    b: Builder, x: SSAValue, starts: Sequence[Expr], steps: Sequence[int], shape: Sequence[Expr]
) -> SSAValue:
    """A slice, which looks into the part of a concatenation that it lies in."""
    value = b.slice(x, starts, steps, shape)
    while isinstance(op := value.owner, SliceOp) and (merged := merge_view(b, op)) is not None:
        assert isinstance(merged, SSAValue)
        value = merged
    return value

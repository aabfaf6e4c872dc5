"""Matmuls that gain nothing from tensor cores become sums of products.

    %c = tensor.matmul %a, %b    ->    %p = tensor.map mul(%a_mnk, %b_mnk)
                                       %c = tensor.reduce sum(%p) over [2]

Those are the matmuls of integers, unless they widen int8, and the ones whose M, N or K is 1. As
reductions, they fuse with what makes their operands. A matmul with one row does stay in a long
chain, such as attention for one query, and where its weights are unpacked from a few bits each.

Where a half-precision vector is normalised and then multiplied, as a single token is, the norm's
factor multiplies the sums in place of the elements: `(x * r) @ w` becomes `(x @ w) * r`. The norm
then needs no kernel of its own. This changes bits, since `x * r` is no longer rounded.

A grouped matmul whose rows form a single group becomes a plain one, with zeros past the end.

Where attention for a few queries hides whole rows of its cache by `where(shown, x, 0)`, that
becomes a gather whose hidden indices are out of range. The chain masks the rows as it loads them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.dtypes import BF16, F16, F32, F64, I64
from fuser.dialects.index import ONE, Expr, Var, estimate
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import (
    CastOp,
    GatherOp,
    GroupedMatmulOp,
    MapOp,
    MatmulOp,
    ReduceOp,
    ScatterOp,
)
from fuser.dialects.tensor.views import BroadcastOp, PermuteOp, ReshapeOp, ViewOp
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.iterdomain.schedulers.matmul.structure import FEW_TOKENS
from fuser.passes.tensor.chains import candidates
from fuser.passes.tensor.factors import Viewed
from fuser.passes.tensor.graph import (
    any_index,
    below_views,
    is_half_cast,
    literal,
    made_from,
    operands_of,
    origin,
    programs,
    without_ones,
)
from fuser.passes.tensor.prologues import is_only_multiplied, unpacks
from fuser.passes.tensor.rewriting import Replacement, replace, rewrite

LONG_STREAM = 256
"""From this many keys on, attention for one query is quicker as a chain."""
MAX_DEPTH = 6
"""A product that is nested more deeply than this counts as one factor."""
MAX_STATISTIC_OPS = 32
"""A norm's factor that takes more ops than this stays where it is."""


@dataclass(frozen=True)
class ExpandMatmuls(ModulePass):
    name = "expand-matmuls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, GroupedMatmulOp, _single_group)
        streamed = _streamed_products(op)
        for product in streamed:
            _mask_by_gathering(product)
        rewrite(op, MatmulOp, lambda b, x: None if x in streamed else _expand(b, x))


def _single_group(b: Builder, op: GroupedMatmulOp) -> Replacement:
    if shape_of(op.right)[:-2] != (ONE,):
        return None
    product = b.matmul(op.left, b.reshape(op.right, shape_of(op.right)[1:]))
    is_inside = b.map("lt", b.iota(op.array.shape, 0), b.cast(op.ends, I64))
    return b.map("where", is_inside, product, 0)


def _streamed_products(module: ModuleOp) -> set[MatmulOp]:
    """The matmuls of long half-precision chains, whose tiles are worth having even for one row."""
    return {
        product
        for function in programs(module)
        for chain in candidates(ops_in(function.body))
        if any(map(_is_long, chain.seconds))
        if dtype_of(chain.firsts[0].left).is_narrow_float
        if all(second.array.dtype is not F64 for second in chain.seconds)
        for product in chain.products
        if ONE not in shape_of(product.right)[-2:]
    }


def _mask_by_gathering(product: MatmulOp) -> None:
    operand = below_views(product.right)
    where, shape = operand.owner, shape_of(operand)
    if not isinstance(where, MapOp) or where.op != "where" or not operand.has_one_use():
        return
    (shown, cache, fill), at = where.args, any_index(shape)
    if estimate(product.array.shape[-2]) > FEW_TOKENS or len(shape) < 2:
        return
    hides_rows = isinstance(at[-1], Var) and not Viewed(shown).varies_along(at[-1], at)
    is_loaded = isinstance(origin(cache, at)[0].owner, Block | ScatterOp | GatherOp)
    if hides_rows and is_loaded and literal(origin(fill, at)[0]) == 0:
        b = Builder(where)
        indices = [b.iota(shape, axis) for axis in range(len(shape))]
        indices[-2] = b.map("where", shown, indices[-2], -1)
        replace(where, [b.gather(cache, indices)])


def _is_long(second: MatmulOp) -> bool:
    return estimate(shape_of(second.left)[-1]) >= LONG_STREAM


def _needs_tensor_cores(op: MatmulOp) -> bool:
    return unpacks(op) and op.array.shape[-2:].count(ONE) == 1 and shape_of(op.left)[-1] is not ONE


def _expand(b: Builder, op: MatmulOp) -> Replacement:
    dtype, shape = op.array.dtype, (*op.array.shape, shape_of(op.left)[-1])
    if (dtype.kind == "f" or op.widens) and (ONE not in shape[-3:] or _needs_tensor_cores(op)):
        return None
    *batch, m, n, k = range(len(shape))
    (left, left_norms), (right, right_norms) = (_without_norms(b, op, x) for x in op.operands)
    left = b.broadcast(b.cast(left, dtype), shape, [*batch, m, k])
    right = b.broadcast(b.cast(right, dtype), shape, [*batch, k, n])
    (result,) = b.reduce("sum", b.map("mul", left, right), [k])
    for norm in (*left_norms, *right_norms):
        result = b.map("mul", result, b.cast(_for_each_result(b, norm, shape), dtype))
    return result


def _without_norms(b: Builder, op: MatmulOp, operand: SSAValue) -> tuple[SSAValue, list[SSAValue]]:
    """An operand of `op` without the factors that normalise it, and those factors."""
    length = shape_of(op.left)[-1]
    is_vector = array_of(operand).size is length is not ONE
    if not is_vector or dtype_of(operand) not in (F16, BF16) or not is_only_multiplied(operand):
        return operand, []
    factors = _factors(operand)
    norms = [x for x in factors if _is_norm(x, length)]
    if not norms:
        return operand, []
    rest = [b.reshape(b.cast(x, F32), [array_of(x).size]) for x in factors if x not in norms]
    whole = functools.reduce(functools.partial(b.map, "mul"), rest, b.constant(1, F32, [length]))
    return b.reshape(whole, shape_of(operand)), norms


def _factors(value: SSAValue, depth: int = MAX_DEPTH) -> list[SSAValue]:
    """The vectors and single numbers whose product is the vector `value`, but for rounding."""
    inner = value
    while array_of(inner).size is not ONE:
        op = inner.owner
        if isinstance(op, CastOp | ViewOp) and (
            is_half_cast(op) if isinstance(op, CastOp) else _keeps_order(op)
        ):
            inner = op.source
        else:
            parts = operands_of(inner, "mul") if depth else ()
            return [x for part in parts for x in _factors(part, depth - 1)] or [value]
    return [inner]


def _keeps_order(op: object) -> bool:
    """Whether this view has all its source's elements in their order, or repeats a single one."""
    if not isinstance(op, ReshapeOp | PermuteOp | BroadcastOp):
        return False
    source = array_of(op.source)
    is_line = isinstance(op, ReshapeOp) or len(without_ones(source.shape)) <= 1
    return is_line and source.size in (ONE, op.array.size)


def _statistics(value: SSAValue, length: Expr) -> set[SSAValue]:
    """The single numbers on the way to `value` from sums over a vector of that length."""
    sums: set[SSAValue] = set()
    steps: set[SSAValue] = set()
    pending = [value]
    while pending and len(steps) <= MAX_STATISTIC_OPS:
        op = (x := pending.pop()).owner
        if x in steps or array_of(x).size is not ONE or not isinstance(op, Op):
            continue
        if isinstance(op, ReduceOp) and op.reducer == "sum" and array_of(op.args[0]).size is length:
            sums.add(x)
        elif isinstance(op, MapOp | CastOp) or _keeps_order(op):
            steps.add(x)
            pending += op.operands
    return set() if pending else sums | made_from(sums, steps)


def _is_norm(value: SSAValue, length: Expr) -> bool:
    """Whether `value` is one number that is made from the root of a sum over such a vector.

    A root spans only half of float32's exponents. Without a factor that can span them all, such as
    `1 / sum(exp(s))`, the terms of the product could overflow.
    """
    statistics = _statistics(value, length)
    return any(operands_of(x, root) for x in statistics for root in ("sqrt", "rsqrt"))


def _for_each_result(b: Builder, norm: SSAValue, shape: Sequence[Expr]) -> SSAValue:
    """Computes `norm` again beside each sum of a product, so that it needs no launch of its own.

    `shape` is that of the product's terms, with K last.
    """
    k, statistics = len(shape) - 1, _statistics(norm, shape[-1])

    @functools.cache
    def repeated(value: SSAValue) -> SSAValue:
        op = value.owner
        if value not in statistics or not isinstance(op, Op):
            return b.broadcast(b.reshape(value, []), shape[:k], [])
        if isinstance(op, ReduceOp):
            terms = b.broadcast(b.reshape(op.args[0], shape[k:]), shape, [k])
            return b.reduce("sum", terms, [k])[0]
        args = [repeated(x) for x in op.operands]
        return b.map(op.op, *args) if isinstance(op, MapOp) else b.cast(args[0], dtype_of(value))

    return repeated(norm)

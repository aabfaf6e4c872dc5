"""The notes by which `explain` says that a product's result or operand is stored unexpectedly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from xdsl.ir import SSAValue

from fuser.dialects.navigation import users
from fuser.dialects.op import ops_in
from fuser.dialects.tensor.compute import MatmulOp, ProductOp, ReduceOp, TensorOp
from fuser.dialects.tensor.host import FuncOp
from fuser.passes.tensor.caches import MAX_SOURCES, how_computed, is_costly_to_copy, is_epilogue
from fuser.passes.tensor.chains import MAX_OPS, Candidate, has_exponential, starting_at
from fuser.passes.tensor.graph import below_views, elements
from fuser.passes.tensor.segmentation.chaining import Objection
from fuser.passes.tensor.segmentation.plan import Plan

GROWTH, LARGE = 8, 1 << 20
"""A result is costly to store if it has `LARGE` elements, and `GROWTH` times its operands'."""


def notes_on_cuts(function: FuncOp, objections: Mapping[Candidate, Objection]) -> Iterator[str]:
    """A note for each chain that was cut, and for each product that could not even start one."""
    for chain, (reason, is_cut) in objections.items():
        first = chain.firsts[0]
        if not is_cut:
            yield f"The product at {first.where} is computed by several kernels: {reason}."
        elif chain.is_attention or _is_missed(first):
            yield _note(first, reason)
    for op in ops_in(function.body):
        if isinstance(op, MatmulOp) and isinstance(why := starting_at(op), str) and _is_missed(op):
            yield _note(op, why)


def notes_on_copies(plan: Plan) -> Iterator[str]:
    """A note for each cache of keys or values that is copied for a chain with few rows."""
    for op in ops_in(plan.function.body):
        chain = starting_at(op) if isinstance(op, MatmulOp) and op.result not in plan.home else None
        for product in (
            chain.products if isinstance(chain, Candidate) and chain.is_attention else ()
        ):
            cache = below_views(product.right)
            if (
                is_costly_to_copy(product)
                and cache in plan.home
                and not is_epilogue(how_computed(cache))
            ):
                yield (
                    f"The operand of the product at {product.where} is stored before the chain "
                    "reads it, which with so few rows takes longer than the chain. A chain "
                    f"computes it only from up to {MAX_SOURCES} arrays that hold its elements in "
                    "no more bytes; keep it in memory as it is multiplied."
                )


def _note(first: MatmulOp, reason: str) -> str:
    return f"The result of the product at {first.where} is stored: {reason}."


def _is_missed(first: MatmulOp) -> bool:
    """Whether this looks like attention, or has a costly result that is reduced or multiplied."""
    scores: set[SSAValue] = set()
    ends: set[type] = set()
    pending: list[SSAValue] = [first.result]
    while pending and len(scores) <= 2 * MAX_OPS:
        if (value := pending.pop()) not in scores:
            scores.add(value)
            for user in users(value):
                if isinstance(user, ReduceOp | ProductOp):
                    ends.add(type(user))
                elif isinstance(user, TensorOp):
                    pending += user.results
    is_costly = elements(first.result) >= max(LARGE, GROWTH * sum(map(elements, first.operands)))
    return (has_exponential(scores) and ends >= {MatmulOp, ReduceOp}) or (is_costly and bool(ends))

"""Finds the operands of a chain that its kernel should compute, tile by tile, as it streams them.

Keys and values often lie in a *cache* of a narrower type, or in two arrays that are concatenated.
With few queries, a copy of them in the operand's type would take longer than the attention itself.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.dialects.index import estimate
from fuser.dialects.op import Op
from fuser.dialects.tensor.compute import CastOp, ConstantOp, MatmulOp, ProductOp
from fuser.dialects.tensor.views import ConcatOp, ViewOp
from fuser.dialects.types import dtype_of
from fuser.passes.iterdomain.schedulers.chain.problem import ENOUGH_ROWS
from fuser.passes.tensor.graph import ELEMENTWISE, below_views, elements, size_in_bytes
from fuser.passes.tensor.prologues import MAX_OPS, Prologue, is_only_multiplied

MAX_SOURCES = 3
"""Each source takes a ring in shared memory."""


def is_costly_to_copy(product: MatmulOp) -> bool:
    """Whether the right operand is computed only for products, and one tile of rows uses it."""
    cache = below_views(product.right)
    is_computed = isinstance(cache.owner, (*ELEMENTWISE, ConcatOp)) and is_only_multiplied(cache)
    uses = estimate(product.array.shape[-2]) * elements(product.right)
    return is_computed and uses <= ENOUGH_ROWS * elements(cache)


def streamed_prologue(product: MatmulOp) -> Prologue | None:
    """How a chain computes the right operand of a product, if that is quicker than to store it.

    It must come from a few sources that together have its elements, in no more bytes. A product on
    the ordinary cores takes so long that it can always afford to widen its operand.
    """
    cache = below_views(product.right)
    is_widened = isinstance(cache.owner, CastOp) and dtype_of(cache).size > 2
    if not (is_costly_to_copy(product) or (is_widened and is_only_multiplied(cache))):
        return None
    found = how_computed(cache)
    fits = found.ops and len(found.ops) <= MAX_OPS and len(found.sources) <= MAX_SOURCES
    is_whole = sum(map(elements, found.sources)) >= elements(cache)
    is_small = sum(map(size_in_bytes, found.sources)) <= size_in_bytes(cache)
    return found if fits and is_whole and is_small and not is_epilogue(found) else None


def how_computed(cache: SSAValue) -> Prologue:
    """The ops that make `cache` element by element, but for those on small arrays like scales."""
    found, pending = Prologue([], []), [cache]
    while pending and len(found.ops) <= MAX_OPS:
        op = (value := pending.pop()).owner
        computes = isinstance(op, (*ELEMENTWISE, ConcatOp))
        is_large = computes and 4 * elements(value) > elements(cache)
        if not (is_large or isinstance(op, ViewOp | ConstantOp)):
            found.sources.extend({value}.difference(found.sources))
        elif isinstance(op, Op) and op not in found.ops:
            found.ops.append(op)
            pending += op.operands
    return found


def is_epilogue(found: Prologue) -> bool:
    """Whether the ops follow a product, which stores their result at no extra cost."""
    largest = max(found.sources, key=elements, default=None)
    return largest is not None and isinstance(largest.owner, ProductOp)

"""Finds the products whose results need never be stored.

A chain starts with one or more products, such as attention's `q @ k.T`. Their results, and all that
is computed from them element by element, are called scores. Only reductions and other products use
the scores, and those are the chain's ends. `segment` makes one kernel of a chain where it can.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BF16, F16, F32, F64, I8
from fuser.dialects.index import Expr, Var, const, estimate
from fuser.dialects.navigation import users
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import GroupedMatmulOp, MatmulOp, ReduceOp, TensorOp
from fuser.dialects.tensor.views import ConcatOp, PadOp, SliceOp, ViewOp
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.iterdomain.schedulers.chain.plan import MOST_FEATURES
from fuser.passes.tensor.factors import block_scaled, factor_of
from fuser.passes.tensor.graph import ELEMENTWISE, elements, made_from, operands_of, programs

MAX_OPS = 128
"""The most ops between the first product of a chain and its ends."""
_JOINS = (ConcatOp, PadOp, SliceOp)


@dataclass(eq=False)
class Candidate:
    """A chain that the schedulers have not yet been asked about. The dicts are ordered sets."""

    firsts: list[MatmulOp]
    scores: dict[SSAValue, None] = field(default_factory=dict)
    ends: dict[Op, None] = field(default_factory=dict)

    @property
    def seconds(self) -> list[MatmulOp]:
        return [end for end in self.ends if isinstance(end, MatmulOp)]

    @property
    def products(self) -> list[MatmulOp]:
        return [*self.firsts, *self.seconds]

    @property
    def is_attention(self) -> bool:
        """Whether the scores are both reduced and multiplied."""
        return 0 < len(self.seconds) < len(self.ends)

    @property
    def outweighs_operands(self) -> bool:
        """Whether there are more scores than elements that they are computed from."""
        return all(elements(op.result) > sum(map(elements, op.operands)) for op in self.firsts)

    def inputs(self) -> set[SSAValue]:
        """The values that the chain's kernel should compute itself, such as masks and biases.

        A stored mask would no longer show which tiles it hides, and a stored bias would cost as
        much as stored scores.
        """
        steps = (v.owner for v in self.scores if v.owner not in self.firsts)
        pending = [x for op in steps if isinstance(op, Op) for x in op.operands]
        found: set[SSAValue] = set()
        while pending and len(found) < 2 * MAX_OPS:
            value = pending.pop()
            if value not in found and isinstance(op := value.owner, (*ELEMENTWISE, ViewOp)):
                found.add(value)
                pending += op.operands
        area = min(math.prod(map(estimate, shape_of(first.result)[-2:])) for first in self.firsts)
        between = made_from((x for end in self.ends for x in end.results), found)
        found = {x for x in found if dtype_of(x).kind != "f" or not _is_small(x, area)} | between
        for value in (x for product in self.products for x in product.operands):
            while isinstance(view := value.owner, ViewOp):
                found.add(value)
                value = view.source
        return found


def _is_small(value: SSAValue, area: int) -> bool:
    """Whether `value` is smaller than a matrix of scores, and so may be worth storing."""
    return not isinstance(value.owner, ViewOp) and elements(value) < area


def candidates(
    ops: Iterable[Op], refused: Container[Op] = (), as_traced: bool = False
) -> list[Candidate]:
    """The chains among `ops`, in their order. None starts with a product that was `refused`.

    Products whose results meet element by element share one. A product can be in only one chain,
    so where a projection leads into attention, the chain that spares more has precedence.
    """
    found: list[Candidate] = []
    for op in (op for op in ops if isinstance(op, MatmulOp) and op not in refused):
        if isinstance(new := starting_at(op, as_traced), Candidate):
            for old in [old for old in found if not old.scores.keys().isdisjoint(new.scores)]:
                found.remove(old)
                new = Candidate(
                    old.firsts + new.firsts, old.scores | new.scores, old.ends | new.ends
                )
            found.append(new)
    taken: set[Op] = set()
    for chain in sorted(found, key=_precedence, reverse=True):
        if taken.isdisjoint(chain.products):
            taken.update(chain.products)
        else:
            found.remove(chain)
    return found


def _precedence(chain: Candidate) -> tuple[bool, int]:
    """A chain with an exponential comes first, and then one with more scores."""
    return has_exponential(chain.scores), elements(chain.firsts[0].result)


def has_exponential(values: Iterable[SSAValue]) -> bool:
    return any(operands_of(x, name) for x in values for name in ("exp", "exp2"))


def starting_at(first: MatmulOp, as_traced: bool = False) -> Candidate | str:
    """The chain that begins with this product, or the reason why there is none.

    In a program `as_traced`, columns may still be joined to the scores and dropped again.
    """
    is_int8 = all(factor_of(operand).dtype is I8 for operand in first.operands)
    if (dtype := dtype_of(first.left)) not in (F16, BF16, F32, F64) and not is_int8:
        return f"a chain multiplies int8 or floats of 16 bits or more, and not {dtype.numpy}"
    if block_scaled(first):
        return "its operands have a scale for each block"
    found = Candidate([first])
    pending: list[SSAValue] = [first.result]
    while pending:
        value = pending.pop()
        found.scores[value] = None
        for user in users(value):
            if isinstance(user, ReduceOp | MatmulOp):
                found.ends[user] = None
            elif len(found.scores) > MAX_OPS:
                return f"more than {MAX_OPS} ops work on it"
            elif not isinstance(user, TensorOp):
                return "the function returns or stores it, or an array that is made from it"
            elif not (_gives_scores(user, value) or (as_traced and isinstance(user, _JOINS))):
                return f"the {user.name} at {user.where} does not take it element by element"
            elif user.result not in found.scores:
                pending.append(user.result)
    is_layer = estimate(shape_of(first.left)[-1]) > 2 * MOST_FEATURES  # No head is that large.
    if is_layer and found.seconds:
        return f"it sums more than {2 * MOST_FEATURES} terms, which is too many for a chain"
    return found if found.ends else "nothing reduces or multiplies it"


def _gives_scores(user: Op, value: SSAValue) -> bool:
    """Whether `user` makes just one element from each element of `value`."""
    repeats = isinstance(user, ViewOp) and array_of(user.result).size is not array_of(value).size
    return isinstance(user, (*ELEMENTWISE, ViewOp)) and not repeats


def static_sizes(module: ModuleOp) -> dict[Var, Expr]:
    """The traced value of each symbol that a product's kernel needs to know.

    Those are the symbols in a chain's head sizes, and in the number of a grouped matmul's matrices.
    """
    sizes = []
    for chain in (c for f in programs(module) for c in candidates(ops_in(f.body), as_traced=True)):
        seconds = chain.seconds
        is_half = all(factor_of(op.right).dtype.size <= 2 for op in seconds)
        if chain.is_attention or chain.outweighs_operands or (seconds and is_half):
            sizes += [shape_of(s.result)[-1 if s.left in chain.scores else -2] for s in seconds]
            sizes += [shape_of(first.left)[-1] for first in chain.firsts]
    short = [size for size in sizes if estimate(size) <= MOST_FEATURES]
    grouped = (op for f in programs(module) for op in f.body.ops if isinstance(op, GroupedMatmulOp))
    counts = [count for op in grouped for count in shape_of(op.right)[:-2]]
    return {v: const(estimate(v)) for size in (*short, *counts) for v in size.vars}

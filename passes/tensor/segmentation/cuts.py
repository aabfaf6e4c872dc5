"""Chooses the values to store, so that each alone is a kernel that the schedulers can do.

Such a value is called a cut. Any other value is computed again by each kernel that needs it.
Fusion often saves the launch that a cut takes, so a launch counts only half here.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from fuser.dialects.index import estimate
from fuser.dialects.navigation import users
from fuser.dialects.op import ops_in
from fuser.dialects.tensor.compute import (
    CastOp,
    GatherOp,
    MatmulOp,
    ProductOp,
    ReduceOp,
    ScatterOp,
    TagOp,
    TensorOp,
)
from fuser.dialects.tensor.host import FuncOp, WriteOp
from fuser.dialects.tensor.ordered import OrderedOp
from fuser.dialects.tensor.views import PermuteOp, ReshapeOp, ViewOp
from fuser.dialects.types import array_of, dtype_of
from fuser.passes.iterdomain.schedulers.matmul.structure import FEW_TOKENS
from fuser.passes.tensor.caches import streamed_prologue
from fuser.passes.tensor.chains import Candidate
from fuser.passes.tensor.factors import Factor, block_scaled
from fuser.passes.tensor.graph import ELEMENTWISE, below_views, elements, size_in_bytes
from fuser.passes.tensor.prologues import is_only_multiplied, prologue_of
from fuser.passes.tensor.segmentation.cost import (
    ARRAY_SIZE,
    INSTRUCTIONS_PER_BYTE,
    LAUNCH,
    MAX_SIZE,
    NESTED_RESHAPE,
    Cost,
    Frame,
    measure,
)
from fuser.passes.tensor.segmentation.layout import view_strides

LOAD_INSTRUCTIONS = 3
WIDEST_TILE = 256
"""A computed operand is computed again for each so many columns of the result."""
BYTES_PER_LONE_INSTRUCTION = 50
"""What the device can move while a single multiprocessor runs an instruction for one element."""
MAX_NEEDS = 8
"""A value that is needed in this many ways counts as widely shared, and no more are recorded."""
Needs = dict[tuple[SSAValue, Frame], None]
"""The ways in which a value is needed: by which stored value, under which index map."""


def choose_cuts(
    function: FuncOp, chains: Sequence[Candidate] = (), given: Collection[SSAValue] = ()
) -> set[SSAValue]:
    """The values that are read from memory wherever they are used, arguments and `given` too."""
    return _Cutter(function, chains, given).stored


class _Cutter:
    def __init__(
        self, function: FuncOp, chains: Sequence[Candidate], given: Collection[SSAValue]
    ) -> None:
        self.scores = {value for chain in chains for value in chain.scores}
        self.recomputed = self.scores.union(*(chain.inputs() for chain in chains))
        """The values that are not stored merely to save work, since a product's kernel has to see
        how they are made."""
        self.streaming = {op for chain in chains if chain.seconds for op in chain.products}
        """The products that walk along the keys of their right operand."""
        everything = ops_in(function.body)
        ops = [op for op in everything if isinstance(op, TensorOp)]
        self.stored: set[SSAValue] = {*function.body.args, *given}
        self.outputs = {op.value for op in everything if isinstance(op, WriteOp)}
        self.outputs.update(function.terminator.values)
        self.needs: dict[SSAValue, Needs] = {}
        self.forks: set[SSAValue] = set()
        """The values that are needed in more ways, or more often, than any of their users."""
        self.size_bound: dict[SSAValue, int] = {}
        """For each value, an upper bound on the size of a kernel that computes it."""
        self.accumulators: set[SSAValue] = set()
        """The results of matmuls, and what is made of them element by element."""
        for op in ops:
            self._cut_required(op)
        for op in reversed(ops):
            self._find_needs(op)
        for op in ops:
            self._bound_size(op)
            if isinstance(op, ScatterOp):
                self._cut_reads_of_base(op)
            elif op.result not in self.scores and (
                self._ends_epilogue(op) or self._is_worth_storing(op)
            ):
                self.stored.add(op.result)

    def _cut_required(self, op: TensorOp) -> None:
        if isinstance(op, ReduceOp | ProductOp | ScatterOp | OrderedOp):
            used = (result for result in op.results if result.first_use is not None)
            self.stored.update(result for result in used if result not in self.scores)
        if isinstance(op, MatmulOp) and (scaled := block_scaled(op)):
            self._cut_scaled(op, scaled)
        elif isinstance(op, ProductOp):
            in_chain = not self.scores.isdisjoint((op.result, *op.operands))
            for side, operand in enumerate(op.operands):
                if in_chain and operand not in self.scores:
                    self._cut_in_chain(op, side)
                elif not in_chain and not self._keeps_prologue(op, side):
                    self._cut_operand(operand)

    def _keeps_prologue(self, op: ProductOp, side: int) -> bool:
        """Whether it is quicker for a matmul to compute an operand than to read it."""
        operand = op.operands[side]
        found = prologue_of(operand, self.stored.__contains__)
        if not isinstance(op, MatmulOp) or not found or not is_only_multiplied(operand):
            return False
        if any(
            isinstance(source.owner, ProductOp) and elements(source) == elements(operand)
            for source in found.sources
        ):
            return False  # It is an epilogue, and costs nothing there.
        cost = measure([operand], found.sources.__contains__)
        own, other = (estimate(op.array.shape[at]) for at in (side - 2, -1 - side))
        if own <= FEW_TOKENS < other:  # Every block computes it, while it waits for the weights.
            waiting = size_in_bytes(op.operands[1 - side]) + LAUNCH
            pays = cost.instructions * BYTES_PER_LONE_INSTRUCTION < waiting
        else:
            passes = math.ceil(other / WIDEST_TILE)
            spared = 2 * size_in_bytes(operand) - (passes - 1) * cost.bytes_read
            pays = own >= other and passes * cost.instructions / INSTRUCTIONS_PER_BYTE < spared
        if pays:
            self.stored.update(found.sources)
        return pays

    def _cut_scaled(self, op: MatmulOp, factors: Sequence[Factor]) -> None:
        """Elements and their scales are read apart, and the scaled operands are never stored."""
        for factor in factors:
            self.stored.add(factor.narrow.source)
            for scale in factor.scales:
                self._cut_below_views(scale.source)
        pending, between = list(op.operands), set[SSAValue]()
        while pending:
            value = pending.pop()
            is_new = value not in self.stored and value not in between
            if is_new and isinstance(value.owner, TensorOp):
                between.add(value)
                pending += value.owner.operands
        self.recomputed |= between

    def _cut_in_chain(self, op: ProductOp, side: int) -> None:
        """Cuts an operand of a chain's product, or else what the chain computes it from."""
        is_streamed = side == 1 and op in self.streaming
        if isinstance(op, MatmulOp) and is_streamed and (found := streamed_prologue(op)):
            self.recomputed.update(result for step in found.ops for result in step.results)
            for source in found.sources:
                self._cut_below_views(source)
        else:
            self._cut_below_views(op.operands[side])

    def _cut_below_views(self, operand: SSAValue) -> None:
        """A chain reads its operands through any views, and gathers them as it loads them."""
        operand = below_views(operand)
        if isinstance(gather := operand.owner, GatherOp) and operand.has_one_use():
            self.recomputed.add(operand)
            self._cut_below_views(gather.source)
        else:
            self.stored.add(operand)

    def _cut_operand(self, operand: SSAValue) -> None:
        """A matmul reads its operands from memory, through views that strides can describe."""
        views: list[ViewOp] = []
        while operand not in self.stored and isinstance(operand.owner, ViewOp):
            views.append(operand.owner)
            operand = operand.owner.source
        strides = array_of(operand).strides
        for view in reversed(views):
            if (viewed := view_strides(view, strides)) is None:
                operand, viewed = view.result, view.array.strides
            strides = viewed
        self.stored.add(operand)

    def _find_needs(self, op: TensorOp) -> None:
        """Records how the operands of `op` are needed, if only required cuts were made."""
        value = op.result
        needs = self.needs.setdefault(value, {})
        if value in self.stored or isinstance(op, ReduceOp | OrderedOp):
            needs = {(value, Frame.whole(value)): None}
        elif value in self.outputs:
            self._record(value, {(value, Frame.whole(value)): None})
        for position, operand in enumerate(op.operands):
            if isinstance(op, ScatterOp):
                self._record(operand, {(op.operands[min(position, 1)], Frame.whole(operand)): None})
                continue
            if not isinstance(op, ELEMENTWISE):
                self.forks.add(self._narrowest(operand))
            self._record(operand, {(by, f.through(op, position)): None for by, f in needs})

    def _record(self, value: SSAValue, more: Needs) -> None:
        needs = self.needs.setdefault(value, {})
        if needs and (needs.keys() != more.keys() or len(needs) >= MAX_NEEDS):
            self.forks.add(self._narrowest(value))
        if len(needs) < MAX_NEEDS:
            needs.update(more)

    def _narrowest(self, value: SSAValue) -> SSAValue:
        """What to store so that `value` costs only a load: the value before views and widening."""
        while value not in self.stored:
            op = value.owner
            if not isinstance(op, ViewOp | TagOp | CastOp):
                break
            if dtype_of(op.source).size > dtype_of(value).size:
                break
            value = op.source
        return value

    def _measure(self, value: SSAValue) -> Cost:
        return measure([value], self.stored.__contains__)

    def _is_worth_storing(self, op: TensorOp) -> bool:
        """Whether storing the result of `op` costs less than computing it wherever it is needed."""
        value = op.result
        if value not in self.forks or value in self.stored or not op.operands:
            return False
        if value in self.recomputed:
            return False
        count = max(elements(value), 1)
        shares: dict[SSAValue, float] = {}
        for by, frame in self.needs[value]:
            shares[by] = shares.get(by, 0) + frame.evaluations / count
        repeats, passes = sum(shares.values()), sum(min(share, 1) for share in shares.values())
        if repeats <= 1:
            return False
        cost = self._measure(value)
        instructions = (repeats - 1) * (cost.instructions - LOAD_INSTRUCTIONS * count)
        saved = (passes - 1) * cost.bytes_read + max(instructions, 0) / INSTRUCTIONS_PER_BYTE / 2
        if value in self.outputs:
            return saved > (passes - 1) * size_in_bytes(value)
        return saved > (passes + 1) * size_in_bytes(value) + LAUNCH / 2

    def _ends_epilogue(self, op: TensorOp) -> bool:
        """Whether `op` narrows a matmul's result, which is then stored in place of the wide one."""
        follows = isinstance(op, (*ELEMENTWISE, ReshapeOp, PermuteOp))
        follows = follows and not self.accumulators.isdisjoint(op.operands)
        if follows and isinstance(op, CastOp) and op.dtype.size < dtype_of(op.source).size:
            return True
        if isinstance(op, ProductOp) or (follows and op.result not in self.stored):
            self.accumulators.add(op.result)
        return False

    def _bound_size(self, op: TensorOp) -> None:
        """Cuts the largest operands of `op` while it needs more than half a kernel."""

        def bound(value: SSAValue) -> int:
            return ARRAY_SIZE if value in self.stored else self.size_bound[value]

        def measured() -> int:
            return measure([op.result], lambda v: v in self.stored and v.owner is not op).size

        size = sum(map(bound, op.operands)) * (NESTED_RESHAPE if isinstance(op, ReshapeOp) else 1)
        largest = sorted(op.operands, key=bound)
        while size >= MAX_SIZE // 2 and (size := measured()) >= MAX_SIZE // 2 and largest:
            operand = largest.pop()
            narrowest = self._narrowest(operand)
            worthwhile = 2 * bound(narrowest) > bound(operand) > ARRAY_SIZE
            self.stored.add(narrowest if worthwhile else operand)
        self.size_bound.update(dict.fromkeys(op.results, size + 1))

    def _cut_reads_of_base(self, op: ScatterOp) -> None:
        """What `x[i] += v` reads of an argument is read in an earlier kernel, to stay in place."""
        if any(isinstance(user, WriteOp) and user.target is op.base for user in users(op.base)):
            for operand in (op.updates, *op.indices):
                if op.base in self._measure(operand).reads:
                    self.stored.add(self._narrowest(operand))

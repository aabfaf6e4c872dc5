"""Chooses layouts for intermediates, so that a kernel writes in the order in which it reads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.ir import BlockArgument, SSAValue

from fuser.dialects.index import ONE, Expr, estimate, loop_var, row_major, stride_of
from fuser.dialects.op import Op
from fuser.dialects.tensor.compute import CastOp, MapOp, MatmulOp, ReduceOp, TagOp
from fuser.dialects.tensor.ordered import OrderedOp
from fuser.dialects.tensor.views import ConcatOp, PadOp, PermuteOp, ViewOp
from fuser.dialects.types import Array, array_of
from fuser.passes.tensor.chains import Candidate
from fuser.passes.tensor.graph import ELEMENTWISE, elements, is_empty

Strides = tuple[Expr, ...]


def view_strides(op: ViewOp, strides: Sequence[Expr]) -> Strides | None:
    """The strides of a view of an array that has `strides`, if any can describe it."""
    if is_empty(op.result):
        return None
    index = [loop_var(f"axis{i}", extent) for i, extent in enumerate(op.array.shape)]
    source = array_of(op.source)
    offset = Array.of(source.shape, source.dtype, strides).offset(op.source_index(index))
    found = [stride for axis in index if (stride := stride_of(offset, axis)) is not None]
    plain = len(found) == len(index) and all(stride.vars.isdisjoint(index) for stride in found)
    return tuple(found) if plain else None


def _argument_strides(value: SSAValue) -> Strides | None:
    """The strides of an argument or a view of one; None for any other value."""
    if isinstance(value, BlockArgument):
        return array_of(value).strides
    strides = _argument_strides(op.source) if isinstance(op := value.owner, ViewOp) else None
    return view_strides(op, strides) if isinstance(op, ViewOp) and strides else None


def strewn_biases(chains: Iterable[Candidate]) -> set[SSAValue]:
    """The biases that several matrices of scores share, and whose elements lie apart in memory.

    That is so when the heads are last, as in `table[buckets].permute(2, 0, 1)`. A chain would load
    such a bias element by element, so it is quicker to copy it into rows first.
    """
    found = set()
    for chain in chains:
        scores = chain.firsts[0].result
        operands = {x for product in chain.products for x in product.operands}
        for value in (x for x in chain.inputs() - operands if isinstance(x.owner, PermuteOp)):
            is_shared = 2 * elements(value) <= elements(scores)
            is_bias = array_of(value).shape[-2:] == array_of(scores).shape[-2:]
            strides = _argument_strides(value) if is_shared and is_bias else None
            if strides and min(abs(estimate(stride)) for stride in strides[-2:]) > 1:
                found.add(value)
    return found


class Layouts:
    """Follows the strides of stored values through the ops that use them."""

    def __init__(self) -> None:
        self._leader: dict[SSAValue, tuple[int, Strides]] = {}
        """The size of the largest input behind a value, and its strides along the value's axes."""
        self._scores: set[SSAValue] = set()
        """What follows from a matmul's result element by element, and is not stored."""

    def fix(self, value: SSAValue, array: Array) -> None:
        """Records that `value` is stored with the strides of `array`."""
        self._scores.discard(value)
        self._leader[value] = (elements(value), array.strides)

    def infer(self, op: Op) -> None:
        """Gives the results of `op` the order of the largest input behind them."""
        if isinstance(op, MatmulOp) and op.right in self._scores:
            # A chain multiplies its scores from the left, so it computes this result transposed.
            *batch, m, n = op.array.shape
            *outer, across, down = row_major([*batch, n, m])
            self._leader[op.result] = (elements(op.result), (*outer, down, across))
        is_local = isinstance(op, (*ELEMENTWISE, ViewOp))
        follows = is_local and not self._scores.isdisjoint(op.operands)
        if follows or isinstance(op, MatmulOp):
            self._scores.add(op.result)
        known = [self._leader[operand] for operand in op.operands if operand in self._leader]
        if not known:
            return
        size, strides = max(known, key=lambda leader: leader[0])
        if isinstance(op, ViewOp):
            if (viewed := view_strides(op, strides)) is not None:
                self._leader[op.result] = (size, viewed)
        elif isinstance(op, ReduceOp):
            kept = tuple(stride for axis, stride in enumerate(strides) if axis not in op.axes)
            self._leader.update(dict.fromkeys(op.results, (size, kept)))
        elif isinstance(op, MapOp | CastOp | TagOp | PadOp | ConcatOp | OrderedOp):
            self._leader.update(dict.fromkeys(op.results, (size, strides)))

    def array(self, value: SSAValue) -> Array:
        """A dense array for `value`, with its axes in the order of those of its largest input."""
        array = array_of(value)
        _, strides = self._leader.get(value, (0, row_major(array.shape)))
        steps = [abs(estimate(stride)) for stride in strides]
        ranked = [axis for axis, n in enumerate(array.shape) if steps[axis] and n is not ONE]
        by_step = iter(sorted(ranked, key=lambda axis: -steps[axis]))
        order = [next(by_step) if axis in ranked else axis for axis in range(array.rank)]
        dense = dict(zip(order, row_major([array.shape[axis] for axis in order]), strict=True))
        return Array.of(array.shape, array.dtype, [dense[axis] for axis in range(array.rank)])

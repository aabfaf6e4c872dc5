"""A reduction of a few elements becomes elementwise ops, where that spares a kernel.

    %s = tensor.reduce sum(%x) over [1]    ->    %s = add(%x[:, 0], %x[:, 1])      (%x is [n, 2])

A kernel is spared where the result is sliced, padded, concatenated or reduced again, which the
reduction's own kernel could not do. A reduction whose result is broadcast stays, since each element
of the broadcast would repeat its work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.index import product
from fuser.dialects.op import ops_in
from fuser.dialects.reducers import REDUCERS, State
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.tensor.compute import ProductOp, ReduceOp
from fuser.dialects.tensor.ordered import OrderedOp
from fuser.dialects.tensor.views import BroadcastOp, ConcatOp, PadOp, SliceOp
from fuser.passes.tensor.graph import programs
from fuser.passes.tensor.rewriting import Replacement, rewrite

MAX_TERMS = 8
"""The most elements that a reduction may have to be written out."""


@dataclass(frozen=True)
class UnrollShortReductions(ModulePass):
    name = "unroll-short-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        moved = _reaching(op, (SliceOp, PadOp, ConcatOp, ReduceOp))
        worthwhile = moved - _reaching(op, (BroadcastOp,))
        rewrite(op, ReduceOp, functools.partial(_unroll, worthwhile))


def _reaching(module: ModuleOp, kinds: tuple[type, ...]) -> set[SSAValue]:
    """The values that reach an op of one of `kinds`, with no reduction or matmul on the way."""
    found: set[SSAValue] = set()
    for function in programs(module):
        for op in reversed(ops_in(function.body)):
            stops = isinstance(op, ReduceOp | ProductOp | OrderedOp) or found.isdisjoint(op.results)
            if isinstance(op, kinds) or not stops:
                found.update(op.operands)
    return found


def _unroll(worthwhile: set[SSAValue], b: Builder, op: ReduceOp) -> Replacement:
    shape = shape_of(op.args[0])
    count = product(shape[axis] for axis in op.axes)
    if not 0 < count.lo == count.hi <= MAX_TERMS or worthwhile.isdisjoint(op.results):
        return None
    one = [1 if axis in op.axes else extent for axis, extent in enumerate(shape)]
    starts = (range(extent.hi if axis in op.axes else 1) for axis, extent in enumerate(shape))
    states = [
        [b.reshape(b.slice(x, start, [1] * len(shape), one), op.array.shape) for x in op.args]
        for start in itertools.product(*starts)
    ]
    return merge_states(b, op.reducer, states)


def merge_states(b: Builder, reducer: str, states: Sequence[State]) -> State:
    """Merges arrays of a reducer's states element by element."""

    def fold(name: str, part: Callable[[State], SSAValue]) -> SSAValue:
        return functools.reduce(functools.partial(b.map, name), map(part, states))

    return REDUCERS[reducer].merge(b.map, fold)

"""Appends kernel ops to a block, with loops and conditions as `with` statements."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from xdsl.ir import Block, SSAValue

from fuser.dialects.dtypes import DType, Number
from fuser.dialects.index import ONE, TRUE, ZERO, Expr, Var, expr, loop_var
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, StoreOp
from fuser.dialects.op import Op, ops_in, set_name
from fuser.dialects.reducers import Fold, State, partition
from fuser.dialects.scalar import ApplyOp, CastOp, ConstantOp
from fuser.dialects.types import Array, dtype_of
from fuser.passes.names import Names

T = TypeVar("T", bound=Op)
MAX_UNROLL = 256


class Emitter:
    """Ops go to the end of `block`, and allocations to the top of `function`."""

    def __init__(self, function: FuncOp, block: Block) -> None:
        self.function, self.block, self.location = function, block, function.location
        self.names = Names.in_scope(function)
        self._last_alloc: AllocOp | None = None

    def add(self, op: T) -> T:
        op.location = self.location
        self.block.add_op(op)
        return op

    def move_before(self, place: Op) -> None:
        """Moves all ops of the current block to another."""
        assert place.parent is not None
        for op in ops_in(self.block):
            op.detach()
            place.parent.insert_op_before(op, place)

    def alloc(self, name: str, size: Expr | int, dtype: DType, memory: str = "local") -> AllocOp:
        alloc = AllocOp(type=Array.of([size], dtype, memory=memory).ir)
        alloc.location, body = self.location, self.function.body
        set_name(alloc.result, name)
        if self._last_alloc and self._last_alloc.parent is body:
            body.insert_op_after(alloc, self._last_alloc)
        elif body.first_op:
            body.insert_op_before(alloc, body.first_op)
        else:
            body.add_op(alloc)
        self._last_alloc = alloc
        return alloc

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def loop(self, variable: Var, kind: str) -> contextlib.AbstractContextManager[None]:
        return self.inside(self.add(ForOp(variable, kind=kind)).body)

    @contextlib.contextmanager
    def each(self, stem: str, extent: Expr | int, kind: str = "") -> Iterator[Expr]:
        """A new loop, unrolled if it is short, and its index."""
        extent = expr(extent)
        if extent is ONE:
            yield ZERO
            return
        variable = loop_var(self.names.fresh(stem), extent)
        short = extent.lo == extent.hi <= MAX_UNROLL
        with self.loop(variable, kind or ("unroll" if short else "serial")):
            yield variable

    def when(self, condition: Expr) -> contextlib.AbstractContextManager[None]:
        return self.inside(self.block if condition is TRUE else self.add(IfOp(condition)).then)

    def constant(self, value: Number, dtype: DType) -> SSAValue:
        return self.add(ConstantOp(dtype.round(value), type=dtype.ir)).result

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return self.add(CastOp(value, type=dtype.ir)).result

    def apply(self, op: str, *operands: SSAValue | Number) -> SSAValue:
        """A scalar op. A Python number takes the type of the operand before it."""
        args: list[SSAValue] = []
        for operand in operands:
            is_value = isinstance(operand, SSAValue)
            args.append(operand if is_value else self.constant(operand, dtype_of(args[-1])))  # type: ignore[arg-type]
        return self.add(ApplyOp(op, args)).result

    def load(
        self, buffers: Sequence[SSAValue], index: Expr, peer: Expr | None = None
    ) -> list[SSAValue]:
        return [self.add(LoadOp(buffer, index, peer=peer)).result for buffer in buffers]

    def store(self, values: Sequence[SSAValue], buffers: Sequence[SSAValue], index: Expr) -> None:
        for value, buffer in zip(values, buffers, strict=True):
            self.add(StoreOp(value, buffer, index))

    def merge(self, reducers: Sequence[str], width: int, fold: Fold) -> list[SSAValue]:
        """The merged state of several reducers. `fold` sees their states laid end to end."""
        merged: list[SSAValue] = []
        for reducer, places in partition(reducers, range(width)):
            own = slice(places[0], places[-1] + 1)

            def fold_own(op: str, f: Callable[[State], SSAValue], own: slice = own) -> SSAValue:
                folded: SSAValue = fold(op, lambda state: f(state[own]))
                return folded

            merged += reducer.merge(self.apply, fold_own)
        return merged

    def merge_pair(self, reducers: Sequence[str], first: State, second: State) -> list[SSAValue]:
        return self.merge(reducers, len(first), lambda op, f: self.apply(op, f(first), f(second)))

    def merge_many(
        self,
        reducers: Sequence[str],
        first: State,
        others: Callable[[], contextlib.AbstractContextManager[State]],
    ) -> list[SSAValue]:
        """Merges `first` with each state that `others` gives inside the loops that it opens.

        Those loops are emitted once for each part of the state, so that a maximum, say, is known
        before the first exponential.
        """

        def fold(op: str, f: Callable[[State], SSAValue]) -> SSAValue:
            start = f(first)
            total = [self.alloc(op, 1, dtype_of(start)).result]
            self.store([start], total, ZERO)
            with others() as state:
                self.store([self.apply(op, *self.load(total, ZERO), f(state))], total, ZERO)
            return self.load(total, ZERO)[0]

        return self.merge(reducers, len(first), fold)

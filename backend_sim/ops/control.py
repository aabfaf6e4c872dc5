"""Loops and conditions. A branch narrows the strand's lanes; a loop runs in all of them alike."""

from __future__ import annotations

from xdsl.ir import Block

from fuser.backend_sim.compiler import Compiler, Label, Step, translate
from fuser.backend_sim.lanes import Strand, varies
from fuser.dialects.errors import IndexOutOfRangeError, IRError
from fuser.dialects.index import TRUE, Expr, is_size, less, loop_var
from fuser.dialects.kernel.control import AssertOp, ForOp, IfOp, LetOp, RequireOp
from fuser.dialects.kernel.rings import ProducerOp, RingOp
from fuser.dialects.kernel.sync import CombineOp


@translate.register
def _require(op: RequireOp, compiler: Compiler) -> None:
    """Checked before the launch."""


@translate.register
def _assert(op: AssertOp, compiler: Compiler) -> Step:
    holds = compiler.value(op.holds)

    def step(strand: Strand) -> None:
        if not strand.lanes.pick(strand.slots[holds]).all():
            raise IndexOutOfRangeError(op.message, op.where)

    return step


@translate.register
def _unfinished(op: CombineOp | RingOp | ProducerOp, compiler: Compiler) -> None:
    if isinstance(op, CombineOp):
        missing = "serialize-grid-reductions" if op.serial else "lower-reductions"
    else:
        missing = "lower-rings" if isinstance(op, RingOp) else "specialize-warps"
    raise IRError(f"{op.name} cannot run: the pass {missing} must expand it first", op.where)


@translate.register
def _let(op: LetOp, compiler: Compiler) -> None:
    compiler.declare(op.var, slot=compiler.index(op.value))


@translate.register
def _if(op: IfOp, compiler: Compiler) -> None:
    _branch(compiler, op.condition, op.then, op.otherwise)


def _branch(compiler: Compiler, condition: Expr, then: Block, otherwise: Block | None) -> None:
    holds, middle, end, outer = compiler.test(condition), Label(), Label(), compiler.exit
    if otherwise is None or otherwise.is_empty:
        middle = end

    def enter(strand: Strand) -> int | None:
        lanes = strand.lanes
        strand.lanes = taken = lanes.where(strand.slots[holds])
        strand.branches.append((lanes, lanes if middle is end else lanes.without(taken)))
        return None if taken.count else middle.position

    def switch(strand: Strand) -> int | None:
        strand.lanes = strand.branches[-1][1]
        return None if strand.lanes.count else end.position

    def leave(strand: Strand) -> int | None:
        strand.lanes = strand.branches.pop()[0]
        return None if strand.lanes.count else outer.position

    compiler.emit(enter)
    compiler.exit = middle
    compiler.translate(then)
    if otherwise is not None and middle is not end:
        compiler.emit(middle)
        compiler.emit(switch)
        compiler.exit = end
        compiler.translate(otherwise)
    compiler.exit = outer
    compiler.emit(end)
    compiler.emit(leave)


@translate.register
def _for(op: ForOp, compiler: Compiler) -> None:
    """Where threads disagree on the extent, it runs to the largest, under a condition."""
    extent, counter, limit = compiler.index(op.extent), compiler.slot(), compiler.slot()
    top, end = Label(), Label()

    def start(strand: Strand) -> int | None:
        slots = strand.slots
        trips = slots[extent]
        slots[counter] = 0
        slots[limit] = int(strand.lanes.pick(trips).max()) if varies(trips) else trips
        return None if slots[limit] > 0 else end.position

    def repeat(strand: Strand) -> int | None:
        slots = strand.slots
        slots[counter] += 1
        return top.position if slots[counter] < slots[limit] else None

    compiler.emit(start)
    compiler.emit(top)
    unbounded = loop_var(f"{op.var}.trip", op.extent.hi)
    compiler.declare(op.var, unbounded, slot=counter)
    compiler.loops.append(counter)
    guard = TRUE if is_size(op.extent) else less(unbounded, op.extent)
    if guard is TRUE:
        compiler.translate(op.body)
    else:
        _branch(compiler, guard, op.body, None)
    compiler.loops.pop()
    compiler.emit(repeat)
    compiler.emit(end)

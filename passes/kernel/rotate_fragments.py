"""After `rotate-fragments`, a loop of `mma.sync` loads a slice of K while it multiplies another.

A *fragment* is a thread's share of an operand, which `ldmatrix` brings into its registers. The
fragments get two sets of registers, and the last slice of a step is multiplied in the next step. So
the tensor cores have work while a warp waits at the ring's barrier and for its first fragments.
The set that the first step multiplies holds zeros.

    kernel.for k < n {                      zero(set 1)
      kernel.barrier block                  kernel.for k < n {
      fill(k + 3)                             kernel.barrier block
      kernel.for s < 2 as unroll {            load(k, 0) to set 0; multiply(set 1)
        load(k, s); multiply                  load(k, 1) to set 1; fill(k + 3); multiply(set 0)
      }                                     }
    }                                       multiply(set 1)

It applies where the rest of the loop only fills rings by `cp.async`, and registers suffice.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from fuser.dialects.index import Var, const, flatten
from fuser.dialects.kernel.control import ForOp, FuncOp, IfOp, extent_of, size_of
from fuser.dialects.kernel.instructions import WORD
from fuser.dialects.kernel.memory import AllocOp, AsyncCopyOp, MemoryOp, alloc_of
from fuser.dialects.kernel.sync import CommitOp
from fuser.dialects.kernel.tiles import LdMatrixOp, MmaOp
from fuser.dialects.navigation import ancestors, block_of, reindex, replace, users
from fuser.dialects.op import Op, ops_in, walk
from fuser.dialects.target import REGISTERS
from fuser.passes.kernel.common.edits import clone, declared_in, detached
from fuser.passes.kernel.emitter import Emitter

MOST_REGISTERS = 255
ADDRESS_REGISTERS = 32
"""About how many registers a thread needs beside those of its buffers."""

Fragments = dict[AllocOp, list[Var]]
"""Each buffer of fragments, and the loops inside a slice that load it anew."""


@dataclass(frozen=True)
class RotateFragments(ModulePass):
    name = "rotate-fragments"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            for loop in walk(func, ForOp) if walk(func, LdMatrixOp) else ():
                slices = _slices_of(loop)
                if slices and (fragments := _fragments(slices)) and _fits(func, loop, fragments):
                    _rotate(func, loop, slices, fragments)


def _slices_of(loop: ForOp) -> ForOp | None:
    """The loop over the slices of one step, if the step does nothing else but fill its rings."""
    body = ops_in(loop.body)
    working = [op for op in body if not all(isinstance(x, AsyncCopyOp) for x in walk(op, MemoryOp))]
    if loop.kind != "serial" or len(working) != 1 or not isinstance(slices := working[0], ForOp):
        return None
    is_plain = all(isinstance(op, ForOp | LdMatrixOp | MmaOp) for op in walk(slices, Op))
    is_plain &= all(op.kind == "unroll" and not op.extent.vars for op in walk(slices, ForOp))
    of_step = declared_in(loop) - declared_in(slices)
    may_move = all(of_step.isdisjoint(e.vars) for x in walk(slices, MmaOp) for e in x.exprs())
    return slices if is_plain and may_move and slices.extent.hi % 2 == 0 else None


def _fragments(slices: ForOp) -> Fragments:
    """The operands of the products; none unless one `ldmatrix` loads each just before its uses."""
    order, found = walk(slices, MemoryOp), Fragments()
    for buffer in (x for product in walk(slices, MmaOp) for x in (product.a, product.b)):
        load, *readers = own = [op for op in order if op in users(buffer)]
        alloc = alloc_of(buffer)
        if alloc is None or len(own) < len(users(buffer)) or not isinstance(load, LdMatrixOp):
            return {}
        common = [op for op in ancestors(load) if all(op.is_ancestor(x) for x in readers)]
        around = [op.var for op in common if isinstance(op, ForOp)]
        is_loaded_alike = load.target_index.vars.isdisjoint(around)
        if not is_loaded_alike or any(buffer in x.writes for x in readers):
            return {}
        found[alloc] = around[: around.index(slices.var)]
    return found


def _fits(func: FuncOp, loop: ForOp, fragments: Fragments) -> bool:
    """Whether a thread has registers for both sets, beside the other buffers that the loop sees."""
    allocs = (
        x for x in walk(func, AllocOp) if block_of(x).is_ancestor(loop) and x not in fragments
    )
    held = sum(x.bytes for x in allocs if x.array.memory == "local")
    held += sum(2 * size_of(around).hi * x.bytes for x, around in fragments.items())
    most = REGISTERS // (func.launch.threads * max(func.resident, 1))
    return held // WORD + ADDRESS_REGISTERS <= min(most, MOST_REGISTERS)


def _rotate(func: FuncOp, loop: ForOp, slices: ForOp, fragments: Fragments) -> None:
    emit = Emitter(func, Block())
    for old, around in fragments.items():
        size, each = old.array.size, size_of(around) * old.array.size
        new = emit.alloc("fragments", 2 * each, old.array.dtype).result
        start = slices.var % 2 * each + flatten(around, [*map(extent_of, around)]) * size
        for user in users(old.result):
            reindex(user, old.result, functools.partial(operator.add, start))
        old.result.replace_all_uses_with(new)
        replace(old, [])
        with emit.each("element", each) as at:
            emit.store([emit.constant(0, old.array.dtype)], [new], each + at)
    emit.move_before(loop)

    def part(kind: type[Op], at: int) -> list[Op]:
        """The loads or the products of one slice."""
        kept = {op for inner in walk(slices, kind) for op in (inner, *ancestors(inner))}
        return clone(ops_in(slices.body), {slices.var: const(at)}, kept)

    count = slices.extent.hi
    loads, products = ([part(kind, s) for s in range(count)] for kind in (LdMatrixOp, MmaOp))
    block_of(loop).insert_ops_after(products[-1], loop)
    step = [*loads[0], *part(MmaOp, count - 1), *loads[1], *_take_fill(slices), *products[0]]
    for s in range(2, count):
        step += [*loads[s], *products[s - 1]]
    replace(slices, step)


def _take_fill(slices: ForOp) -> list[Op]:
    """Detaches the copies just before the slices. They may land late, so they may start late."""
    ops = ops_in(block_of(slices))
    fill = itertools.takewhile(_only_copies, reversed(ops[: ops.index(slices)]))
    return [*map(detached, fill)][::-1]


def _only_copies(top: Op) -> bool:
    return all(isinstance(op, ForOp | IfOp | AsyncCopyOp | CommitOp) for op in walk(top, Op))

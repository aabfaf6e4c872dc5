"""After `keep-packed`, narrow floats that are read before and after an exchange are pinned.

An exchange is an op that threads run together, such as a shuffle or a barrier. Without the pin, the
CUDA compiler would widen the values once and keep them as float32, in twice as many registers.

    ... kernel.load %row[i] ...                 ... kernel.load %row[i] ...
    kernel.shuffle %sum xor 1                   kernel.shuffle %sum xor 1
    ... kernel.load %row[i] ...                 kernel.pin %row
                                                ... kernel.load %row[i] ...
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.kernel.memory import AllocOp, LoadOp, Transfer, written_by
from fuser.dialects.kernel.sync import Collective
from fuser.dialects.kernel.tiles import PinOp
from fuser.dialects.navigation import users
from fuser.dialects.op import ops_in, walk


@dataclass(frozen=True)
class KeepPacked(ModulePass):
    name = "keep-packed"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in walk(op, FuncOp):
            packed = [alloc.result for alloc in walk(func, AllocOp) if _is_packed(alloc)]
            waits = walk(func, Collective)
            if packed and waits:
                _pin(func.body, packed)


def _is_packed(alloc: AllocOp) -> bool:
    is_narrow = alloc.array.memory == "local" and alloc.array.dtype.is_narrow_float
    return is_narrow and any(isinstance(user, Transfer) for user in users(alloc.result))


def _pin(block: Block, packed: Sequence[SSAValue]) -> None:
    widened: set[SSAValue] = set()
    waited: set[SSAValue] = set()
    for op in ops_in(block):
        loaded = {load.buffer for load in walk(op, LoadOp)}
        block.insert_ops_before([PinOp(b) for b in packed if b in loaded and b in waited], op)
        waited -= loaded
        widened = widened - written_by(op) | loaded
        if walk(op, Collective):
            waited |= widened
            for region in op.regions:
                _pin(region.block, packed)

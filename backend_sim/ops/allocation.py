"""Allocation of local and shared buffers."""

from __future__ import annotations

from xdsl.ir import SSAValue

from fuser.backend_sim.compiler import Compiler, Step, translate
from fuser.backend_sim.lanes import Strand
from fuser.backend_sim.ops.products import TileRegisters
from fuser.backend_sim.registers import Registers
from fuser.dialects.kernel.memory import AllocOp
from fuser.dialects.kernel.tiles import MmaOp
from fuser.dialects.navigation import users
from fuser.dialects.types import array_of


def name_of(buffer: SSAValue) -> str:
    return f"%{buffer.name_hint or array_of(buffer).memory}"


@translate.register
def _alloc(op: AllocOp, compiler: Compiler) -> Step | None:
    """A global buffer is made before the launch, like an argument."""
    result, name, array = compiler.value(op.result), name_of(op.result), op.array
    arena, loops = compiler.arena, tuple(compiler.loops)
    in_flight = any(isinstance(user, MmaOp) and user.queue for user in users(op.result))
    kind = TileRegisters if in_flight else Registers

    def local(strand: Strand) -> None:
        strand.slots[result] = kind(strand.wave, name, array, array.size.lo, strand.lanes)

    def shared(strand: Strand) -> None:
        iteration = tuple(strand.slots[counter] for counter in loops)
        strand.slots[result] = arena.allocate(strand.wave, op, name, iteration)

    return {"local": local, "shared": shared}.get(array.memory)

"""After `apply-swizzles`, every ordinary access of a swizzled buffer has its final index.

TMA and wgmma swizzle for themselves, and are left alone. An access of up to 16 aligned bytes stays
whole. The buffer keeps its `swizzle`, which now only says how it is aligned.

    %s = kernel.alloc : ... swizzle 128         %s = kernel.alloc : ... swizzle 128
    kernel.load %s[r * 64 + c * 8]              kernel.load %s[r * 64 + xor(c, r mod 8) * 8]
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import divides
from fuser.dialects.kernel.hopper import swizzled
from fuser.dialects.kernel.memory import AllocOp, MemoryOp
from fuser.dialects.navigation import reindex, users
from fuser.dialects.op import walk


@dataclass(frozen=True)
class ApplySwizzles(ModulePass):
    name = "apply-swizzles"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for alloc in walk(op, AllocOp):
            if not alloc.swizzle:
                continue
            array = alloc.array
            size = array.size * array.dtype.size
            if array.memory != "shared" or not divides(alloc.swizzle, size):
                raise ScheduleError(
                    f"a swizzle of {alloc.swizzle} bytes needs a shared buffer of whole rows, "
                    f"not a {array.memory} one of {size} bytes",
                    alloc.where,
                )
            move = functools.partial(swizzled, swizzle=alloc.swizzle, dtype=array.dtype)
            for user in users(alloc.result):
                if isinstance(user, MemoryOp) and not user.uses_async_proxy:
                    reindex(user, alloc.result, move)

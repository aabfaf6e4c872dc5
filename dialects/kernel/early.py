"""Kernel ops that run while the launch before their own may not have ended. They change no value.

From sm_90 on, a kernel may start before the one ahead of it in its stream has ended. It runs these
ops, and then waits for that one's writes.
"""

from __future__ import annotations

from fuser.dialects.fields import CONDITION, EXPR
from fuser.dialects.index import TRUE
from fuser.dialects.kernel.control import FuncOp
from fuser.dialects.op import Op, Operand, Prop
from fuser.dialects.types import array_of


class EarlyOp(Op):
    def verify_(self) -> None:
        leads = self.prev_op is None or isinstance(self.prev_op, EarlyOp)
        self.check(leads and isinstance(self.parent_op(), FuncOp), "must come first in kernel.func")


class AdmitNextOp(EarlyOp):
    """Once every block has come here, the next launch may start, as far as there is room for it."""

    name = "kernel.admit_next"
    syntax = ""


class PrefetchOp(EarlyOp):
    """Has L2 fetch the line with an element of an argument. That cannot make a later read stale."""

    name = "kernel.fetch_line"
    syntax = "$array[$index]{ if $mask}"
    array = Operand("array")
    index = Prop(EXPR)
    mask = Prop(CONDITION, TRUE)

    def verify_(self) -> None:
        super().verify_()
        self.check(array_of(self.array).memory == "global", "needs an array in global memory")


OPS: list[type[Op]] = [AdmitNextOp, PrefetchOp]

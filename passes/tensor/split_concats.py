"""Afterwards no concat has more than `MAX_PARTS` parts, so `segment` can bound a kernel's size.

    %y = tensor.concat (%x0, ..., %x39) along 0  ->  %a = tensor.concat (%x0, ..., %x19) along 0
                                                     %b = tensor.concat (%x20, ..., %x39) along 0
                                                     %y = tensor.concat (%a, %b) along 0

Lowering computes a concat's parts inside its users, so the nesting alone costs nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.tensor.builder import Builder
from fuser.dialects.tensor.views import ConcatOp
from fuser.passes.tensor.rewriting import Replacement, rewrite

MAX_PARTS = 32


@dataclass(frozen=True)
class SplitConcats(ModulePass):
    name = "split-concats"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, ConcatOp, _split)


def _split(b: Builder, op: ConcatOp) -> Replacement:
    parts = op.args
    if len(parts) <= MAX_PARTS:
        return None
    step = math.ceil(len(parts) / math.ceil(len(parts) / MAX_PARTS))
    runs = [b.concat(parts[i : i + step], op.axis) for i in range(0, len(parts), step)]
    return b.concat(runs, op.axis)

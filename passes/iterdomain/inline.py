"""After `inline`, each stage's depth is a number, and is legal.

A depth that a schedule asks for, or `most`, shrinks to the loops that the stage can share with all
of its consumers. Inside that depth, an unbound axis takes on the binding that they give it.

    %t = iterdomain.stage "t" ... loops [i, r] inline most      ... loops [i: BIDx, r] inline 1
    %s = iterdomain.stage "sum of t" ... loops [i: BIDx, r]
    iterdomain.stage "t / s" ... loops [i: BIDx, r]
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.passes.iterdomain.functions import schedules, stage_ops
from fuser.passes.iterdomain.nesting import inline_depths


@dataclass(frozen=True)
class Inline(ModulePass):
    name = "inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function, schedule in schedules(op):
            depths = inline_depths(schedule.stages)
            for stage, stage_op in zip(schedule.stages, stage_ops(function), strict=True):
                stage_op.depth, stage_op.loops = depths[stage], stage.loops

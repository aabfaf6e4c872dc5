"""After `auto-schedule`, every `iterdomain.func` has a schedule.

A scheduler takes the stages that one launch can do. If it leaves others, they become a function of
their own, which is scheduled next, so that no fusion is refused. Autotuning sets `variant`, which
gives the heuristics other numbers to aim for. With `tf32`, float32 matmuls run on the tensor cores.

    iterdomain.stage "sum" over [i, j] keeps [i]      iterdomain.stage "x_local" ...
        reduce [sum] loops [i, j]                     iterdomain.stage "sum" ... loops
                                                          [i: BIDx, joi: TIDx, ji: vectorize]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import Var
from fuser.dialects.iterdomain.stages import FuncOp
from fuser.dialects.module import add_note
from fuser.dialects.op import ops_in
from fuser.dialects.target import target_of
from fuser.passes.iterdomain.alignment import unify_axes
from fuser.passes.iterdomain.functions import load, save
from fuser.passes.iterdomain.plain_stages import inline_plain_stages
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.schedulers import chain, matmul
from fuser.passes.iterdomain.schedulers.knobs import KNOBS, Knobs
from fuser.passes.iterdomain.schedulers.pointwise import schedule_pointwise
from fuser.passes.iterdomain.schedulers.reduction import schedule_reductions
from fuser.passes.iterdomain.split_launches import plan_launches, separate
from fuser.passes.iterdomain.stage import Stage

VARIANTS = len(KNOBS)
_SCHEDULED = (
    "memory", "via", "instruction", "delayed", "in_turn", "depth", "layout", "padding",
    "swizzle_bytes", "buffers", "specialized", "serial", "launch",
)  # fmt: skip
"""The fields of a stage that primitives set, other than its loops."""


@dataclass(frozen=True)
class AutoSchedule(ModulePass):
    name = "auto-schedule"
    variant: int = 0
    tf32: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not 0 <= self.variant < VARIANTS:
            last = VARIANTS - 1
            raise ScheduleError(f"auto-schedule has variants 0 to {last}, not {self.variant}")
        pending = [f for f in ops_in(op.body.block) if isinstance(f, FuncOp) and not f.schedule]
        later: set[FuncOp] = set()
        for function in pending:
            schedule = load(function, target_of(op))
            _start_afresh(schedule)
            is_unscheduled = _schedule(schedule, KNOBS[self.variant], self.tf32, function in later)
            for note in schedule.notes:
                add_note(op, note)
            launches = plan_launches(schedule)
            if len(launches) <= 1:
                save(function, schedule)
                continue
            for at, part in enumerate(separate(op, function, schedule, launches)):
                if is_unscheduled(at, launches[at]):
                    part.schedule, part.resident = "", 0
                    pending.append(part)
                    later.update([part] * (at > 0))


def _schedule(
    schedule: Schedule, knobs: Knobs, tf32: bool, is_later: bool
) -> Callable[[int, Sequence[Stage]], bool]:
    """Runs the scheduler that suits the fusion.

    The result tells whether a launch, given by its number and its stages, still needs a schedule.
    """
    schedule.author, complete = "automatic", False
    multiplies = any(stage.matmul for stage in schedule.stages)
    if multiplies and matmul.accepts(schedule):
        matmul.schedule_matmuls(schedule, matmul.MatmulOptions(tf32=tf32), knobs.runner_up)
        schedule.settle()
        return lambda at, stages: at > 0 and not any(stage.matmul for stage in stages)
    if multiplies and (stream := chain.schedule_chain(schedule, knobs, tf32)):
        schedule.settle()
        first = stream.firsts[0]
        return lambda at, stages: first not in stages
    if schedule.reductions:
        complete = schedule_reductions(schedule, knobs)
    else:
        alike: dict[frozenset[Var], list[Stage]] = {}
        for stage in schedule.stages:
            alike.setdefault(frozenset(stage.domain), []).append(stage)
        for stages in alike.values():
            schedule_pointwise(schedule.fuse(stages), knobs, backwards=is_later)
    schedule.settle()
    return lambda at, stages: at > 0 and not complete


def _start_afresh(schedule: Schedule) -> None:
    """Leaves only reductions and outputs, each with a plain loop for each axis."""
    fresh = Stage(schedule, "", (), (), ())
    for stage in schedule.stages:
        for name in _SCHEDULED:
            setattr(stage, name, getattr(fresh, name))
        stage.reset_loops()
        if not set(stage.keeps) <= set(stage.domain):
            raise stage.error("is half of an rfactor; mark its function `schedule manual`")
        if stage.running is not None:
            raise stage.error("is a running reduction; mark its function `schedule manual`")
    if inline_plain_stages(schedule):
        unify_axes(schedule, by_extent=True)

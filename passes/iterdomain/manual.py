"""Runs a user's schedule, a function of a `Schedule`, on the first fusion that a program calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.index import ONE, ZERO, Var
from fuser.dialects.iterdomain.stages import Loop
from fuser.dialects.op import Op, walk
from fuser.dialects.tensor.host import CallOp
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.functions import save, schedules
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.stage import Stage


@dataclass(frozen=True)
class ManualSchedule(ModulePass):
    name = "manual-schedule"
    plan: Callable[[Schedule], object]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        calls = walk(op, CallOp)
        for function, schedule in schedules(op):
            if calls and calls[0].callee == function.sym_name:
                given = [not isinstance(arg.owner, Op) for arg in calls[0].args]
                schedule.inputs = [a for a, g in zip(schedule.arguments, given, strict=True) if g]
                _present(schedule)
                schedule.author = "manual"
                self.plan(schedule)
                schedule.settle()
                save(function, schedule)


def _present(schedule: Schedule) -> None:
    """Gives arguments the axes of their readers, and lets a reduction stand for its finisher."""
    for argument in schedule.inputs:
        _borrow_axes(argument)
    shown = {stage: stage for stage in schedule.stages}
    for reduction in schedule.reductions:
        consumers = schedule.consumers(reduction)
        if len(consumers) == 1 and _finishes(consumers[0], reduction):
            reduction.finisher = finisher = consumers[0]
            finisher.substitute({a: ZERO for a in finisher.domain if a not in reduction.keeps})
            finisher.domain = reduction.keeps
            reduction.label, finisher.label = finisher.label, f"{finisher.label}_result"
            _keep_only(finisher, reduction.keeps)
            shown[finisher] = reduction
    schedule.outputs = [shown[stage] for stage in schedule.stages if stage.writes]


def _borrow_axes(argument: Stage) -> None:
    schedule = argument.schedule
    assert argument.array is not None
    reads = [r for stage in schedule.stages for r in stage.reads if r.source is argument]
    axes: list[Var] = []
    for dim, extent in enumerate(argument.array.shape):
        whole = (
            e for read in reads if isinstance(e := read.index[dim], Var) and e.extent is extent
        )
        borrowed = next((axis for axis in whole if axis not in axes), None)
        axes.append(schedule.axes.root(extent, "a") if borrowed is None else borrowed)
    argument.domain = argument.keeps = tuple(axes)
    argument.loops = tuple(map(Loop, axes))


def _finishes(stage: Stage, reduction: Stage) -> bool:
    """Whether `stage` is just the reduction's result: cast, divided by a count, or with more 1s."""

    def long(axes: tuple[Var, ...]) -> set[Var]:
        return {axis for axis in axes if axis.extent is not ONE}

    if stage.reducers or long(stage.domain) != long(reduction.keeps):
        return False
    for node in values.postorder([*stage.values, *stage.writes]):
        if node.op == "read":
            pairs = zip(node.index, reduction.keeps, strict=False)
            if node.source is not reduction or any(
                e is not a and a.extent is not ONE for e, a in pairs
            ):
                return False
        elif node.op == "apply" and node.detail != "div":
            return False
    return True


def _keep_only(stage: Stage, keeps: tuple[Var, ...]) -> None:
    """Changes the axes that index a stage to `keeps`, which differ only in those of extent 1."""
    for reader in stage.schedule.consumers(stage):
        shorter = {}
        for read in reader.reads:
            if read.source is stage:
                at = dict(zip(stage.keeps, read.index, strict=True))
                shorter[read] = read.with_(index=tuple(at.get(axis, ZERO) for axis in keeps))
        reader.replace(shorter)
    stage.keeps, stage.loops = keeps, tuple(map(Loop, keeps))

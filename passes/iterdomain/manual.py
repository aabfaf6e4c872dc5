"""Runs a user's schedule, a function of a `Schedule`, on the first fusion that a program calls."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fuser.dialects.errors import FuserError, ScheduleError, warn
from fuser.dialects.index import ONE, ZERO, Var
from fuser.dialects.iterdomain.stages import Loop
from fuser.dialects.op import Op, walk
from fuser.dialects.tensor.host import CallOp
from fuser.passes.iterdomain import tensor_cores, values
from fuser.passes.iterdomain.functions import flaw_in_loops, save, schedules
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.stage import Stage
from fuser.passes.iterdomain.values import Value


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
                attached = _present(schedule)
                plain = _copies_of_tags(schedule)
                schedule.author = "manual"
                self._run_plan(schedule)
                for stage in list(schedule.stages):
                    _check_walk(stage)
                    if stage.delayed or stage.in_turn:
                        _prepare_overlap(stage)
                attached += [s for s, state in plain.items() if (s.loops, s.producers) == state]
                schedule.settle()
                for output in attached:
                    _attach(output)
                for stage in schedule.stages:
                    _check_loops(stage)
                save(function, schedule)

    def _run_plan(self, schedule: Schedule) -> None:
        try:
            self.plan(schedule)
        except FuserError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            where = f"{frames[0].filename}:{frames[0].lineno}" if frames else ""
            message = f"the schedule raised {type(error).__name__}: {error}"
            raise ScheduleError(message, where) from error


def _check_walk(stage: Stage) -> None:
    """A sum that `fuser.stream` rescales, or lets skip tiles, needs the loop over those tiles."""
    for note in (note for value in stage.values for note in values.notes_on(value).values()):
        if dict(stage.loops).get(note.detail) != "serial":
            raise stage.error(
                "needs a serial loop over the tiles of fuser.stream; split its streamed axis by "
                "`columns`, and leave the outer part as it is",
                note.detail,
            )


def _check_loops(stage: Stage) -> None:
    """Primitives that are each allowed may together leave loops that cannot be run."""
    if flaw := flaw_in_loops(stage):
        raise stage.error(
            f"{flaw}; after merging a kept axis with a reduced one, only bind the result to "
            "threads, and after rfactor, do not reset the loops of the new stage"
        )


def _prepare_overlap(product: Stage) -> None:
    """Readies a product for `delay` or `take_turns`, or warns that they will have no effect.

    Loads that follow each other share one ring. So those of a delayed product move down to it,
    away from those of the first product, whose slots are freed an iteration earlier.
    """
    schedule, subject = product.schedule, f'stage "{product.label}"'
    if not tensor_cores.multiplies(product) or not tensor_cores.instruction_of(product).queue:
        reason = "only wgmma runs in the background, and this product does not use it"
        warn(f"{subject}: delay and take_turns have no effect, since {reason}", product.where)
        return
    for tile in product.producers if product.delayed else ():
        if tile.specialized and schedule.consumers(tile) == [product]:
            schedule.stages.remove(tile)
            schedule.stages.insert(schedule.stages.index(product), tile)
        elif tile.memory == "shared" and tile.depth:
            remedy = f'make "{tile.label}" a warp-specialised ring that nothing else reads'
            warn(f"{subject}: delay has no effect; {remedy}", product.where)


def _present(schedule: Schedule) -> list[Stage]:
    """Makes the stages look as the manual describes them.

    Arguments get the axes of their readers, and a reduction takes the name and the place of the
    stage that only finishes it. If that stage is an output and others read the reduction too, it
    cannot be hidden. Such outputs are returned, to be attached once the schedule has run.
    """
    for argument in schedule.inputs:
        _borrow_axes(argument)
    shown, attached = {stage: stage for stage in schedule.stages}, []
    for reduction in schedule.reductions:
        consumers = schedule.consumers(reduction)
        finishers = [stage for stage in consumers if _finishes(stage, reduction)]
        if not finishers:
            continue
        finisher = min(finishers, key=lambda stage: bool(stage.writes))  # A tag, if there is one.
        shown[finisher] = reduction
        if finisher.writes and len(consumers) > 1:
            attached.append(finisher)
            continue
        _take_axes(finisher, reduction)
        _pass_on(reduction, finisher)
        reduction.finisher = finisher
        reduction.label, finisher.label = finisher.label, f"{finisher.label}_result"
    schedule.outputs = [shown[stage] for stage in schedule.stages if stage.writes]
    return attached


def _pass_on(reduction: Stage, finisher: Stage) -> None:
    """Makes the other readers of `reduction` find its values in `finisher`."""
    schedule, offset = reduction.schedule, len(finisher.values)
    if others := [stage for stage in schedule.consumers(reduction) if stage is not finisher]:
        finisher.values = [*finisher.values, *reduction.read_all()]
        for reader in others:
            reader.redirect(reduction, finisher, offset)
        schedule.stages.remove(finisher)
        schedule.stages.insert(schedule.stages.index(reduction) + 1, finisher)


def _copies_of_tags(schedule: Schedule) -> dict[Stage, tuple[tuple[Loop, ...], list[Stage]]]:
    """The outputs that only store another stage, each with its present loops and producers.

    If these are the same after the schedule has run, the schedule has left that output alone.
    """
    return {
        stage: (stage.loops, stage.producers)
        for stage in schedule.outputs
        if stage.is_copy and stage.producers
    }


def _attach(output: Stage) -> None:
    """Runs an output that has no schedule of its own in the loops of the stage that it stores."""
    source, *others = output.producers
    if not others and _finishes(output, source):
        depth = source.depth
        _take_axes(output, source)
        output.schedule.follow(output, source)
        if source.memory != "local" or output.schedule.consumers(source) != [output]:
            source.depth = depth


def _borrow_axes(argument: Stage) -> None:
    """Gives each dimension the axis of a reader that walks it whole, or else a new axis."""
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


def _finishes(stage: Stage, source: Stage) -> bool:
    """Whether `stage` only casts `source`, scales it, takes its root, or adds axes of extent 1."""

    def long(axes: tuple[Var, ...]) -> set[Var]:
        return {axis for axis in axes if axis.extent is not ONE}

    if stage.reducers or long(stage.domain) != long(source.keeps):
        return False
    derived: set[Value] = set()
    for node in values.postorder([*stage.values, *stage.writes]):
        if node.op == "read":
            pairs = zip(node.index, source.keeps, strict=False)
            if node.source is not source or any(
                e is not a and a.extent is not ONE for e, a in pairs
            ):
                return False
        elif derived.isdisjoint(node.args):
            continue
        elif node.op == "apply":
            # A division by a constant arrives as fma(x, high, x * low).
            scales = node.detail == "fma" and node.args[2] in derived
            if not scales and node.detail not in ("div", "mul", "sqrt"):
                return False
        derived.add(node)
    return True


def _take_axes(stage: Stage, source: Stage) -> None:
    """Gives a stage the kept axes of `source`, which differ only in those of extent 1."""
    stage.substitute({axis: ZERO for axis in stage.domain if axis not in source.keeps})
    for reader in stage.schedule.consumers(stage):
        shorter = {}
        for read in reader.reads:
            if read.source is stage:
                at = dict(zip(stage.keeps, read.index, strict=True))
                shorter[read] = read.with_(index=tuple(at.get(a, ZERO) for a in source.keeps))
        reader.replace(shorter)
    stage.domain = stage.keeps = source.keeps
    stage.loops = tuple(map(Loop, source.keeps))

"""nvFuser's schedule methods. Each call is recorded, then replayed on a `fuser.Schedule`.

A tensor that the calls name becomes a stage. Any other is computed inside its consumers.
"""

from __future__ import annotations

import enum
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser.dialects.errors import ScheduleError
from fuser.dialects.iterdomain.stages import BLOCK_KINDS
from fuser.dialects.kernel.hopper import CHUNK
from fuser.nvfuser.errors import DefinitionError, MissingOpError
from fuser.passes.iterdomain import checks
from fuser.passes.iterdomain.schedule import Schedule
from fuser.passes.iterdomain.stage import Stage
from fuser.tracing.session import where


class ParallelType(enum.Enum):
    """Each value is the kind that fuser binds an axis to."""

    grid_x = "BIDx"
    grid_y = "BIDy"
    grid_z = "BIDz"
    block_x = "TIDx"
    block_y = "TIDy"
    block_z = "TIDz"
    serial = "serial"
    tma = "bulk"
    unroll = "unroll"
    unswitch = "unswitch"
    vectorize = "vectorize"


class MemoryType(enum.Enum):
    local = "local"
    shared = "shared"
    global_ = "global"


class LoadStoreOpType(enum.Enum):
    set = None
    cp_async = "cp.async"
    tma = "tma"


class Stages(dict["Schedulable", Stage]):
    """The stage of each tensor that a schedule may name."""

    def __missing__(self, tensor: Schedulable) -> Stage:
        raise ScheduleError(f"{tensor!r} has no stage; only a real tensor can be scheduled")


Step = Callable[[Schedule, Stages], object]


@dataclass
class Plan:
    """The calls so far, each with its line, and the tensors that they name."""

    steps: list[tuple[Step, str]] = field(default_factory=list)
    named: set[Schedulable] = field(default_factory=set)
    transforms: Counter[Schedulable] = field(default_factory=Counter)
    """For each tensor, how many calls may have moved its loops to other positions."""

    def add(self, step: Step, *tensors: Schedulable) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Schedulable) or tensor.plan is not self:
                raise DefinitionError(f"{tensor!r} is not a tensor of this definition", where())
        self.steps.append((step, where()))
        self.named.update(tensors)

    def apply(self, schedule: Schedule, stages: Stages) -> None:
        for step, line in self.steps:
            try:
                step(schedule, stages)
            except ScheduleError as error:
                raise ScheduleError(error.message, line) from None
        for stage in schedule.stages:  # In nvFuser, an axis on blocks takes no room in a buffer.
            on_blocks = {axis for axis, kind in stage.loops if kind in BLOCK_KINDS}
            stage.layout = tuple(axis for axis in stage.layout if axis not in on_blocks)


@dataclass(frozen=True)
class IterDomain:
    """An axis of a tensor, known by its position after so many `transforms` of that tensor."""

    tensor: Schedulable
    index: int
    transforms: int = 0

    @property
    def position(self) -> int:
        if self.transforms != self.tensor.plan.transforms[self.tensor]:
            stale = f"the loops of {self.tensor!r} have changed since this axis was taken"
            raise DefinitionError(f"{stale}; take it again with `axis`", where())
        return self.index

    def parallelize(self, parallel_type: ParallelType) -> None:
        position, kind = self.position, ParallelType(parallel_type).value
        self.tensor.on_stage(lambda stage: stage.parallelize(position, kind))

    def is_reduction(self) -> bool:
        if self.transforms:
            remedy = "ask the axes of get_logical_domain()"
            raise DefinitionError(f"is_reduction is not known after a transform; {remedy}", where())
        return bool(self.tensor.reduced) and self.tensor.reduced[self.index]


@dataclass(frozen=True)
class LoopDomain:
    """All the loops of a tensor. How many they are is known only when the schedule is replayed."""

    tensor: Schedulable

    def __getitem__(self, position: int) -> IterDomain:
        return self.tensor.axis(position)

    def __iter__(self) -> Any:
        raise DefinitionError("a loop domain can be indexed, but not iterated over", where())


class Schedulable:
    """The methods that tensors and their caches share."""

    reduced: tuple[bool, ...] = ()

    @property
    def plan(self) -> Plan:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        raise _missing(f"a tensor's `{name}`")

    def on_stage(self, action: Callable[[Stage], object]) -> Any:
        self.plan.add(lambda schedule, stages: action(stages[self]), self)
        return self

    def _transform(self, action: Callable[[Stage], object]) -> Any:
        self.plan.transforms[self] += 1
        return self.on_stage(action)

    def _derived(self, make: Callable[[Stage], Stage]) -> Schedulable:
        derived = _Derived(self)
        self.plan.transforms[derived] = self.plan.transforms[self]
        self.plan.add(lambda schedule, stages: stages.update({derived: make(stages[self])}), self)
        return derived

    def axis(self, index: int) -> IterDomain:
        return IterDomain(self, index, self.plan.transforms[self])

    def get_logical_domain(self) -> list[IterDomain]:
        """The axes before any transform. A reduction's include those that it reduces."""
        return [IterDomain(self, index) for index in range(len(self.reduced) or self.ndim)]

    def get_loop_domain(self) -> LoopDomain:
        return LoopDomain(self)

    def split(self, axis: int, factor: int, inner_split: bool = True) -> Any:
        return self._transform(lambda stage: stage.split(axis, factor, inner_split))

    def inner_split(self, axis: int, factor: int) -> Any:
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> Any:
        return self.split(axis, factor, False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> Any:
        """The merged axis takes the place of whichever of the two comes first."""

        def merge(stage: Stage) -> None:
            outer = checks.position(stage, axis_o)
            inner = checks.position(stage, axis_o + 1 if axis_i is None else axis_i)
            rest = [n for n in range(len(stage.loops)) if n not in (outer, inner)]
            at = min(outer, inner)
            stage.reorder([*rest[:at], outer, inner, *rest[at:]]).merge(at)

        return self._transform(merge)

    def reorder(self, old2new: Mapping[int, int] | Sequence[int]) -> Any:
        """Moves the given axes to new positions. The others keep their order."""
        moves = dict(old2new) if isinstance(old2new, Mapping) else dict(enumerate(old2new))

        def reorder(stage: Stage) -> None:
            axes, place = range(len(stage.loops)), functools.partial(checks.position, stage)
            placed = {place(new): place(old) for old, new in moves.items()}
            rest = (axis for axis in axes if axis not in placed.values())
            stage.reorder([placed[at] if at in placed else next(rest) for at in axes])

        return self._transform(reorder)

    def swizzle(self, x: int, y: int) -> Any:
        """In a tile that TMA moves, `y` counts pieces of 16 bytes, and TMA swizzles them."""

        def swizzle(stage: Stage) -> None:
            if stage.via == "tma":
                stage.set_layout(
                    [], swizzle=CHUNK * stage.loops[checks.position(stage, y)].extent.hi
                )
            else:
                stage.swizzle(x, y)

        return self.on_stage(swizzle)

    def rfactor(self, axes: Sequence[int]) -> Schedulable:
        self.plan.transforms[self] += 1
        return self._derived(lambda stage: stage.rfactor(axes))

    def cache_after(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> Schedulable:
        return self._derived(lambda stage: stage.cache_after().copy_via(op_type.value))

    def cache_before(self, op_type: LoadStoreOpType = LoadStoreOpType.set) -> Schedulable:
        def cache(stage: Stage) -> Stage:
            early = stage.cache_before()
            stage.copy_via(op_type.value)
            return early

        return self._derived(cache)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        self.on_stage(lambda stage: stage.set_memory(memory_type.value))

    def set_allocation_domain(
        self, new_allocation_domain: LoopDomain | Sequence[IterDomain], new_contiguity: Any = True
    ) -> None:
        """Orders the buffer's axes. It is always dense, whatever `new_contiguity` says."""
        domain = new_allocation_domain
        given = None if isinstance(domain, LoopDomain) else [axis.position for axis in domain]
        self.on_stage(lambda x: x.set_layout(given or range(len(x.loops)), 0, x.swizzle_bytes))


@dataclass(frozen=True, eq=False)
class _Derived(Schedulable):
    """A cache of `source`, or its partial reduction."""

    source: Schedulable

    def __repr__(self) -> str:
        return f"a stage made from {self.source!r}"

    @property
    def plan(self) -> Plan:
        return self.source.plan

    @property
    def ndim(self) -> int:
        return self.source.ndim


class Scheduler:
    """`fd.sched`: the calls that concern several tensors."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __getattr__(self, name: str) -> Any:
        raise _missing(f"fd.sched.{name}")

    def _add(
        self,
        action: Callable[[Schedule, Stage, list[Stage] | None], object],
        reference: Schedulable,
        selected: Iterable[Schedulable],
    ) -> None:
        chosen = list(selected)

        def step(schedule: Schedule, stages: Stages) -> None:
            action(schedule, stages[reference], [stages[x] for x in chosen] or None)

        self._plan.add(step, reference, *chosen)

    def transform_like(
        self, reference_tv: Schedulable, selected_tensors: Iterable[Schedulable] = ()
    ) -> None:
        chosen, every = list(selected_tensors), {*self._plan.named, *self._plan.transforms}
        self._add(Schedule.transform_like, reference_tv, chosen)
        self._plan.transforms.update(({*chosen} or every) - {reference_tv})

    def parallelize_like(
        self,
        reference_tv: Schedulable,
        pos: int = -1,
        selected_tensors: Iterable[Schedulable] = (),
        selected_parallel_types: Collection[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        """Repeats the bindings of the first `pos` loops, or only those of the selected types.

        No axis is padded here, so `propagate_padding` has no effect.
        """
        kinds = {ParallelType(kind).value for kind in selected_parallel_types or ParallelType}

        def parallelize(schedule: Schedule, reference: Stage, chosen: list[Stage] | None) -> None:
            loops = reference.loops
            outer = loops[: pos % (len(loops) + 1)]
            reference.loops = tuple(loop for loop in outer if loop.kind in kinds)
            schedule.parallelize_like(reference, chosen)
            reference.loops = loops

        self._add(parallelize, reference_tv, selected_tensors)

    def bounded_transform_backward(
        self,
        start: Schedulable,
        pos: int,
        to: Sequence[Schedulable],
        propagate_parallel_type: bool = False,
    ) -> None:
        """Repeats the loops of `start` on the tensors between it and those of `to`."""
        if pos != -1:
            raise DefinitionError("bounded_transform_backward: `pos` must be -1", where())

        def transform(schedule: Schedule, reference: Stage, ends: list[Stage] | None) -> None:
            between = list(reference.producers)
            for stage in between:
                if stage not in (ends or ()):
                    between += [x for x in stage.producers if x not in between]
            between = [stage for stage in between if stage not in (ends or ())]
            schedule.transform_like(reference, between)
            if propagate_parallel_type:
                schedule.parallelize_like(reference, between)

        self._add(transform, start, to)

    def inline_most(self, selected_tensors: Iterable[Schedulable] = ()) -> None:
        chosen = list(selected_tensors)

        def step(schedule: Schedule, stages: Stages) -> None:
            _only([stages[x] for x in chosen], schedule, schedule.inline_most)

        self._plan.add(step, *chosen)

    def inline_at(
        self,
        reference_tv: Schedulable,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Iterable[Schedulable] = (),
    ) -> None:
        """Inlining always stops where it is no longer legal, as with `best_effort`."""

        def inline(schedule: Schedule, reference: Stage, chosen: list[Stage] | None) -> None:
            _only(chosen, schedule, lambda: schedule.inline_at(reference, pos))

        self._add(inline, reference_tv, selected_tensors)

    def warp_specialize(
        self,
        tv: Schedulable,
        number_of_stages: int,
        prefetch_distance: int,
        parallel_type: ParallelType,
        num_registers: tuple[int, int] | None = None,
    ) -> None:
        """fuser places the producer, shares out the registers, and fetches as far as it can."""
        tv.on_stage(lambda stage: stage.circular_buffer(number_of_stages, warp_specialized=True))


def _missing(what: str) -> MissingOpError:
    return MissingOpError(f"{what} is not supported; docs/nvfuser.md lists what is", where())


def _only(chosen: list[Stage] | None, schedule: Schedule, inline: Callable[[], None]) -> None:
    """Inlines the `chosen` stages, or all if there are none."""
    kept = {stage: stage.depth for stage in schedule.stages if chosen and stage not in chosen}
    inline()
    for stage, depth in kept.items():
        stage.depth = depth

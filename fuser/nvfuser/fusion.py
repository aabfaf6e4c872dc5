"""`fd.fusion`: the inputs and outputs of a record, and its replay as a traced function."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fuser import tag
from fuser.dialects.dtypes import BOOL, F64, I64
from fuser.jitting.function import Jitted, jit
from fuser.jitting.lowered import Lowered
from fuser.nvfuser import pointwise, products, scripts
from fuser.nvfuser.dtypes import Scalar, cast
from fuser.nvfuser.errors import InputError
from fuser.nvfuser.record import Record, Statement, Value, number, traced_at
from fuser.nvfuser.scheduling import Stages
from fuser.passes.iterdomain.schedule import Schedule
from fuser.runtime.libraries.torch import TO_TORCH
from fuser.tracing import leaves
from fuser.tracing.pairs import Pair
from fuser.tracing.session import conform, spell, where
from fuser.tracing.tracer import Tracer

_SAMPLE_SIZE = 32
"""What stands for a size that is left open, when a kernel is printed before any call."""


@dataclass(frozen=True)
class Input:
    """In `shape`, -1 is any size. A tensor that `is_cpu` has no say in where the fusion runs."""

    value: Value
    shape: tuple[int, ...] = ()
    is_cpu: bool = False


@dataclass(frozen=True)
class Output:
    """It is written into `target`, or else returned with its `axes` in that order in memory."""

    value: Value
    target: Value | None
    axes: Sequence[int]
    where: str


@dataclass(eq=False)
class Fusion:
    """Two are equal if they have the same source, and no manual schedule."""

    record: Record = field(default_factory=Record)
    arguments: list[Input] = field(default_factory=list)
    results: list[Output] = field(default_factory=list)
    is_automatic: bool = False
    """Whether `schedule.schedule` has asked for an automatic schedule in place of a manual one."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fusion) or self.record.plan.steps or other.record.plan.steps:
            return self is other
        return self.source() == other.source()

    def __hash__(self) -> int:
        return hash(self.source())

    def inputs(self) -> list[Value]:
        return [argument.value for argument in self.arguments]

    def outputs(self) -> list[Value]:
        return [output.value for output in self.results]

    def vals(self) -> list[Value]:
        return list(self.record.values)

    def source(self) -> str:
        return scripts.definition(self.record)

    def print_math(self) -> str:
        """fuser's IR of the stages and their loops."""
        return self._lowered().ir("iterdomain")

    def print_kernel(self) -> str:
        """The CUDA that `manual_execute` would run."""
        return self._lowered().cuda

    def _lowered(self) -> Lowered:
        """The fusion as it is compiled for made-up inputs of the types that it was defined with."""
        samples: list[Any] = []
        for argument in self.arguments:
            value = argument.value
            if value.is_tensor():
                shape = [_SAMPLE_SIZE if size < 0 else size for size in argument.shape]
                parts = [2] * value.is_complex
                samples.append(torch.empty([*shape, *parts], dtype=TO_TORCH[value.element]))
            else:
                one = number(1, value.element)
                samples.append((one, one) if value.is_complex else one)
        samples += [1] * len(self.computed_sizes) + [torch.zeros(1, dtype=torch.int64)]
        return self.jitted(by_hand=not self.is_automatic).lower(*samples)

    def jitted(self, by_hand: bool, exact: bool = False, device: str | None = None) -> Jitted:
        def fusion(*inputs: Any) -> Any:
            return self._replay(inputs, by_hand, exact)

        if by_hand:  # An axis of any extent may be bound to threads, so sizes are static.
            return jit(fusion, schedule=self._schedule, dynamic=False, device=device)
        return jit(fusion, device=device)

    @property
    def multiplies(self) -> bool:
        return any(statement.name in products.NAMES for statement in self.record.statements)

    @property
    def needs_seed(self) -> bool:
        return any(statement.needs_seed for statement in self.record.statements)

    @property
    def computed_sizes(self) -> list[Value]:
        """The sizes that come from scalars by ops that a symbolic size does not have.

        A trace cannot know their values, so each call works them out first, in the simulator.
        """
        traced: set[Value] = set()
        for statement in self.scalar_statements:
            is_integral = all(x.element is I64 for x in (*statement.reads, statement.results))
            is_symbolic = is_integral and statement.name in pointwise.KEEP_SIZES_SYMBOLIC
            if not is_symbolic or not traced.isdisjoint(statement.reads):
                traced.add(statement.results)
        sizes = (x for statement in self.record.statements for x in statement.sizes)
        return list(dict.fromkeys(x for x in sizes if x in traced))

    @property
    def scalar_statements(self) -> list[Statement]:
        """The statements that depend on no tensor."""
        on_tensors = {value for value in self.record.values if value.is_tensor()}
        found = []
        for statement in self.record.statements:
            made = leaves(statement.results)
            if on_tensors.isdisjoint([*statement.reads, *made]):
                found.append(statement)
            else:
                on_tensors.update(made)
        return found

    def work_out_sizes(self, *scalars: Any) -> list[Any]:
        """Traces `computed_sizes` as a function of the scalar inputs."""
        given = [value for value in self.inputs() if value.is_scalar()]
        traced = self._constants()
        traced.update((value, _joined(value, x)) for value, x in zip(given, scalars, strict=True))
        for statement in self.scalar_statements:
            traced[statement.results] = statement.run(traced.__getitem__, None, 0)
        return [cast(np.rint(cast(traced[size], F64)), I64) for size in self.computed_sizes]

    def alias_of(self, output: Output) -> tuple[int, list[int] | None] | None:
        """For an output that is an input's memory: that input's position, and any new shape."""
        updates = {other.target: other.value for other in self.results if other.target}
        for position, argument in enumerate(self.inputs()):
            if argument in updates and output.value in (argument, updates[argument]):
                return None if output.value.order else (position, None)
        statement = next((s for s in self.record.statements if s.results is output.value), None)
        if statement is None or statement.name != "reshape" or output.value.is_complex:
            return None
        source, shape = (*statement.args, *statement.kwargs.values())
        if source not in self.inputs() or source in updates or statement.sizes:
            return None
        return self.inputs().index(source), list(shape)

    def _constants(self) -> dict[Value, Any]:
        return {x: x.constant for x in self.record.values if x.constant is not None}

    def _tagged(self) -> list[Value]:
        """The real values that the schedule names, less those that are stages without a tag."""
        named = self.record.plan.named - {*self.inputs(), *self._written()}
        return [x for x in self.record.values if x in named and not x.is_complex]

    def _written(self) -> list[Value]:
        """The kernel's outputs in its own order: the results, then each input's new value."""
        returned = [x.value for x in self.results if x.target is None and not self.alias_of(x)]
        return returned + [x.value for y in self.inputs() for x in self.results if x.target is y]

    def _passed(self) -> list[Value]:
        """The input behind each argument of a kernel that is scheduled by hand.

        A Python int or bool is a constant in such a kernel, and a complex scalar is two numbers.
        """
        passed: list[Value] = []
        for value in self.inputs():
            if value.is_tensor():
                passed.append(value)
            elif value.element not in (I64, BOOL):
                passed += [value] * (2 if value.is_complex else 1)
        return passed

    def _schedule(self, schedule: Schedule) -> None:
        inputs = zip(self._passed(), schedule.inputs, strict=False)
        stages = Stages((value, stage) for value, stage in inputs if value.is_tensor())
        stages.update(zip(self._written(), schedule.outputs, strict=False))
        stages.update({value: schedule[repr(value)] for value in self._tagged()})
        self.record.plan.apply(schedule, stages)

    def _replay(self, arguments: Sequence[Any], by_hand: bool, exact: bool) -> tuple[Any, ...]:
        """Traces the record on the inputs, the computed sizes, and perhaps a seed.

        If `exact`, all arithmetic is in float64, and no input is updated.
        """
        traced = self._constants()
        sizes = dict(zip(self.computed_sizes, arguments[len(self.arguments) :], strict=False))
        reduces = self.multiplies or any(any(x.reduced) for x in self.record.values)
        tagged = self._tagged() if by_hand else []

        def define(value: Value, x: Any) -> None:
            like = functools.partial(conformed, value)
            traced[value] = x.map(like) if isinstance(x, Pair) else like(x)
            if value in tagged:
                traced[value] = tag(traced[value], repr(value))

        def conformed(value: Value, x: Any) -> Any:
            if exact and isinstance(x, Tracer) and value.element.kind == "f":
                x = cast(cast(x, value.element) if value.element.is_narrow_float else x, F64)
            if isinstance(x, Tracer) and isinstance(x, Scalar) != value.is_scalar():
                pin, x = x.pin, (Scalar if value.is_scalar() else Tracer)(x.value)
                x.pin = pin
            return x

        for position, (defined, given) in enumerate(zip(self.arguments, arguments, strict=False)):
            x = _joined(defined.value, given)
            if defined.value.is_tensor():
                _check_tensor(position, x.re if isinstance(x, Pair) else x, defined)
            define(defined.value, x)
        seed = arguments[-1] if self.needs_seed else None
        for position, statement in enumerate(self.record.statements):
            as_sizes = {x: sizes[x] for x in statement.sizes if x in sizes}
            results = statement.run(ChainMap(as_sizes, traced).__getitem__, seed, position, reduces)
            for value, x in zip(leaves(statement.results), leaves(results), strict=True):
                if value is not None:
                    define(value, x)
        return self._finish(traced, exact)

    def _finish(self, traced: dict[Value, Any], exact: bool) -> tuple[Any, ...]:
        """Gives the outputs with their axes in memory order, and updates the aliased inputs."""
        results, updates = [], []
        for output in (x for x in self.results if x.target or self.alias_of(x) is None):
            with traced_at("add_output", output.where):
                x, dtype = traced[output.value], output.value.element
                dtype = F64 if exact and dtype.kind == "f" else dtype
                if isinstance(x, Pair):
                    parts = np.broadcast_arrays(cast(x.re, dtype), cast(x.im, dtype))
                    ordered = [np.transpose(part, output.axes) for part in parts]
                    results.append(np.stack(ordered, -1).copy())
                    continue
                x = cast(x, dtype)
                if output.target is None:
                    results.append(np.transpose(x, output.axes).copy())
                elif not exact:
                    updates.append((traced[output.target], x, output.where))
        for target, x, line in updates:
            with traced_at("add_output", line):
                target.assign(conform(x.value, target.place.shape))
        return tuple(results)


def _joined(value: Value, x: Any) -> Any:
    """What the ops get for an input. A complex one is passed as its real and imaginary parts."""
    if not value.is_complex:
        return x
    return Pair(x[..., 0], x[..., 1]) if value.is_tensor() else Pair(*x)


def _check_tensor(position: int, x: Any, defined: Input) -> None:
    fits = x.place.dtype is defined.value.element and x.ndim == len(defined.shape)
    if not fits or any(n not in (-1, m) for n, m in zip(defined.shape, x.shape, strict=True)):
        wanted = f"{defined.shape} of {defined.value.element.numpy}"
        found = f"{spell(x.place.shape)} of {x.dtype}"
        raise InputError(f"input {position} is defined as {wanted}, and is {found}", where())

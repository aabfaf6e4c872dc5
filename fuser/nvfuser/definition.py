"""`FusionDefinition`: the inputs, the outputs and the running of a record."""

from __future__ import annotations

import difflib
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from fuser.dialects.dtypes import F64
from fuser.dialects.errors import ArgumentError, FuserError
from fuser.jitting.function import Jitted, jit
from fuser.nvfuser import scripts
from fuser.nvfuser.complexes import Pair
from fuser.nvfuser.dtypes import (
    PARTS,
    DataType,
    Scalar,
    cast,
    element,
    torch_dtype_to_nvfuser_dtype,
)
from fuser.nvfuser.errors import DefinitionError, InputError, MissingOpError
from fuser.nvfuser.record import OPS, Record, Value, number, traced_at
from fuser.nvfuser.tensors import axes_by_stride
from fuser.nvfuser.validation import compare
from fuser.tracing import leaves
from fuser.tracing.session import conform, spell, where
from fuser.tracing.tracer import Tracer


@dataclass(frozen=True)
class _Input:
    """In `shape`, -1 is any size. A tensor that `is_cpu` has no say in where the fusion runs."""

    value: Value
    shape: tuple[int, ...] = ()
    is_cpu: bool = False


@dataclass(frozen=True)
class _Output:
    """It is written into `target`, or else returned with its `axes` in that order in memory."""

    value: Value
    target: Value | None
    axes: Sequence[int]
    where: str


class _Ops:
    def __init__(self, record: Record) -> None:
        self._record = record

    def __dir__(self) -> list[str]:
        return list(OPS)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            close = difflib.get_close_matches(name, OPS, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else "docs/nvfuser.md lists what is"
            raise MissingOpError(f"fd.ops.{name} is not supported; {hint}", where())
        return functools.partial(self._record.apply, name)


class FusionDefinition:
    """Inside `with`, it records inputs, ops and outputs. Afterwards, `execute` runs them."""

    def __init__(self) -> None:
        self._record = Record()
        self.ops = _Ops(self._record)
        self._inputs: list[_Input] = []
        self._constants: list[Value] = []
        self._outputs: list[_Output] = []
        self._has_scalars = self._needs_seed = False
        self._permutations: list[list[int] | None] = []
        self._functions: dict[bool, Jitted] = {}
        self._last_script = ""

    def __enter__(self) -> Self:
        """Starts the definition anew."""
        FusionDefinition.__init__(self)
        self._record.is_open = True
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._record.is_open = False
        self._needs_seed = any(statement.needs_seed for statement in self._record.statements)
        if kind is None:
            self._functions = {True: jit(self._fusion), False: jit(self._fusion, device="sim")}

    def __repr__(self) -> str:
        return scripts.definition(self._record.lines)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A program that defines this fusion, and runs it on random inputs like these."""
        return scripts.program(self._record.lines, inputs)

    def define_tensor(self, *args: Any, **kwargs: Any) -> Value:
        """`(shape, contiguity, dtype, is_cpu, stride_order)` or `(sizes, strides, dtype, ...)`."""
        second = args[1] if len(args) > 1 else None
        has_strides = isinstance(second, tuple | list) and any(type(x) is int for x in second)
        by_strides = has_strides or kwargs.keys() & {"sizes", "strides", "static_sizes"}
        try:
            return (self._define_by_strides if by_strides else self._define)(*args, **kwargs)
        except (TypeError, ValueError) as error:
            raise DefinitionError(f"define_tensor: {error}", where()) from None

    def _define(
        self,
        shape: Sequence[int],
        contiguity: Any = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> Value:
        """The layout is checked for sense, but not relied on: each call reads the real strides."""
        sizes, record = tuple(map(operator.index, shape)), self._record
        if any(size < -1 for size in sizes):
            raise ValueError(f"a size is -1 or more, and the shape is {list(sizes)}")
        if not isinstance(contiguity, bool) and len(contiguity) != len(sizes):
            raise ValueError(f"contiguity has {len(contiguity)} entries for {len(sizes)} axes")
        if is_cpu and sizes:
            raise ValueError("only a tensor of rank 0 can be is_cpu")
        axes_by_stride(stride_order, len(sizes))
        value = record.value(
            PARTS.get(dtype) or element(dtype), len(sizes), is_complex=dtype in PARTS
        )
        options = {"contiguity": contiguity, "dtype": dtype, "is_cpu": is_cpu}
        options |= {"stride_order": stride_order} if stride_order else {}
        record.write(value, "define_tensor", shape=sizes, **options)
        self._inputs.append(_Input(value, sizes, is_cpu))
        return value

    def _define_by_strides(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Value:
        if len(sizes) != len(strides) or any(size < 0 for size in sizes):
            raise ValueError(f"{list(sizes)} and {list(strides)} are not sizes and their strides")
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        return self._define(shape, False, dtype, is_cpu)

    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> Value:
        self._record.check(isinstance(tensor, torch.Tensor), f"{type(tensor)} is no torch tensor")
        dtype = torch_dtype_to_nvfuser_dtype(tensor.dtype)
        return self._define_by_strides(tensor.shape, tensor.stride(), dtype, static_sizes)

    def define_scalar(self, value: Any = None, dtype: DataType = DataType.Null) -> Value:
        """A constant; or, with no value, an input."""
        record = self._record
        if isinstance(value, DataType):
            value, dtype = None, value
        value = value.item() if isinstance(value, np.generic) else value
        is_number = isinstance(value, int | float | complex | None)
        record.check(is_number, f"define_scalar: a {type(value).__name__} is not supported")
        if dtype is DataType.Null:
            dtype = torch_dtype_to_nvfuser_dtype(float if value is None else type(value))
        part, is_complex = PARTS.get(dtype) or element(dtype), dtype in PARTS
        fits = value is None or value - value == 0 or part.kind == "f"
        fits = fits and (is_complex or not isinstance(value, complex))
        record.check(fits, f"define_scalar: {value} is no value of {dtype!r}")
        if value is not None and is_complex:
            constant: Any = Pair(value.real, value.imag).map(lambda x: number(x, part))
        else:
            constant = None if value is None else number(value, part)
        scalar = record.value(part, None, constant=constant, is_complex=is_complex)
        record.write(scalar, "define_scalar", value, dtype=dtype)
        if value is None:
            self._inputs.append(_Input(scalar))
            self._has_scalars = True
        else:
            self._constants.append(scalar)
        return scalar

    def define_vector(self, size: int | Sequence[Any]) -> list[Any]:
        """That many integer inputs, which `execute` takes as one list. A list stays as it is."""
        if not isinstance(size, int):
            return list(size)
        return [self.define_scalar(dtype=DataType.Int) for _ in range(size)]

    def add_output(
        self, value: Value, alias_input: Value | None = None, stride_order: Sequence[int] = ()
    ) -> None:
        """An output with an `alias_input` is written into that input, and is not returned."""
        record, target = self._record, alias_input
        record.check(isinstance(value, Value), f"add_output: {type(value)} is no value")
        if stride_order:
            value = self.ops.stride_order(value, stride_order)
        if target is not None:
            is_input = any(target is x.value and target.is_tensor() for x in self._inputs)
            record.check(is_input, "add_output: alias_input must be an input tensor")
            is_real = not (value.is_complex or target.is_complex)
            record.check(is_real, "add_output: a complex input cannot be updated")
            fits = (value.element, value.ndim) == (target.element, target.ndim)
            record.check(fits, "add_output: alias_input must have the output's dtype and rank")
            is_free = all(output.target is not target for output in self._outputs)
            record.check(is_free, "add_output: another output has this alias_input")
        record.write(None, "add_output", value, *[target] * (target is not None))
        axes = axes_by_stride(value.order, value.ndim)
        self._outputs.append(_Output(value, target, axes, where()))
        if target is None:
            self._permutations.append(np.argsort(axes).tolist() if value.order else None)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Any = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[Any]:
        """Runs on the tensors' GPU, or in the simulator if they are on the CPU.

        The two lists of options steer nvFuser's own compiler, and have no effect here.
        """
        if save_repro_inputs:
            self._last_script = self.repro_script_for(inputs)
        return self._ordered(self._call(self._functions, inputs, device))

    def last_repro_script(self) -> str:
        self._record.check(self._last_script, "first call execute with save_repro_inputs=True")
        return self._last_script

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: Any = None,
        **options: Any,
    ) -> list[Any]:
        """The outputs. Raises unless they are close to the references, or else to float64's."""
        references = reference_outputs
        if references is None and self._functions and not self._needs_seed:
            exact = functools.partial(self._fusion, exact=True)
            functions = {True: jit(exact), False: jit(exact, device="sim")}
            references = self._ordered(self._call(functions, inputs, device))
        outputs = self.execute(inputs, device=device, **options)
        if references is not None:
            rounded = [x for s in self._record.statements for x in leaves(s.results)]
            compare(outputs, references, inputs, [x.element for x in rounded])
        return outputs

    def _ordered(self, results: Sequence[Any]) -> list[Any]:
        returned = [output.value for output in self._outputs if output.target is None]
        pairs = zip(results, returned, strict=True)
        results = [torch.view_as_complex(x) if value.is_complex else x for x, value in pairs]
        return [
            result if order is None else result.permute(order)
            for result, order in zip(results, self._permutations, strict=True)
        ]

    def _call(self, functions: dict[bool, Jitted], inputs: Sequence[Any], device: Any) -> Any:
        if not self._functions:
            raise DefinitionError("the definition must be complete before it runs", where())
        if not isinstance(inputs, tuple | list):
            raise InputError(f"the inputs are a list, not a {type(inputs).__name__}", where())
        given = leaves(inputs) if self._has_scalars else list(inputs)
        if len(given) != len(self._inputs):
            raise InputError(f"it takes {len(self._inputs)} inputs, not {len(given)}", where())
        place = None
        for position, (x, defined) in enumerate(zip(given, self._inputs, strict=True)):
            if defined.value.rank is None:
                given[position] = _scalar(position, x, defined.value)
            elif not isinstance(x, torch.Tensor):
                raise InputError(f"input {position} must be a torch tensor, not {type(x)}", where())
            elif x.is_complex() != defined.value.is_complex:
                kinds = f"as {defined.value.dtype()!r}, and is of {x.dtype}"
                raise InputError(f"input {position} is defined {kinds}", where())
            else:
                given[position] = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
                if not defined.is_cpu and (place is None or x.is_cuda):
                    place = x.device
        if place is None or device is not None or self._needs_seed:
            place = _choose(place, device)
            given.append(
                torch.randint(2**62, (1,), device=place)
                if self._needs_seed
                else torch.empty(0, device=place)
            )
        try:
            return functions[place.type == "cuda"](*given)
        except FuserError as error:
            if isinstance(error, RuntimeError):
                raise
            kind = InputError if isinstance(error, ArgumentError) else DefinitionError
            raise kind(error.message, error.where) from error

    def _fusion(self, *arguments: Any, exact: bool = False) -> tuple[Any, ...]:
        """Replays the record. An argument after the inputs fixes the device, and is the seed.

        If `exact`, all arithmetic is in float64, and no input is updated.
        """
        traced = {scalar: scalar.constant for scalar in self._constants}

        def define(value: Value, x: Any) -> None:
            like = functools.partial(conformed, value)
            traced[value] = x.map(like) if isinstance(x, Pair) else like(x)

        def conformed(value: Value, x: Any) -> Any:
            if exact and isinstance(x, Tracer) and value.element.kind == "f":
                x = cast(cast(x, value.element) if value.element.is_narrow_float else x, F64)
            if isinstance(x, Tracer) and isinstance(x, Scalar) != value.is_scalar():
                pin, x = x.pin, (Scalar if value.is_scalar() else Tracer)(x.value)
                x.pin = pin
            return x

        for position, (defined, x) in enumerate(zip(self._inputs, arguments, strict=False)):
            if defined.value.is_complex:
                x = Pair(x[..., 0], x[..., 1]) if defined.value.is_tensor() else Pair(*x)
            if defined.value.is_tensor():
                _check_tensor(position, x.re if isinstance(x, Pair) else x, defined)
            define(defined.value, x)
        seed = arguments[-1] if self._needs_seed else None
        for position, statement in enumerate(self._record.statements):
            results = statement.run(
                lambda x: traced[x] if isinstance(x, Value) else x, seed, position
            )
            for value, x in zip(leaves(statement.results), leaves(results), strict=True):
                define(value, x)
        results, updates = [], []
        for output in self._outputs:
            with traced_at("add_output", output.where):
                dtype = output.value.element
                dtype, x = F64 if exact and dtype.kind == "f" else dtype, traced[output.value]
                if isinstance(x, Pair):
                    parts = np.broadcast_arrays(cast(x.re, dtype), cast(x.im, dtype))
                    results.append(
                        np.stack([np.transpose(p, output.axes) for p in parts], -1).copy()
                    )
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


def _scalar(position: int, x: Any, value: Value) -> Any:
    if value.is_complex and isinstance(x, numbers.Complex):
        return tuple(
            _scalar(position, part, replace(value, is_complex=False)) for part in (x.real, x.imag)
        )
    wanted = numbers.Real if value.element.kind == "f" else numbers.Integral
    if not isinstance(x, wanted | np.bool_):
        raise InputError(f"input {position} must be a {value.dtype()!r}, not {x!r}", where())
    return float(x) if value.element is F64 else number(x, value.element)


def _check_tensor(position: int, x: Any, defined: _Input) -> None:
    fits = x.place.dtype is defined.value.element and x.ndim == len(defined.shape)
    if not fits or any(n not in (-1, m) for n, m in zip(defined.shape, x.shape, strict=True)):
        wanted = f"{defined.shape} of {defined.value.element.numpy}"
        found = f"{spell(x.place.shape)} of {x.dtype}"
        raise InputError(f"input {position} is defined as {wanted}, and is {found}", where())


def _choose(place: Any, device: Any) -> Any:
    """The device to run on, where the tensors are on `place` and the caller asked for `device`."""
    if device is None:
        return place or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    asked = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place is not None and (asked.type != place.type or asked.index not in (None, place.index)):
        raise InputError(f"the device is {asked}, and the tensors are on {place}", where())
    return place or asked

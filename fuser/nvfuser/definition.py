"""`FusionDefinition`: how a script records a fusion, and runs it."""

from __future__ import annotations

import difflib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch

from fuser.nvfuser import scripts
from fuser.nvfuser.dtypes import (
    PARTS,
    DataType,
    element,
    torch_dtype_to_nvfuser_dtype,
)
from fuser.nvfuser.errors import (
    DefinitionError,
    EmptyFusionError,
    ExecutorError,
    MissingOpError,
    OperandTypeError,
)
from fuser.nvfuser.executors import Executor, KernelExecutor
from fuser.nvfuser.fusion import Fusion, Input, Output
from fuser.nvfuser.layouts import compute_tensor_descriptor
from fuser.nvfuser.record import OPS, Record, Value, number
from fuser.nvfuser.schedule import HeuristicParams, SchedulerType
from fuser.nvfuser.scheduling import Scheduler
from fuser.nvfuser.tensors import axes_by_stride
from fuser.nvfuser.validation import compare
from fuser.tracing.pairs import Pair
from fuser.tracing.session import where

_TAKEN = "{} already exists! Use {}() to execute the fusion."


class _Ops:
    def __init__(self, record: Record) -> None:
        self._record = record

    def __dir__(self) -> list[str]:
        return list(OPS)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            close = difflib.get_close_matches(name, OPS, n=1, cutoff=0.8)
            hint = (
                f"did you mean {close[0]}?" if close else "docs/nvfuser.md lists the ops that are"
            )
            raise MissingOpError(f"fd.ops.{name} is not supported; {hint}", where())
        return functools.partial(self._record.apply, name)


class FusionDefinition:
    """Inside `with`, it records inputs, ops and outputs. Afterwards, `execute` runs them."""

    def __init__(self) -> None:
        # Scripts for nvFuser delete `_fusion` once they have handed the fusion to a cache.
        self.fusion = self._fusion = Fusion()
        self._record = self.fusion.record
        self.ops, self.sched = _Ops(self._record), Scheduler(self._record.plan)
        self.fec: Executor | None = None
        self.ke: KernelExecutor | None = None
        self._is_complete = False
        self._last_script = ""

    def __enter__(self) -> Self:
        """Starts the definition anew."""
        FusionDefinition.__init__(self)
        self._record.is_open = True
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._record.is_open, self._is_complete = False, kind is None

    def __repr__(self) -> str:
        return self.fusion.source()

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A program that defines this fusion, and runs it on random inputs like these."""
        return scripts.program(self._record, inputs)

    def define_tensor(self, *args: Any, **kwargs: Any) -> Value:
        """`(shape, contiguity, dtype, is_cpu, stride_order)` or `(sizes, strides, dtype, ...)`."""
        second = args[1] if len(args) > 1 else None
        has_strides = isinstance(second, tuple | list) and any(type(x) is int for x in second)
        by_strides = has_strides or kwargs.keys() & {"sizes", "strides", "static_sizes"}
        try:
            return (self._define_by_strides if by_strides else self._define)(*args, **kwargs)
        except (TypeError, ValueError) as error:
            kind = OperandTypeError if isinstance(error, TypeError) else DefinitionError
            raise kind(f"define_tensor: {error}", where()) from None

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
        if any(size >= 2**63 for size in sizes):
            raise TypeError(f"a size has 64 bits, and the shape is {list(sizes)}")
        if any(size < -1 for size in sizes):
            raise ValueError(f"a size is -1 or more, and the shape is {list(sizes)}")
        if not isinstance(contiguity, bool) and len(contiguity) != len(sizes):
            raise ValueError(f"contiguity has {len(contiguity)} entries for {len(sizes)} axes")
        if is_cpu and sizes:
            raise ValueError("only a tensor of rank 0 can be is_cpu")
        axes_by_stride(stride_order, len(sizes))
        options = {"contiguity": contiguity, "dtype": dtype, "is_cpu": is_cpu}
        order = () if list(stride_order) == list(range(len(sizes)))[::-1] else tuple(stride_order)
        if order:
            options["stride_order"] = order
        part = PARTS.get(dtype) or element(dtype)
        value = record.value(part, len(sizes), input_order=order, is_complex=dtype in PARTS)
        record.write(value, "define_tensor", shape=sizes, **options)
        self.fusion.arguments.append(Input(value, sizes, is_cpu))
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
        contiguity, order = compute_tensor_descriptor(sizes, [abs(step) for step in strides])
        return self._define(shape, contiguity, dtype, is_cpu, order)

    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> Value:
        is_tensor = isinstance(tensor, torch.Tensor)
        self._record.check(is_tensor, f"from_pytorch: it takes a torch tensor, not {type(tensor)}")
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
        record.check(fits, f"define_scalar: {value} is not a value of {dtype!r}")
        if value is not None and is_complex:
            constant: Any = Pair(value.real, value.imag).map(lambda x: number(x, part))
        else:
            constant = None if value is None else number(value, part)
        scalar = record.value(part, None, constant=constant, is_complex=is_complex)
        record.write(scalar, "define_scalar", value, dtype=dtype)
        if value is None:
            self.fusion.arguments.append(Input(scalar))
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
        wanted = "it takes one tensor or scalar of the definition at a time"
        record.check(isinstance(value, Value), f"add_output: {wanted}, not {type(value)}")
        if stride_order:
            value = self.ops.stride_order(value, stride_order)
        if target is not None:
            is_input = any(target is x.value and target.is_tensor() for x in self.fusion.arguments)
            record.check(is_input, "add_output: alias_input must be an input tensor")
            is_real = not (value.is_complex or target.is_complex)
            record.check(is_real, "add_output: a complex input cannot be updated")
            fits = (value.element, value.ndim) == (target.element, target.ndim)
            record.check(fits, "add_output: alias_input must have the output's dtype and rank")
            is_free = all(output.target is not target for output in self.fusion.results)
            record.check(is_free, "add_output: another output has this alias_input")
        record.write(None, "add_output", value, *[target] * (target is not None))
        axes = axes_by_stride(value.order, value.ndim)
        self.fusion.results.append(Output(value, target, axes, where()))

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
        if self.fec is None:
            self._require_fusion(inputs)
            if self.ke is not None:
                raise ExecutorError(_TAKEN.format("KernelExecutor", "manual_execute"), where())
            self.fec = Executor(self.fusion)
        return self.fec.execute(inputs, device=device)

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[Any]:
        """Runs by the definition's own schedule, or automatically after `schedule.schedule`."""
        if self.ke is None:
            self._require_fusion(inputs)
            if self.fec is not None:
                raise ExecutorError(_TAKEN.format("FusionExecutorCache", "execute"), where())
            self.ke = KernelExecutor()
            kind = heuristic_params.scheduler_type if heuristic_params else SchedulerType.none
            self.ke.compile(self.fusion, inputs, scheduler_type=kind)
        return self.ke.run(inputs)

    def _require_fusion(self, inputs: Sequence[Any]) -> None:
        if not self._is_complete:
            remedy = "Use `with FusionDefinition() as fd: ...` to define a fusion."
            message = f"Fusion does not exist! {remedy} It must be complete before it runs."
            raise EmptyFusionError(message, where())
        if not self._record.lines and inputs:
            raise EmptyFusionError("Fusion is empty! It has no inputs and no outputs.", where())

    def last_repro_script(self) -> str:
        if not self._last_script:
            raise ExecutorError("first call execute with save_repro_inputs=True", where())
        return self._last_script

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: Any = None,
        **options: Any,
    ) -> list[Any]:
        """The outputs. Raises unless they are close to the references, or else to float64's."""
        run = functools.partial(self.execute, inputs, device=device, **options)
        return self._validated(run, inputs, reference_outputs, device)

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None
    ) -> list[Any]:
        """Like `validate`, for the definition's own schedule."""
        return self._validated(lambda: self.manual_execute(inputs), inputs, reference_outputs, None)

    def _validated(
        self, run: Callable[[], list[Any]], inputs: Sequence[Any], references: Any, device: Any
    ) -> list[Any]:
        if references is None and self._is_complete and not self.fusion.needs_seed:
            references = Executor(self.fusion, exact=True).execute(inputs, device=device)
        outputs = run()
        if references is not None:
            compare(outputs, references, inputs, [x.element for x in self.fusion.vals()])
        return outputs

"""Runs a fusion on PyTorch's tensors, scheduled automatically or by hand."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fuser.dialects.dtypes import F64
from fuser.dialects.errors import ArgumentError, FuserError
from fuser.jitting.function import Jitted, jit
from fuser.jitting.lowered import Lowered
from fuser.nvfuser import profiler
from fuser.nvfuser.dtypes import DataType, as_real
from fuser.nvfuser.errors import DefinitionError, ExecutorError, InputError
from fuser.nvfuser.fusion import Fusion
from fuser.nvfuser.record import Value, number
from fuser.nvfuser.schedule import SchedulerType
from fuser.runtime.libraries.torch import LIBRARY
from fuser.tracing import leaves
from fuser.tracing.session import where


class Executor:
    """What `fd.fec` holds: the jitted functions of a fusion, for the GPU and the simulator.

    If it is `exact`, it computes in float64 and updates no input, which gives `validate` its
    references.
    """

    def __init__(self, fusion: Fusion, by_hand: bool = False, exact: bool = False) -> None:
        self.fusion, self._by_hand = fusion, by_hand
        self._on_gpu, self._simulated = (fusion.jitted(by_hand, exact, x) for x in (None, "sim"))
        self._needs_seed = fusion.needs_seed
        self._scalars = [at for at, value in enumerate(fusion.inputs()) if value.is_scalar()]
        self._sizes = jit(fusion.work_out_sizes, device="sim") if fusion.computed_sizes else None
        # For each output: whether it is complex, the input that it aliases, and the permutation
        # that leads from its axes in memory to its own.
        self._returned = [
            (x.value.is_complex, fusion.alias_of(x), x.value.order and np.argsort(x.axes).tolist())
            for x in fusion.results
            if x.target is None
        ]

    def is_compiled(self, inputs: object = None) -> bool:
        """Whether it has compiled a kernel for any inputs."""
        return self._on_gpu.compilations + self._simulated.compilations > 0

    def lower(self, inputs: Sequence[Any]) -> Lowered:
        function, given = self._prepare(inputs, None)
        return function.lower(*given)

    def get_cuda_kernel(self, inputs: Sequence[Any]) -> str:
        return self.lower(inputs).cuda

    def get_scheduled_ir(self, inputs: Sequence[Any]) -> str:
        return self.lower(inputs).ir("iterdomain")

    def execute(self, inputs: Sequence[Any], *, device: Any = None) -> list[Any]:
        function, given = self._prepare(inputs, device)
        try:
            results = iter(function(*given))
        except FuserError as error:
            if isinstance(error, RuntimeError):
                raise
            kind = InputError if isinstance(error, ArgumentError) else DefinitionError
            raise kind(error.message, error.where) from error
        outputs = []
        for is_complex, alias, order in self._returned:
            if alias is not None:
                position, shape = alias
                x = given[position]
                outputs.append(x if shape is None else x.reshape(shape).contiguous())
                continue
            x = LIBRARY.joined(next(results)) if is_complex else next(results)
            outputs.append(x.permute(order) if order else x)
        if active := profiler.ACTIVE.get():
            active.record(id(self.fusion), function, given, outputs, self._by_hand)
        return outputs

    def _prepare(self, inputs: Sequence[Any], device: Any) -> tuple[Jitted, list[Any]]:
        """The function for the device that the inputs are on, and its arguments."""
        if not isinstance(inputs, tuple | list):
            raise InputError(f"the inputs are a list, not a {type(inputs).__name__}", where())
        given = leaves(inputs) if self._scalars else list(inputs)
        if len(given) != len(self.fusion.arguments):
            count = len(self.fusion.arguments)
            raise InputError(f"it takes {count} inputs, not {len(given)}", where())
        place = None
        for position, (x, defined) in enumerate(zip(given, self.fusion.arguments, strict=True)):
            if defined.value.rank is None:
                given[position] = _scalar(position, x, defined.value)
            elif not isinstance(x, torch.Tensor):
                raise InputError(f"input {position} must be a torch tensor, not {type(x)}", where())
            elif x.is_complex() != defined.value.is_complex:
                kinds = f"as {defined.value.dtype()!r}, and is of {x.dtype}"
                raise InputError(f"input {position} is defined {kinds}", where())
            else:
                given[position] = as_real(x)
                if not defined.is_cpu and (place is None or x.is_cuda):
                    place = x.device
        if self._sizes is not None:
            given += map(int, self._sizes(*(given[position] for position in self._scalars)))
        if place is None or device is not None or self._needs_seed:
            place = _choose(place, device)
            # The last argument is the seed, or else an empty tensor. Either one fixes the device.
            if self._needs_seed:
                given.append(torch.randint(2**62, (1,), device=place))
            else:
                given.append(torch.empty(0, device=place))
        return self._on_gpu if place.type == "cuda" else self._simulated, given


@dataclass
class CompileParams:
    """These steer nvFuser's compiler, and have no effect: fuser proves the width of each index."""

    index_type: DataType | None = None
    maxrregcount: int = 255
    enable_magic_zero: bool = True


class KernelExecutor:
    """What `fd.ke` holds. It runs a fusion as the fusion's own schedule says."""

    def __init__(self) -> None:
        self._executor: Executor | None = None

    def compile(
        self,
        fusion: Fusion,
        args: Sequence[Any] = (),
        launch_constraints: None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Chooses the fusion. Its kernel is built for the inputs of the first run.

        With any `scheduler_type` but `none`, the fusion is scheduled automatically.
        """
        _require_no_constraints(launch_constraints)
        is_automatic = fusion.is_automatic or scheduler_type is not SchedulerType.none
        self._executor = Executor(fusion, by_hand=not is_automatic)

    def is_compiled(self) -> bool:
        return self._executor is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        """From sm_90 on, each of fuser's kernels may start while the one before it ends."""
        is_ready = self.is_compiled() and torch.cuda.is_available()
        return is_ready and torch.cuda.get_device_capability() >= (9, 0)

    def run(
        self,
        args: Sequence[Any],
        launch_constraints: None = None,
        compile_params: CompileParams | None = None,
    ) -> list[Any]:
        _require_no_constraints(launch_constraints)
        if self._executor is None:
            raise ExecutorError("first call compile with a fusion", where())
        return self._executor.execute(args)


def _require_no_constraints(launch_constraints: object) -> None:
    if launch_constraints is not None:
        remedy = "split an axis by the number of threads or blocks that you want, and bind that"
        raise DefinitionError(f"launch_constraints are not supported; {remedy}", where())


def _scalar(position: int, x: Any, value: Value) -> Any:
    if value.is_complex and isinstance(x, numbers.Complex):
        return tuple(
            _scalar(position, part, replace(value, is_complex=False)) for part in (x.real, x.imag)
        )
    wanted = numbers.Real if value.element.kind == "f" else numbers.Integral
    if not isinstance(x, wanted | np.bool_):
        raise InputError(f"input {position} must be a {value.dtype()!r}, not {x!r}", where())
    return float(x) if value.element is F64 else number(x, value.element)


def _choose(place: Any, device: Any) -> Any:
    """The device to run on, where the tensors are on `place` and the caller asked for `device`."""
    if device is None:
        return place or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    asked = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if place is not None and (asked.type != place.type or asked.index not in (None, place.index)):
        raise InputError(f"the device is {asked}, and the tensors are on {place}", where())
    return place or asked

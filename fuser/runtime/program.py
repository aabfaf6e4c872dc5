"""A compiled module that can be called on real arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from fuser.backend_cuda import driver, launch
from fuser.backend_cuda.printer import kernels_of
from fuser.dialects.errors import ArgumentError
from fuser.runtime.executable import Executable
from fuser.runtime.host_code import HostCode, Setting
from fuser.runtime.libraries import (
    NUMPY,
    STAGING,
    Library,
    Run,
    Staged,
    download,
    library_named,
    library_of,
)
from fuser.runtime.memo import Memo
from fuser.runtime.plan import Plan
from fuser.runtime.view import View, overwritten

if TYPE_CHECKING:
    from fuser.backend_sim import Simulator

MAX_KEYS = 4096
"""How many kinds of call a program, or a jitted function, has a function ready for."""
NUMBERS = (bool, int, float, np.generic)


@dataclass(frozen=True)
class Call:
    """Arguments that fit a program. They lie on the GPU numbered `gpu`, or else on the host."""

    library: Library
    libraries: Sequence[Library | None]
    views: Sequence[View | None]
    symbols: Mapping[str, int]
    gpu: int | None


_keys: Memo[Callable[[Any], object]] = Memo(MAX_KEYS)


def _key(value: Any) -> object:
    library = library_of(value)
    return _keys.put(type(value), type if library is None else library.key)(value)


class Program:
    """Call it with arrays of one library, and numbers for the arguments passed by value."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._runs: Memo[Run] = Memo(MAX_KEYS)

    def __call__(
        self, *arguments: Any, symbols: Mapping[str, int] | None = None, library: str = "numpy"
    ) -> list[Any]:
        """Runs the program, and returns arrays of the arguments' library, or else of `library`.

        `symbols` gives those that the shapes and strides of the arguments do not.
        """
        key: object = (library, *[_keys.get(type(a), _key)(a) for a in arguments])
        if symbols:
            key = (key, *symbols.items())
        run = self._runs.get(key)
        if run is None:
            run = self._runs.put(key, self.bind(*arguments, symbols=symbols, library=library))
        return run(*arguments)

    def bind(
        self, *arguments: Any, symbols: Mapping[str, int] | None = None, library: str = "numpy"
    ) -> Run:
        """Checks the arguments, and gives a function that runs the program with no check at all.

        It may be called on arrays of the same library, device, dtype, shape, strides and alignment.
        """
        plan = self.plan
        if len(arguments) != len(plan.arguments):
            raise ArgumentError(f"expected {len(plan.arguments)} arguments, not {len(arguments)}")
        libraries = [self._library(i, argument) for i, argument in enumerate(arguments)]
        views = [own.view(x) if own else None for own, x in zip(libraries, arguments, strict=True)]
        values = plan.bind(views, symbols or {})
        for i, view in enumerate(views):
            if view is not None:
                _check_memory(plan.names[i], view, i in plan.written)
        gpu = common_device(views)
        owners = list(dict.fromkeys(own for own in libraries if own not in (None, NUMPY, STAGING)))
        if gpu is not None and len(owners) > 1:
            names = " and ".join(own.name for own in owners if own)
            raise ArgumentError(f"arrays of {names} cannot be mixed, since their streams differ")
        owner = next(iter(owners), None) or library_named(library)
        return self._bind(Call(owner, libraries, views, values, gpu))

    def _library(self, position: int, argument: Any) -> Library | None:
        """The library of an argument in memory, and None for one that is passed by value."""
        library, name = library_of(argument), self.plan.names[position]
        if self.plan.buffers[position].memory != "value":
            if library is None:
                raise ArgumentError(f"argument `{name}` must be an array, not {type(argument)}")
            return library
        view = library.view(argument) if library else None
        if (view.shape or view.device is not None) if view else not isinstance(argument, NUMBERS):
            raise ArgumentError(f"argument `{name}` must be a number, or of rank 0 on the host")
        return None

    def _bind(self, call: Call) -> Run:
        raise NotImplementedError

    def _on_host(self, call: Call, execute: Callable[[list[Any]], Sequence[NDArray[Any]]]) -> Run:
        """Runs `execute` on NumPy's views of the arguments. It returns the plan's results."""
        plan = self.plan

        def run(*arguments: Any) -> list[Any]:
            views = {i: own.view(arguments[i]) for i, own in enumerate(call.libraries) if own}
            arrays = [
                views[i].numpy(argument) if i in views else argument
                for i, argument in enumerate(arguments)
            ]
            misaligned = {i: arrays[i] for i, view in views.items() if view.is_misaligned}
            for i in overwritten({i: views[i] for i in plan.used}, plan.written) | set(misaligned):
                original, arrays[i] = arrays[i], views[i].allocate()
                arrays[i][...] = original
            made = dict(zip(plan.results, execute(arrays), strict=True))
            for i in misaligned.keys() & plan.written:
                misaligned[i][...] = arrays[i]
            results = {i: call.library.adopt(x) for i, x in made.items() if i >= len(arguments)}
            return [results[i] if i in results else arguments[i] for i in plan.results]

        return run


def _check_memory(name: str, view: View, written: bool) -> None:
    if not view.address and not view.is_empty:
        raise ArgumentError(f"argument `{name}` has no memory")
    if view.is_misaligned and view.device is not None:
        raise ArgumentError(f"the elements of argument `{name}` are not aligned; pass a copy of it")
    if written and not view.writable:
        raise ArgumentError(f"argument `{name}` is updated in place, but it is immutable")
    if written and view.repeats_elements:
        raise ArgumentError(f"argument `{name}` is updated in place, but its elements overlap")


def common_device(views: Sequence[View | None]) -> int | None:
    """The number of the GPU that all these arrays are on, or None for the host."""
    places = list(dict.fromkeys(view.device for view in views if view is not None))
    if len(places) > 1:
        names = " and ".join("cpu" if place is None else f"cuda:{place}" for place in places)
        raise ArgumentError(f"the arrays are on different devices: {names}")
    return places[0] if places else None


class SimulatedProgram(Program):
    def __init__(self, module: ModuleOp, simulator: Simulator) -> None:
        super().__init__(Plan.of(module))
        self.simulator, self._kernels = simulator, kernels_of(module)

    def _bind(self, call: Call) -> Run:
        if call.gpu is not None:
            raise ArgumentError(f"the simulator takes arrays on the host, not on cuda:{call.gpu}")
        return self._on_host(call, functools.partial(self._execute, call.symbols))

    def _execute(self, symbols: Mapping[str, int], arguments: list[Any]) -> list[NDArray[Any]]:
        plan, buffers = self.plan, dict(enumerate(arguments))
        for i, array in enumerate(plan.arguments):
            if array.memory == "value":
                bits = launch.scalar_encoder(array.dtype)(arguments[i])
                buffers[i] = np.frombuffer(bits, array.dtype.numpy, 1).reshape(())
        for step in plan.steps:
            if step.action == "call":
                arrays = [buffers[i] for i in step.buffers]
                self.simulator.launch(self._kernels[step.kernel], arrays, symbols)
            elif step.action == "empty":
                (i,) = step.buffers
                buffers[i] = self.simulator.empty(plan.buffers[i], symbols)
            else:
                del buffers[step.buffers[0]]
        for position, i in enumerate(plan.results):
            if i >= len(arguments):
                self.simulator.check_written(buffers[i], f"result {position}")
                made, buffers[i] = buffers[i], View.of_type(plan.buffers[i], symbols).allocate()
                buffers[i][...] = made
        return [buffers[i] for i in plan.results]


class CudaProgram(Program):
    """It runs where its arguments are, and on `device` if they are on the host."""

    def __init__(self, executable: Executable, device: driver.Device) -> None:
        super().__init__(executable.plan)
        self.executable, self.device = executable, device
        self._code = HostCode(executable.plan, executable.sources)
        self._functions: dict[int, list[launch.Function]] = {}

    def _bind(self, call: Call) -> Run:
        if call.gpu is not None or (call.library is not NUMPY and not any(call.views)):
            return self.on_device(call, STAGING if call.library is NUMPY else call.library)
        libraries = [library and STAGING for library in call.libraries]
        staged = Call(STAGING, libraries, call.views, call.symbols, None)
        return self._on_host(call, functools.partial(self._stage, self.on_device(staged, STAGING)))

    def on_device(self, call: Call, library: Library) -> Run:
        """The run on GPU arrays, with the stream and the allocator of `library`."""
        executable = self.executable
        device = self.device if call.gpu is None else driver.device(call.gpu)
        if device.target != executable.target:
            raise ArgumentError(f"the program was compiled for another kind of GPU than {device}")
        if device.index not in self._functions:
            self._functions[device.index] = [
                launch.load(device, source, binary.cubin)
                for source, binary in zip(executable.sources, executable.binaries, strict=True)
            ]
        functions = self._functions[device.index]
        return self._code.bind(
            Setting(device, functions, library, call.libraries, call.views, call.symbols)
        )

    def _stage(self, run: Run, arrays: list[Any]) -> list[Any]:
        plan, device = self.plan, self.device
        staged = [
            x if array.memory == "value" else Staged.upload(NUMPY.view(x), device)
            for x, array in zip(arrays, plan.arguments, strict=True)
        ]
        results = run(*staged)
        for i in plan.written:
            arrays[i][...] = download(staged[i].view, device)
        return [
            download(result.view, device) if i >= len(arrays) else None
            for i, result in zip(plan.results, results, strict=True)
        ]

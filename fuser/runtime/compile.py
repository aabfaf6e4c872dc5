"""From a module to a program, through the caches."""

from __future__ import annotations

import functools
import re
import sys
from typing import TYPE_CHECKING, Any, cast

from xdsl.dialects.builtin import ModuleOp

from fuser.backend_cuda import driver, nvrtc
from fuser.dialects.errors import ArgumentError
from fuser.dialects.module import to_text
from fuser.dialects.op import Op, walk
from fuser.dialects.target import Target, set_target
from fuser.pipelines.pipeline import Pipeline
from fuser.pipelines.registry import PASSES, pass_class
from fuser.runtime import disk
from fuser.runtime.executable import Executable
from fuser.runtime.memo import Memo
from fuser.runtime.program import CudaProgram, Program, SimulatedProgram

if TYPE_CHECKING:
    from fuser.backend_sim import Simulator

_executables: Memo[Executable] = Memo(256)


def find_device(device: Any) -> driver.Device | Simulator:
    """The device meant by "sim", a Simulator, "cuda", "cuda:1", 1, or a `torch.device`."""
    if match := re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(device)):
        return driver.device(None if match[1] is None else int(match[1]))
    from fuser.backend_sim import Simulator  # A program for a GPU starts sooner without it.

    if isinstance(device, Simulator):
        return device
    if device == "sim":
        return Simulator()
    raise ArgumentError(f'a device is "cuda", "cuda:N", "sim" or a Simulator, not {device!r}')


def compile_module(
    module: ModuleOp, device: Any, pipeline: Pipeline | None = None, *, autotune: bool = False
) -> Program:
    """Compiles a module of any level, and leaves it as it is.

    It returns before NVRTC has finished, so the builds of several modules overlap. `autotune`
    has no effect in the simulator, which has no clock.
    """
    found = find_device(device)
    if not isinstance(found, driver.Device):
        lowered = (pipeline or Pipeline.default()).run(targeted(module, found.target))
        return SimulatedProgram(lowered, found)
    if autotune:
        pipeline = tuned(pipeline, found)
    return CudaProgram(build_module(module, found.target, pipeline), found)


def tuned(pipeline: Pipeline | None, device: driver.Device) -> Pipeline:
    """The pipeline with autotuning, unless it leaves nothing to the automatic schedulers."""
    from fuser.runtime.tuning import Autotune

    pipeline = pipeline or Pipeline.default()
    if "auto-schedule" not in pipeline.names:
        return pipeline
    at = pipeline.names.index("auto-schedule")
    automatic, rest = cast(Any, pipeline.passes[at]), pipeline.passes[at + 1 :]
    return Pipeline((*pipeline.passes[:at], Autotune(device, Pipeline(rest), automatic), *rest))


def targeted(module: ModuleOp, target: Target) -> ModuleOp:
    """A copy of the module, for a device with these limits."""
    module = module.clone()
    set_target(module, target)
    return module


def build_module(module: ModuleOp, target: Target, pipeline: Pipeline | None = None) -> Executable:
    """Lowers and builds a module, unless a cache has the outcome. This needs no GPU.

    No key can describe the user's own Python. So the passes up to the last one of theirs, or to a
    manual schedule, always run, and the key is made of the IR that they leave.
    """
    module, lines = targeted(module, target), []
    if pipeline is not None and (cut := _foreign_passes(pipeline)):
        Pipeline(pipeline.passes[:cut]).run(module)
        pipeline = Pipeline(pipeline.passes[cut:])
        lines = [op.where for op in walk(module, Op)]  # A refusal at launch names one of them.
    passes = "default" if pipeline is None else repr(pipeline.passes)
    key = disk.key_of(to_text(module), lines, passes, nvrtc.version(), sys.version_info[:2])
    if (known := _executables.get(key)) is not None:
        return known
    if (data := disk.read(key)) is not None:
        return _executables.put(key, Executable.load(data))
    nvrtc.warm_up(target.arch)
    (pipeline or Pipeline.default()).run(module)
    return _executables.put(key, Executable.of(module, functools.partial(disk.write, key)))


def _foreign_passes(pipeline: Pipeline) -> int:
    """How many passes there are up to the last that the registry does not have."""
    foreign = [
        position
        for position, step in enumerate(pipeline.passes, 1)
        if step.name not in PASSES or type(step) is not pass_class(step.name)
    ]
    return max(foreign, default=0)


def clear_cache() -> None:
    """Forgets compiled programs and tuning results, on disk too. Jitted functions keep theirs."""
    _executables.clear()
    nvrtc.build.cache_clear()
    disk.clear()

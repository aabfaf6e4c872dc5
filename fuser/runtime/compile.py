"""From a module to a program, through the caches."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from xdsl.dialects.builtin import ModuleOp

from fuser.backend_cuda import driver, nvrtc
from fuser.dialects.errors import ArgumentError
from fuser.dialects.module import to_text
from fuser.dialects.op import Op, walk
from fuser.dialects.target import Target, set_target
from fuser.pipelines.pipeline import Pipeline
from fuser.pipelines.registry import PASSES, pass_class
from fuser.runtime import disk, workers
from fuser.runtime.executable import Executable, Printed
from fuser.runtime.memo import Memo
from fuser.runtime.program import CudaProgram, Program, SimulatedProgram
from fuser.runtime.workers import Job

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
    return compile_modules([module], device, pipeline, autotune=autotune)[0]


def compile_modules(
    modules: Sequence[ModuleOp], device: Any, pipeline: Pipeline | None, *, autotune: bool
) -> list[Program]:
    """Like `compile_module` on each, but for a GPU their passes run side by side."""
    found = find_device(device)
    if not isinstance(found, driver.Device):
        lower = (pipeline or Pipeline.default()).run
        return [SimulatedProgram(lower(targeted(m, found.target)), found) for m in modules]
    if autotune:
        pipeline = tuned(pipeline, found)
    return [CudaProgram(built, found) for built in build_modules(modules, found.target, pipeline)]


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
    """Lowers and builds a module, unless a cache has the outcome. This needs no GPU."""
    return build_modules([module], target, pipeline)[0]


def build_modules(
    modules: Sequence[ModuleOp], target: Target, pipeline: Pipeline | None = None
) -> list[Executable]:
    """Like `build_module` on each. Those that no cache has are lowered side by side."""
    jobs = [_job(targeted(module, target), pipeline) for module in modules]
    built = {job.key: known for job in jobs if (known := _cached(job.key)) is not None}
    if missing := {job.key: job for job in jobs if job.key not in built}:
        nvrtc.warm_up(target.arch)
        built |= workers.lower_all(list(missing.values()), _build)
    return [built[job.key] for job in jobs]


def build_ahead(modules: Sequence[ModuleOp], target: Target, pipeline: Pipeline | None) -> None:
    """Has the workers begin on modules that `build_modules` will probably be asked for."""
    if pipeline is None or not _foreign_passes(pipeline):
        jobs = [_job(targeted(module, target), pipeline) for module in modules]
        workers.send([job for job in jobs if _cached(job.key) is None], _build)


def _build(job: Job, printed: Printed) -> Executable:
    executable = Executable.start_building(printed, functools.partial(disk.write, job.key))
    return _executables.put(job.key, executable)


def _job(module: ModuleOp, pipeline: Pipeline | None) -> Job:
    """What is left to do for a module, and the key of its outcome.

    No key can describe the user's own Python. So the passes up to the last one of theirs, or to a
    manual schedule, always run, and the key is made of the IR that they leave.
    """
    lines = []
    if pipeline is not None and (cut := _foreign_passes(pipeline)):
        Pipeline(pipeline.passes[:cut]).run(module)
        pipeline = Pipeline(pipeline.passes[cut:])
        lines = [op.where for op in walk(module, Op)]  # A refusal at launch names one of them.
    text, passes = to_text(module), "default" if pipeline is None else repr(pipeline.passes)
    key = disk.key_of(text, lines, passes, nvrtc.version(), sys.version_info[:2])
    needs_lines = lines or "lines" in module.attributes  # The text does not have them.
    return Job(key, module, pipeline, None if needs_lines else text)


def _cached(key: str) -> Executable | None:
    if (known := _executables.get(key)) is None and (data := disk.read(key)) is not None:
        return _executables.put(key, Executable.load(data))
    return known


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

"""From a module to a program, through the caches."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects.builtin import ModuleOp

from fuser.backend_cuda import driver
from fuser.backend_sim import Simulator
from fuser.dialects.errors import ArgumentError
from fuser.dialects.target import Target, set_target
from fuser.pipelines.pipeline import Pipeline
from fuser.pipelines.program import CudaProgram, Executable, Program, SimulatedProgram

T = TypeVar("T")
Device = driver.Device | Simulator


def find_device(device: Any) -> Device:
    """The device meant by "sim", a Simulator, "cuda", "cuda:1", 1, or a `torch.device`."""
    if isinstance(device, Device):
        return device
    if str(device) == "sim":
        return Simulator()
    if match := re.fullmatch(r"cuda|(?:cuda:)?(\d+)", str(device)):
        return driver.device(None if match[1] is None else int(match[1]))
    raise ArgumentError(f'a device is "cuda", "cuda:N", "sim" or a Simulator, not {device!r}')


def compile_module(
    module: ModuleOp, device: Any, pipeline: Pipeline | None = None, *, autotune: bool = False
) -> Program:
    """Compiles a module of any level, and leaves it as it is."""
    found = find_device(device)
    if isinstance(found, Simulator):
        return SimulatedProgram(_lower(module, found.target, pipeline), found)
    return CudaProgram(build_module(module, found.target, pipeline), found)


def build_module(module: ModuleOp, target: Target, pipeline: Pipeline | None = None) -> Executable:
    return Executable.of(_lower(module, target, pipeline))


def _lower(module: ModuleOp, target: Target, pipeline: Pipeline | None) -> ModuleOp:
    module = module.clone()
    set_target(module, target)
    return (pipeline or Pipeline.default()).run(module)

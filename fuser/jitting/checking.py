"""`fused.check`: the sanitizer, and a comparison with the float64 evaluation of the program."""

from __future__ import annotations

from typing import Any

from fuser.backend_cuda import driver
from fuser.backend_sim import Simulator
from fuser.dialects.dtypes import I64
from fuser.dialects.errors import FuserError
from fuser.jitting.lowered import Lowered
from fuser.runtime.executable import Executable
from fuser.runtime.libraries import library_of
from fuser.runtime.program import CudaProgram, Program, SimulatedProgram
from fuser.runtime.reference import Reference
from fuser.tracing.session import where


def check(lowered: Lowered) -> None:
    """Runs the same kernels in the simulator and, if they are for a GPU, there too."""
    variant, device, module = lowered.variant, lowered.device, lowered.module
    numbers = variant.passed(lowered.call, lowered.symbols)
    given = [*variant.operands(lowered.call), *variant.traced.constants, *numbers]
    reference = Reference(variant.traced.module, list(map(_copy, given)), lowered.symbols)
    programs: dict[str, Program] = {}
    if isinstance(device, driver.Device):
        simulator = Simulator()
        simulator.target = device.target
        programs["in the simulator"] = SimulatedProgram(module, simulator)
        programs[f"on {device}"] = CudaProgram(Executable.of(module), device)
    else:
        programs["in the simulator"] = SimulatedProgram(module, device)
    repeated = [list(variant.specs).index(i) for i, _ in variant.aliases]
    for place, program in programs.items():
        arguments = list(map(_copy, given))
        results = program(*arguments, symbols=lowered.symbols)
        judged = [None if k in repeated else x for k, x in enumerate(arguments)]
        if problem := reference.mismatch(judged, results):
            raise FuserError(f"{place}, {problem}", where())


def _copy(value: Any) -> Any:
    """A NumPy array with the elements, the strides and the alignment of any array."""
    if type(value) is int:
        return I64.round(value)
    library = library_of(value)
    return value if library is None else library.to_numpy(value)

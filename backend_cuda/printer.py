"""Prints a `kernel.func` as CUDA that includes no header. Each op has one form, from a table."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.backend_cuda import accesses, forms, hopper, tiles
from fuser.backend_cuda.indices import c_type
from fuser.backend_cuda.scalars import C_TYPES, definitions_for
from fuser.backend_cuda.source import Source, TensorMap, Workspace
from fuser.backend_cuda.writer import Forms, Writer, plain
from fuser.dialects.errors import IRError, ScheduleError
from fuser.dialects.kernel.availability import require_instructions
from fuser.dialects.kernel.control import FuncOp, Launch, RequireOp
from fuser.dialects.kernel.early import EarlyOp
from fuser.dialects.kernel.hopper import TensorMapOp
from fuser.dialects.kernel.memory import AllocOp, AsyncCopyOp, written_by
from fuser.dialects.op import walk
from fuser.dialects.target import target_of
from fuser.dialects.tensor import host
from fuser.dialects.types import array_of, dtype_of

FORMS: Forms = {**forms.FORMS, **accesses.FORMS, **tiles.FORMS, **hopper.FORMS}
MAX_PARAMETERS = 32764 // 8
"""A kernel takes 32,764 bytes of parameters. Each has up to 8 bytes, but a tensor map has 128, and
so counts as 16 parameters."""

_TENSOR_MAP = "struct alignas(64) TensorMap { unsigned long long words[16]; };"
_FOLLOW = """\
// A kernel is launched while the one before it ends, and waits here for all of that one's writes.
// The compiler cannot know that the result is true, so it moves no read-only load above the wait.
__device__ __forceinline__ bool fuser_follow() {
  unsigned unknown = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%dynamic_smem_size;" : "=r"(unknown) :: "memory");
#endif
  return unknown != 0xffffffff;
}"""


def kernels_of(module: ModuleOp) -> list[FuncOp]:
    """The kernels of a module, which must all have been lowered."""
    found = [f for f in host.functions(module).values() if not isinstance(f, host.FuncOp)]
    for func in found:
        func.check(isinstance(func, FuncOp), "is not lowered to kernel.func yet; add --default")
    return [func for func in found if isinstance(func, FuncOp)]


def print_module(module: ModuleOp) -> str:
    """One file with all kernels of the module."""
    kernels = kernels_of(module)
    if not kernels and not isinstance(host.entry_point(module).body.first_op, host.ReturnOp):
        raise IRError("the module has no kernel.func to print; add --default, which lowers it")
    return join(map(print_kernel, kernels))


def join(sources: Iterable[Source]) -> str:
    kernels = list(sources)
    helpers = dict.fromkeys(helper for kernel in kernels for helper in kernel.helpers)
    return "\n\n".join((*helpers, *(kernel.text for kernel in kernels)))


def print_kernel(func: FuncOp) -> Source:
    module, launch = func.parent_op(), func.launch
    assert isinstance(module, ModuleOp)
    require_instructions(func, target_of(module))
    out = Writer(FORMS, launch, target_of(module), "lines" in module.attributes)
    maps, allocs = walk(func, TensorMapOp), walk(func, AllocOp)
    workspaces = [op for op in allocs if op.array.memory == "global"]
    written = written_by(func)
    parameters = [f"const __grid_constant__ TensorMap {out.name(op.result)}" for op in maps]
    parameters += [_parameter(out, arg, arg in written) for arg in func.body.args]
    parameters += [_parameter(out, op.result, True) for op in workspaces]
    if maps:
        out.helper(_TENSOR_MAP)
    out.block(func.body)
    symbols = sorted(set(out.outer) - set(launch.vars), key=lambda v: v.name)
    parameters += [f"const {c_type(out.outer[v].wide)} {out.outer[v].text}" for v in symbols]
    if len(parameters) + 15 * len(maps) > MAX_PARAMETERS:
        raise ScheduleError(f"a kernel has at most {MAX_PARAMETERS} parameters", func.where)

    shared = max((op.offset + op.bytes for op in allocs if op.array.memory == "shared"), default=0)
    name = f"fused_{plain(func.sym_name)}"
    cluster = f" __cluster_dims__({launch.cluster}, 1, 1)" if launch.cluster > 1 else ""
    resident = f", {func.resident}" if func.resident else ""
    early = len(walk(func, EarlyOp))  # These come first, and each has written one line.
    lines = [
        f"// {launch}",
        f'extern "C" __global__ void __launch_bounds__({launch.threads}{resident}){cluster}',
        f"{name}(" + ",".join(f"\n    {parameter}" for parameter in parameters) + ") {",
        *(["  extern __shared__ __align__(1024) unsigned char shared[];"] if shared else []),
        *(
            f"  const int {out.outer[v].text} = {text};"
            for v, text in zip(launch.vars, _builtins(launch), strict=True)
            if v in out.outer
        ),
        *(
            f"  __builtin_assume((unsigned){out.outer[v].text} <= {v.hi});"
            for v in launch.tids
            if v in out.outer
        ),
        *out.lines[:early],
        "  if (!fuser_follow()) return;",
        *out.lines[early:],
        "}\n",
    ]
    text = "\n".join(lines)
    return Source(
        name,
        text,
        (_FOLLOW, *definitions_for(text), *out.helpers),
        launch,
        shared,
        func.cooperative,
        func.resident if walk(func, AsyncCopyOp) else 0,
        tuple(_tensor_map(func, op) for op in maps),
        tuple(Workspace(op.array.size * op.array.dtype.size, op.zeroed) for op in workspaces),
        tuple(symbols),
        tuple(op.requirement for op in walk(func, RequireOp)),
    )


def _parameter(out: Writer, value: SSAValue, written: bool) -> str:
    """A written array is not `__restrict__`: its reads could then pass a barrier, or go stale."""
    array = array_of(value)
    element, name = C_TYPES[array.dtype], out.name(value)
    if array.memory == "value":
        return f"const {element} {name}"
    return f"{element}* {name}" if written else f"const {element}* __restrict__ {name}"


def _builtins(launch: Launch) -> list[str]:
    """The values of `launch.vars`."""
    x = "blockIdx.x" if launch.cluster == 1 else f"blockIdx.x / {launch.cluster}"
    rank = f"blockIdx.x % {launch.cluster}"
    return [x, "blockIdx.y", "blockIdx.z", rank, "threadIdx.x", "threadIdx.y", "threadIdx.z"]


def _tensor_map(func: FuncOp, op: TensorMapOp) -> TensorMap:
    argument = list(func.body.args).index(op.array)  # type: ignore[arg-type]
    dtype = dtype_of(op.array)
    return TensorMap(argument, dtype, op.offset, op.shape, op.strides, op.box, op.swizzle, op.back)

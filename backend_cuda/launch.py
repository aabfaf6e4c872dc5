"""Loads kernels, and holds their parameters on the way to `cuLaunchKernel`."""

from __future__ import annotations

import collections
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from fuser.backend_cuda.driver import Device, call
from fuser.backend_cuda.printer import MAX_PARAMETERS
from fuser.backend_cuda.source import Source, TensorMap
from fuser.dialects.dtypes import BOOL, F32, F64, DType
from fuser.dialects.errors import ScheduleError
from fuser.dialects.index import evaluate

SLOT = 8
"""Bytes that the argument block has for each parameter."""
MAX_MAPS = MAX_PARAMETERS // 16
TABLE = SLOT * (MAX_PARAMETERS + MAX_MAPS)
"""Where in the argument block the pointer to its first slot is."""
IDLE_MODULES = 256
"""A module that nothing uses any more is unloaded once so many others have become idle too."""
_STATIC_SHARED = 48 << 10


class _Arguments(threading.local):
    """Each thread has a block of slots, of room for pointers to tensor maps, and of a table.

    The table points to the slots in turn, so a launch only fills slots. The driver has copied them
    by the time that the launch returns. `state` is the block and the address of the table.
    """

    def __init__(self) -> None:
        words = np.zeros(TABLE // SLOT + MAX_PARAMETERS, np.uint64)
        words[TABLE // SLOT :] = words.ctypes.data + SLOT * np.arange(MAX_PARAMETERS)
        self.state = (memoryview(words).cast("B"), words.ctypes.data + TABLE)


arguments = _Arguments()
_loaded: weakref.WeakValueDictionary[tuple[int, bytes], Function] = weakref.WeakValueDictionary()
_idle: collections.deque[tuple[Device, Any]] = collections.deque()
_captured: set[object] = set()
_lock = threading.Lock()


class Function:
    """A kernel that is loaded on a device."""

    def __init__(self, device: Device, source: Source, cubin: bytes) -> None:
        self.most_blocks: int | None = None
        with device.current():
            module = call(cuda.cuModuleLoadData, cubin)
            weakref.finalize(self, _idle.append, (device, module))
            self.handle = call(cuda.cuModuleGetFunction, module, source.name.encode())
            if source.shared > _STATIC_SHARED:
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cuda.cuFuncSetAttribute, self.handle, limit, source.shared)
            if source.cooperative:
                occupancy = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
                each = call(occupancy, self.handle, source.launch.threads, source.shared)
                self.most_blocks = each * device.target.multiprocessors

    def launcher(self, source: Source, symbols: Mapping[str, int]) -> Callable[..., Any]:
        """A function of a stream, a parameter table and 0, which returns `(status,)`."""
        grid = source.grid(symbols)
        blocks = grid[0] * grid[1] * grid[2]
        sizes = (self.handle, *grid, *source.launch.block, source.shared)
        if not blocks:
            return lambda stream, table, extra: (0,)
        if self.most_blocks is None:
            return functools.partial(cuda.cuLaunchKernel, *sizes)
        if blocks > self.most_blocks:
            raise ScheduleError(
                f"the {blocks} blocks of {source.name} must run at once; {self.most_blocks} can"
            )
        return lambda stream, table, extra: cuda.cuLaunchCooperativeKernel(*sizes, stream, table)


def load(device: Device, source: Source, cubin: bytes) -> Function:
    if source.shared > device.target.shared:
        raise ScheduleError(
            f"{source.name} needs {source.shared} bytes of shared memory, "
            f"and {device.name} has {device.target.shared}"
        )
    with _lock:
        while len(_idle) > IDLE_MODULES:
            owner, module = _idle.popleft()
            with owner.current():
                call(cuda.cuModuleUnload, module)
        function = _loaded.get((device.index, cubin))
        if function is None:
            function = _loaded[device.index, cubin] = Function(device, source, cubin)
        return function


def keep_if_captured(stream: int, used: Iterable[object]) -> None:
    """A CUDA graph may be replayed at any later time, so what it uses is kept for good."""
    if cuda.cuStreamIsCapturing(stream)[1]:
        _captured.update(used)


def scalar_encoder(dtype: DType) -> Callable[[Any], bytes]:
    """Turns a number, or an array of rank 0 on the host, into the bytes of a parameter."""
    if dtype is BOOL:
        return lambda value: b"\1" if value else b"\0"
    if dtype.kind != "f":
        return lambda value: bytes(ctypes.c_uint64(int(value)))
    if dtype in (F32, F64):
        kind = ctypes.c_float if dtype is F32 else ctypes.c_double
        return lambda value: bytes(kind(float(value)))
    return lambda value: np.array(dtype.round(float(value)), dtype.numpy).tobytes()


def map_encoder(described: TensorMap, symbols: Mapping[str, int]) -> Callable[[int], Any]:
    """Turns the address of an argument into its `CUtensorMap`. CUDA lists axes innermost first."""
    size, rank = described.dtype.size, len(described.box)
    offset = evaluate(described.offset, symbols) * size
    # An empty array has no map, and no box is read from it.
    shape = [cuda.cuuint64_t(max(evaluate(e, symbols), 1)) for e in reversed(described.shape)]
    strides = [cuda.cuuint64_t(evaluate(e, symbols) * size) for e in described.strides[-2::-1]]
    swizzle = f"{described.swizzle}B" if described.swizzle else "NONE"
    element = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")
    layout = (
        shape,
        strides or [cuda.cuuint64_t(0)],
        [cuda.cuuint32_t(side) for side in reversed(described.box)],
        [cuda.cuuint32_t(1)] * rank,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(maxsize=256)
    def encode(address: int) -> Any:
        if not address:
            return cuda.CUtensorMap()
        return call(cuda.cuTensorMapEncodeTiled, element, rank, address + offset, *layout)

    return encode

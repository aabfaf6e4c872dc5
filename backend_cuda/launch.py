"""Loads kernels, and holds their parameters on the way to `cuLaunchKernelEx`."""

from __future__ import annotations

import collections
import ctypes
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuser.backend_cuda.bindings import cuda
from fuser.backend_cuda.driver import Device, call
from fuser.backend_cuda.printer import MAX_PARAMETERS
from fuser.backend_cuda.source import Source
from fuser.dialects.dtypes import BOOL, F32, F64, DType
from fuser.dialects.errors import ScheduleError

SLOT = 8
"""Bytes that the argument block has for each parameter."""
MAX_MAPS = MAX_PARAMETERS // 16
TABLE = SLOT * (MAX_PARAMETERS + MAX_MAPS)
"""Where in the argument block the pointer to its first slot is."""
IDLE_MODULES = 256
"""A module that nothing uses any more is unloaded once so many others have become idle too."""
_STATIC_SHARED = 48 << 10
_REMEMBERED_STREAMS = 64


class _Arguments(threading.local):
    """The memory in which one thread hands a kernel's parameters to the driver.

    It has three parts: a slot for each parameter, room for pointers to tensor maps, and the table
    of pointers that the driver takes. The table always points to the slots in turn, so a launch
    only fills slots. The driver has copied them by the time that the launch returns. `state` is
    the memory, as bytes, and the address of the table.
    """

    def __init__(self) -> None:
        words = np.zeros(TABLE // SLOT + MAX_PARAMETERS, np.uint64)
        words[TABLE // SLOT :] = words.ctypes.data + SLOT * np.arange(MAX_PARAMETERS)
        self.state = (words.data.cast("B"), words.ctypes.data + TABLE)


arguments = _Arguments()
_loaded: weakref.WeakValueDictionary[tuple[int, bytes], Function] = weakref.WeakValueDictionary()
_idle: collections.deque[tuple[Device, Any]] = collections.deque()
_lock = threading.Lock()


class Function:
    """A kernel that is loaded on a device.

    A long kernel of one wave does not start early if a multiprocessor has room for more than its
    share of the blocks. They would crowd on those that the kernel before leaves free, and stay.
    """

    def __init__(self, device: Device, source: Source, cubin: bytes) -> None:
        self.most_blocks: int | None = None
        self._follows, self._crowding = device.target.has_dependent_launches, 0
        with device.current():
            module = call(cuda.cuModuleLoadData, cubin)
            weakref.finalize(self, _idle.append, (device, module))
            self.handle = call(cuda.cuModuleGetFunction, module, source.name.encode())
            if source.shared > _STATIC_SHARED:
                limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cuda.cuFuncSetAttribute, self.handle, limit, source.shared)
            if source.cooperative or source.streaming:
                occupancy = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
                each = call(occupancy, self.handle, source.launch.threads, source.shared)
                if source.cooperative:
                    self.most_blocks = each * device.target.multiprocessors
                if each > source.streaming:
                    self._crowding = source.streaming * device.target.multiprocessors

    def configurations(self, source: Source, symbols: Mapping[str, int]) -> Configurations | None:
        """How to launch it at these sizes; None if its grid is empty."""
        grid = source.grid(symbols)
        blocks = grid[0] * grid[1] * grid[2]
        if self.most_blocks is not None and blocks > self.most_blocks:
            raise ScheduleError(
                f"the {blocks} blocks of {source.name} must run at once; {self.most_blocks} can"
            )
        follows = self._follows and blocks > self._crowding
        return Configurations(source, grid, follows) if blocks else None


class Configurations(dict[int, Any]):
    """By stream, the `CUlaunchConfig` of a launch. They never change, so threads share them.

    With `follows`, the kernel may start before the one ahead of it in the stream has ended. It then
    waits for that one in the printer's `fuser_follow`.
    """

    def __init__(self, source: Source, grid: tuple[int, int, int], follows: bool) -> None:
        self._source, self._grid, self._follows = source, grid, follows

    def __missing__(self, stream: int) -> Any:
        source, config = self._source, cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._grid
        config.blockDimX, config.blockDimY, config.blockDimZ = source.launch.block
        config.sharedMemBytes, config.hStream = source.shared, cuda.CUstream(stream)
        attribute, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
        if source.cooperative:
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            attribute.value.cooperative = 1
        elif self._follows:
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], int(source.cooperative or self._follows)
        if len(self) >= _REMEMBERED_STREAMS:
            self.clear()
        self[stream] = config
        return config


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

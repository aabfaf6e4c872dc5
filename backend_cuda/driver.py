"""The CUDA driver: devices, their primary contexts, and memory that no array library owns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from fuser.backend_cuda import nvrtc
from fuser.backend_cuda.bindings import IS_INSTALLED, cuda
from fuser.dialects.errors import ArgumentError, FuserError
from fuser.dialects.target import MAX_CLUSTER, MAX_THREADS, Target

OLDEST_CAPABILITY = 80
LEGACY_STREAM = 0
_WAY_OUT = 'With device="sim", kernels run without a GPU'
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() {ret;}\n\0"


class DriverError(FuserError):
    """The CUDA driver refused a call."""


class OutOfMemoryError(DriverError, MemoryError):
    """The device has too little free memory."""


def fail(status: Any, action: str) -> None:
    kind = OutOfMemoryError if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DriverError
    raise kind(f"{action} failed with {status.name}")


def call(function: Callable[..., Any], *args: Any) -> Any:
    """Calls the driver, and gives the function's first result or raises its error."""
    status, *results = function(*args)
    if status:
        fail(status, function.__name__)
    return results[0] if results else None


@functools.cache
def _start() -> tuple[int, str]:
    """How many GPUs there are; and if there is none, why."""
    if not IS_INSTALLED:
        return 0, "cuda-bindings is not installed"
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:
        return 0, "no CUDA driver was found"
    if status and status != cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0, f"the CUDA driver did not start: cuInit failed with {status.name} ({int(status)})"
    return 0 if status else int(call(cuda.cuDeviceGetCount)), "no GPU was found"


def device_count() -> int:
    return _start()[0]


def obstacle() -> str:
    """Why kernels cannot run on this thread's GPU, or "" if they can."""
    if not device_count():
        return _start()[1]
    try:
        device()
    except FuserError as error:
        return error.message
    return ""


class Device:
    """A GPU, used through the primary context that PyTorch, CuPy and JAX use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = call(cuda.cuDeviceGet, index)
        self.name: str = call(cuda.cuDeviceGetName, 256, self._handle).split(b"\0")[0].decode()
        driver, compiler = call(cuda.cuDriverGetVersion) // 1000, nvrtc.release()[0]
        if driver < compiler:
            raise DriverError(
                f"the driver is for CUDA {driver}, and cannot load what NVRTC {compiler} builds; "
                f"update it, or install fuser[cu12] for a CUDA 12 driver. {_WAY_OUT}"
            )
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if major * 10 + minor < OLDEST_CAPABILITY:
            raise ArgumentError(
                f"{self.name} is sm_{major}{minor}, and fuser needs sm_80 or newer. {_WAY_OUT}"
            )
        self.target = Target(
            f"sm_{major}{minor}",
            self.attribute("MULTIPROCESSOR_COUNT"),
            self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )
        self.context = int(call(cuda.cuDevicePrimaryCtxRetain, self._handle))
        if self.target.has_clusters:
            self.target = dataclasses.replace(self.target, cluster=self._largest_cluster())

    def _largest_cluster(self) -> int:
        """How many blocks fit in a cluster if each needs a whole multiprocessor, by the driver."""
        with self.current():
            module = call(cuda.cuModuleLoadData, _EMPTY_KERNEL)
            kernel, config = call(cuda.cuModuleGetFunction, module, b"empty"), cuda.CUlaunchConfig()
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, kernel, limit, self.target.shared)
            config.gridDimX, config.gridDimY, config.gridDimZ = MAX_CLUSTER, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = MAX_THREADS, 1, 1
            config.sharedMemBytes = self.target.shared
            size = int(call(cuda.cuOccupancyMaxPotentialClusterSize, kernel, config))
            call(cuda.cuModuleUnload, module)
        return max(min(size, MAX_CLUSTER), 1)

    def __repr__(self) -> str:
        return f"cuda:{self.index}"

    def attribute(self, name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, which, self._handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's device, in a mode that does not disturb a graph capture."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(cuda.cuCtxPushCurrent, self.context)
        mode = call(cuda.cuThreadExchangeStreamCaptureMode, relaxed)
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()


def device(index: int | None = None) -> Device:
    """The GPU of that number, or else the one that this thread is using."""
    count = device_count()
    if not count:
        raise ArgumentError(f"{_start()[1]}. {_WAY_OUT}")
    if index is None:
        status, handle = cuda.cuCtxGetDevice()
        index = 0 if status else int(handle)
    if not 0 <= index < count:
        raise ArgumentError(f"there is no cuda:{index}; this process sees {count} GPUs")
    return _device(index)


_device = functools.cache(Device)


class Allocation:
    """Device memory, freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        with device.current():
            self.address = int(call(cuda.cuMemAlloc, max(size, 1)))
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with contextlib.suppress(DriverError), device.current():
        cuda.cuStreamSynchronize(LEGACY_STREAM)  # cuMemFree does not promise to wait.
        cuda.cuMemFree(address)

"""The CUDA driver: devices, their primary contexts, and memory that no array library owns."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cuda

from fuser.dialects.errors import ArgumentError, FuserError
from fuser.dialects.target import Target

OLDEST_CAPABILITY = 80
OLDEST_DRIVER = 13000
LEGACY_STREAM = 0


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
def device_count() -> int:
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:  # No driver is installed.
        return 0
    return 0 if status else int(call(cuda.cuDeviceGetCount))


class Device:
    """A GPU, used through the primary context that PyTorch, CuPy and JAX use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = call(cuda.cuDeviceGet, index)
        self.name: str = call(cuda.cuDeviceGetName, 256, self._handle).split(b"\0")[0].decode()
        if (version := call(cuda.cuDriverGetVersion)) < OLDEST_DRIVER:
            raise DriverError(f"the driver is for CUDA {version // 1000}; fuser needs 13 or newer")
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if major * 10 + minor < OLDEST_CAPABILITY:
            raise ArgumentError(f"{self.name} is sm_{major}{minor}; fuser needs sm_80 or newer")
        self.target = Target(
            f"sm_{major}{minor}",
            self.attribute("MULTIPROCESSOR_COUNT"),
            self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        )
        self.context = int(call(cuda.cuDevicePrimaryCtxRetain, self._handle))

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
        raise ArgumentError('no CUDA driver or GPU was found; device="sim" runs without one')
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

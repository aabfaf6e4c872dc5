"""CuPy arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import cupy

from fuser.backend_cuda import capture
from fuser.backend_cuda.driver import Device
from fuser.runtime.libraries.base import Library, Run, strided_view
from fuser.runtime.view import View


class CuPy(Library):
    name = "cupy"
    address = staticmethod(operator.attrgetter("data.ptr"))  # type: ignore[assignment]

    def key(self, array: Any) -> object:
        data = array.data
        return "cupy", array.dtype, array.shape, array.strides, data.ptr & 15, data.device_id

    def view(self, array: Any) -> View:
        return strided_view(array, array.data.ptr, array.data.device_id)

    def allocator(self, layout: View, device: Device) -> Callable[[], Any]:
        """CuPy's pool knows nothing of graphs, so a graph holds what was allocated for it."""
        shape, dtype, size = layout.shape, layout.dtype.numpy, layout.span[1]
        is_dense = layout.strides == layout.dense_strides or layout.is_empty
        strides = tuple(step * layout.dtype.size for step in layout.strides)
        current_stream = cupy.cuda.get_current_stream

        def empty() -> Any:
            if is_dense:
                array = cupy.ndarray(shape, dtype)
            else:
                array = cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)
            if (stream := current_stream().ptr) and capture.is_capturing(stream):
                capture.keep(stream, array.data.mem)
            return array

        return empty

    def stream(self, device: Device) -> Callable[[], int]:
        return lambda: cupy.cuda.get_current_stream().ptr

    def entered(self, run: Run, device: Device) -> Run:
        def enter(*arrays: Any) -> list[Any]:
            with cupy.cuda.Device(device.index), device.current():
                return run(*arrays)

        return enter


LIBRARY = CuPy()

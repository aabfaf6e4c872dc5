"""PyTorch tensors. Streams and allocation go through the entry points that Inductor's code uses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from fuser.backend_cuda.driver import Device, call
from fuser.dialects.dtypes import DTYPES
from fuser.dialects.errors import ArgumentError
from fuser.runtime.libraries.base import Library, Recognizer, Run, element_type
from fuser.runtime.view import View

TO_TORCH = {dtype: getattr(torch, dtype.numpy.name) for dtype in DTYPES}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
_C: Any = torch._C


class Torch(Library):
    name = "torch"
    address = staticmethod(torch.Tensor.data_ptr)

    def key(self, array: Any) -> object:
        return (
            type(array), array.dtype, array.shape, array.stride(), array.data_ptr() & 15,
            array.device, array.is_neg(),
        )  # fmt: skip

    def recognizer(self, arrays: Sequence[Any]) -> Recognizer | None:
        """Dynamo's guard compares all that the key holds but the alignment."""
        address, either, reduce, count = self.address, operator.or_, functools.reduce, len(arrays)
        if not all(isinstance(x, torch.Tensor) and not address(x) & 15 for x in arrays):
            return None
        guards = _C._dynamo.guards.TensorGuards
        check = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return lambda given: (
            len(given) == count and check(*given) and not reduce(either, map(address, given)) & 15
        )

    def view(self, array: Any) -> View:
        if array.dtype not in FROM_TORCH:
            raise ArgumentError(f"tensors of {array.dtype} are not supported")
        wraps = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if wraps or array.layout is not torch.strided or array.is_nested or array.is_neg():
            raise ArgumentError(f"this {type(array).__name__} is not a plain strided tensor")
        if array.device.type not in ("cuda", "cpu", "meta"):
            raise ArgumentError(f"tensors on {array.device} are not supported")
        device = array.get_device() if array.is_cuda else None
        dtype = FROM_TORCH[array.dtype]
        return View(dtype, tuple(array.shape), array.stride(), array.data_ptr(), device)

    def adopt(self, array: NDArray[Any]) -> Any:
        dtype = element_type(array.dtype)
        strides = [step // dtype.size for step in array.strides]
        result = torch.empty_strided(array.shape, strides, dtype=TO_TORCH[dtype], device="cpu")
        np.copyto(self.view(result).numpy(), array)
        return result

    def mark_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def allocator(self, layout: View, device: Device) -> Callable[[], Any]:
        empty = _C._dynamo.guards._empty_strided_cuda
        return functools.partial(empty, layout.shape, layout.strides, TO_TORCH[layout.dtype])

    def stream(self, device: Device) -> Callable[[], int]:
        torch.cuda.init()
        return functools.partial(_C._cuda_getCurrentRawStream, device.index)

    def entered(self, run: Run, device: Device) -> Run:
        index, context = device.index, device.context
        torch_device, driver_context = _C._cuda_getDevice, cuda.cuCtxGetCurrent

        def enter(*arrays: Any) -> list[Any]:
            if torch_device() == index and int(driver_context()[1]) == context:
                return run(*arrays)
            if torch_device() == index and not int(driver_context()[1]):
                call(cuda.cuCtxSetCurrent, context)  # As CUDA's runtime does on a new thread.
            with torch.cuda.device(index), device.current():
                return run(*arrays)

        return enter


LIBRARY = Torch()

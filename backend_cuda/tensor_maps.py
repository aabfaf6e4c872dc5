"""Encodes the `CUtensorMap`s that TMA kernels take as parameters.

The driver writes a map only to memory that is aligned to 64 bytes. The one that `cuda.bindings`
allocates is not, so the function is called through its address.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from ctypes import c_uint32, c_uint64, c_void_p

from fuser.backend_cuda.bindings import cuda
from fuser.backend_cuda.driver import call, fail
from fuser.backend_cuda.source import TensorMap
from fuser.dialects.index import ZERO, evaluate
from fuser.dialects.kernel.hopper import FAR

_SIZE = 128
_LONG_ROW = 1024
"""In rows of at least this many bytes, L2 fetches two lines at once, for this box and the next."""
_SMALL, _SPREADS = 128 << 10, 1 << 21
"""If the bit `_SPREADS` of a map's second word is set, TMA on Blackwell may touch any of the first
`_SMALL` bytes from the array's start. Some drivers set it for smaller arrays too, and NVIDIA's
notes for driver 595 say to clear it there."""
_VERSION = 12000
"""The version of CUDA whose form of the function is wanted."""
_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int, c_void_p, c_uint32, c_uint32, *[c_void_p] * 5, *[c_uint32] * 4
)


class Encoded:
    """A map at `address`, which stays valid as long as this object."""

    def __init__(self) -> None:
        self._memory = ctypes.create_string_buffer(2 * _SIZE)
        self.address = -(-ctypes.addressof(self._memory) // _SIZE) * _SIZE


@functools.cache
def _encode_tiled() -> Callable[..., int]:
    return _SIGNATURE(int(call(cuda.cuGetProcAddress, b"cuTensorMapEncodeTiled", _VERSION, 0)))


def encoder(described: TensorMap, symbols: Mapping[str, int]) -> Callable[[int], Encoded]:
    """Turns the address of an argument into its map. CUDA lists axes innermost first."""
    size, box = described.dtype.size, [*reversed(described.box)]
    offset = evaluate(described.offset, symbols) * size
    shape = [evaluate(e, symbols) for e in reversed(described.shape)]
    strides = [evaluate(e, symbols) * size for e in described.strides[-2::-1]]
    span = sum((n - 1) * step for n, step in zip(shape, [size, *strides], strict=True)) + size
    if described.back is not ZERO:
        # No stride can be negative, but addresses wrap around at 2^64. On this extra axis the
        # kernel always asks for the coordinate `FAR`, which lies `FAR * back` elements earlier.
        shape.append(FAR + 1)
        strides.append((1 << 64) // FAR - evaluate(described.back, symbols) * size)
        box.append(1)
    rank = len(box)
    swizzle = f"{described.swizzle}B" if described.swizzle else "NONE"
    element = int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"))
    fetched = 256 if shape[0] * size >= _LONG_ROW else 128
    layout = (
        (c_uint64 * rank)(*shape),
        (c_uint64 * rank)(*strides),
        (c_uint32 * rank)(*box),
        (c_uint32 * rank)(*[1] * rank),
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetched}B")),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )

    @functools.lru_cache(maxsize=256)
    def encode(address: int) -> Encoded:
        encoded = Encoded()
        if min(shape) > 0:  # An empty array has no map, and no box is read from it.
            status = _encode_tiled()(encoded.address, element, rank, address + offset, *layout)
            if status:
                fail(cuda.CUresult(status), "cuTensorMapEncodeTiled")
            if span < _SMALL:
                (c_uint64 * 2).from_address(encoded.address)[1] &= ~_SPREADS
        return encoded

    return encode

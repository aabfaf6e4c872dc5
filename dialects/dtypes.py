"""Element types: their names in IR text, in xDSL and in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute

Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `kind` is NumPy's letter: b(ool), i(nt), u(nsigned) or f(loat)."""

    name: str
    kind: str
    numpy: np.dtype[Any]
    ir: Attribute

    def __repr__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        """Bytes per element."""
        return self.numpy.itemsize

    @property
    def is_narrow_float(self) -> bool:
        """Whether arithmetic on this type happens in float32 and is rounded back."""
        return self.kind == "f" and self.size < 4

    @property
    def limits(self) -> tuple[Number, Number]:
        """The lowest and the highest value. For a float type these are its infinities, if any."""
        if self.kind == "b":
            return False, True
        if self.kind == "f":
            top = 448.0 if self is F8E4M3 else float("inf")
            return -top, top
        info = np.iinfo(self.numpy)
        return info.min, info.max

    def can_round(self, value: Number) -> bool:
        """Whether `round` takes `value`: only a float type has a place for an infinity or NaN."""
        return self.kind == "f" or value - value == 0

    def round(self, value: Number) -> Number:
        """`value` as this type stores it. Integers wrap around."""
        if self.kind in "iu":
            low = int(self.limits[0])
            return (int(value) - low) % (1 << 8 * self.size) + low
        if self.kind == "b":
            return bool(value)
        with np.errstate(all="ignore"):
            return float(np.float64(value).astype(self.numpy))


def _integer(name: str, numpy: type) -> DType:
    sign = builtin.Signedness.UNSIGNED if name[0] == "u" else builtin.Signedness.SIGNLESS
    dtype: np.dtype[Any] = np.dtype(numpy)
    return DType(name, name[0], dtype, builtin.IntegerType(8 * dtype.itemsize, sign))


BOOL = DType("i1", "b", np.dtype(np.bool_), builtin.i1)
I8, U8 = _integer("i8", np.int8), _integer("ui8", np.uint8)
I16, U16 = _integer("i16", np.int16), _integer("ui16", np.uint16)
I32, U32 = _integer("i32", np.int32), _integer("ui32", np.uint32)
I64, U64 = _integer("i64", np.int64), _integer("ui64", np.uint64)
F8E4M3 = DType("f8E4M3FN", "f", np.dtype(ml_dtypes.float8_e4m3fn), builtin.f8E4M3FN)
F8E5M2 = DType("f8E5M2", "f", np.dtype(ml_dtypes.float8_e5m2), builtin.f8E5M2)
F16 = DType("f16", "f", np.dtype(np.float16), builtin.f16)
BF16 = DType("bf16", "f", np.dtype(ml_dtypes.bfloat16), builtin.bf16)
F32 = DType("f32", "f", np.dtype(np.float32), builtin.f32)
F64 = DType("f64", "f", np.dtype(np.float64), builtin.f64)

DTYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}
BY_IR = {dtype.ir: dtype for dtype in DTYPES}


ATOMIC_OPS = ("add", "max")
ATOMIC_TYPES = "only i32 and i64 can combine, or f32 and f64 by adding"


def combines(op: str, dtype: DType) -> bool:
    """Whether the device can do one of `ATOMIC_OPS` on this type atomically."""
    return dtype in (I32, I64) or (op == "add" and dtype in (F32, F64))

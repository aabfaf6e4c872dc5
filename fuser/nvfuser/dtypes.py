"""Element types, and their promotion: PyTorch's, but arithmetic widens half types to Float."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fuser.dialects import dtypes
from fuser.dialects.dtypes import BY_NUMPY, F32, F64, I64, DType
from fuser.nvfuser.errors import DefinitionError
from fuser.runtime.libraries.torch import FROM_TORCH, LIBRARY
from fuser.tracing.numbers import DTYPES, Number
from fuser.tracing.promotion import as_value
from fuser.tracing.session import where
from fuser.tracing.tracer import Tracer

_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2}
_OTHER_TYPES = "convert to one of the types that docs/nvfuser.md lists"


class DataType(enum.Enum):
    """The last three exist only to be refused by name. Null means "not given"."""

    Double = dtypes.F64
    Float = dtypes.F32
    Half = dtypes.F16
    BFloat16 = dtypes.BF16
    Float8_e4m3fn = dtypes.F8E4M3
    Float8_e5m2 = dtypes.F8E5M2
    Int = dtypes.I64
    Index = dtypes.I64
    Int32 = dtypes.I32
    UInt64 = dtypes.U64
    Bool = dtypes.BOOL
    Null = None
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e8m0fnu = "float8_e8m0fnu"
    Float4_e2m1fn = "float4_e2m1fn"
    Float4_e2m1fn_x2 = "float4_e2m1fn_x2"

    def __repr__(self) -> str:
        return f"DataType.{self.name}"


PARTS = {DataType.ComplexFloat: F32, DataType.ComplexDouble: F64}
"""The type of the two parts of each complex type."""


def element(dtype: Any) -> DType:
    if not isinstance(dtype, DataType):
        raise DefinitionError(f"expected a DataType, not {dtype!r}", where())
    if not isinstance(dtype.value, DType):
        raise DefinitionError(f"{dtype!r} is not supported; {_OTHER_TYPES}", where())
    return dtype.value


def torch_dtype_to_nvfuser_dtype(dtype: Any) -> DataType:
    """Also takes the Python types bool, int, float and complex."""
    if dtype in (complex, torch.complex128, torch.complex64):
        return DataType.ComplexFloat if dtype is torch.complex64 else DataType.ComplexDouble
    found = BY_NUMPY[np.dtype(dtype)] if dtype in (bool, int, float) else FROM_TORCH.get(dtype)
    if found is None or found not in {member.value for member in DataType}:
        raise DefinitionError(f"{dtype} is not supported; {_OTHER_TYPES}", where())
    return DataType(found)


def as_real(tensor: Any) -> Any:
    """A real tensor as it is, and a complex one with a last axis for its two parts."""
    return LIBRARY.parts(tensor) if tensor.is_complex() else tensor


def dtype_of(x: Any) -> DType:
    """The type of an operand in a trace, which is a tracer, a number or a number's stand-in."""
    if isinstance(x, Tracer):
        return x.place.dtype
    if isinstance(x, Number):
        return DTYPES[x.kind]
    if np.dtype(type(x)) not in BY_NUMPY:
        raise TypeError(f"an operand is a tensor, a scalar or a real number, not {x!r}")
    return BY_NUMPY[np.dtype(type(x))]


class Scalar(Tracer):
    """One of nvFuser's scalars, which yields to a tensor of rank 0 when types are promoted."""


def is_scalar(x: Any) -> bool:
    return isinstance(x, Scalar) or not isinstance(x, Tracer)


def cast(x: Any, dtype: DType) -> Any:
    return Tracer(as_value(x, dtype))


def widened(dtype: DType) -> DType:
    return F32 if dtype.is_narrow_float else dtype


def _join(a: DType, b: DType) -> DType:
    if a is not b and a.is_narrow_float and b.is_narrow_float:
        return F32
    return max(a, b, key=lambda dtype: (_KINDS[dtype.kind], dtype.size))


def promote(operands: Sequence[Any]) -> DType:
    """Tensors with axes decide. Those of rank 0, and then scalars, can only raise the kind."""
    tiers: list[list[DType]] = [[], [], []]
    for x in operands:
        tiers[2 if is_scalar(x) else 0 if x.ndim else 1].append(dtype_of(x))
    result, *weaker = (functools.reduce(_join, tier) for tier in tiers if tier)
    for position, dtype in enumerate(weaker, 1):
        if _KINDS[dtype.kind] > _KINDS[result.kind]:
            from_scalars = bool(tiers[2]) and position == len(weaker)
            result = (F32 if dtype.kind == "f" else I64) if from_scalars else dtype
    return result

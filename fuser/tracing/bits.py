"""`x.view(dtype)`: the same bytes, read as elements of another type."""

from __future__ import annotations

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BF16, BY_NUMPY, DType
from fuser.dialects.index import ONE, ceildiv
from fuser.dialects.types import array_of
from fuser.tracing.promotion import dtype_from
from fuser.tracing.session import builder, is_equal
from fuser.tracing.stand_in import implements
from fuser.tracing.storage import View
from fuser.tracing.tracer import Tracer


@implements(np.ndarray.view)
def _view(x: Tracer, spelling: Any) -> Tracer:
    old, new, place = x.place.dtype, dtype_from(spelling), x.place
    if any(dtype.kind == "b" or (dtype.kind, dtype.size) == ("f", 1) for dtype in (old, new)):
        raise TypeError("booleans and floats of one byte have no view of their bits; use astype")
    strides = place.strides
    if old.size != new.size:
        if not x.ndim or not place.is_dense(-1):
            raise ValueError("for elements of another size, the last axis must be contiguous")
        if not is_equal(place.shape[-1] * old.size % new.size, 0):
            raise ValueError(f"the last axis must hold a multiple of {new.size} bytes")
        strides = (*(ceildiv(stride * old.size, new.size) for stride in strides[:-1]), ONE)
    view = View(place, strides, lambda x: _reread(x, new), lambda _, x: _reread(x, old))
    view.reach = place.reach
    return Tracer(view)


def _unsigned(size: int) -> DType:
    return BY_NUMPY[np.dtype(f"u{size}")]


def _reread(x: SSAValue, new: DType) -> SSAValue:
    b, old = builder(), array_of(x).dtype
    bits = b.map("to_bits", x) if old.kind == "f" else b.cast(x, _unsigned(old.size))
    if old.size != new.size:
        bits = _regrouped(Tracer(bits), _unsigned(new.size).numpy)
    if new.kind != "f":
        return b.cast(bits, new)
    return b.map("bf16_from_bits" if new is BF16 else "from_bits", bits)


def _regrouped(bits: Any, new: np.dtype[Any]) -> SSAValue:
    """Splits or joins the words along the last axis. The low bytes come first."""
    *outer, extent = bits.shape
    old, count = bits.dtype, extent * bits.itemsize // new.itemsize
    if new.itemsize < old.itemsize:
        shifts = np.arange(0, 8 * old.itemsize, 8 * new.itemsize, dtype=old)
        joined = (bits[..., None] >> shifts).astype(new).reshape(*outer, count)
    else:
        shifts = np.arange(0, 8 * new.itemsize, 8 * old.itemsize, dtype=new)
        joined = (bits.reshape(*outer, count, len(shifts)).astype(new) << shifts).sum(-1, new)
    value: SSAValue = joined.value
    return value

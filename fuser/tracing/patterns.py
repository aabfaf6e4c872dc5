"""Computes a constant matrix from its indices, if it is a ramp or a band.

NumPy works out `np.arange(n)[:, None] >= np.arange(n)` before the tracer sees it. As a formula,
such a mask takes no memory, and a chain can skip the tiles that it hides.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import DType
from fuser.dialects.tensor.builder import Builder

MIN_ELEMENTS = 1024
"""A smaller matrix stays a constant in memory."""
_EXACT = 1 << 24
"""Every integer below this is exact in float32."""


def from_indices(b: Builder, array: NDArray[Any], dtype: DType) -> SSAValue | None:
    """The array as a formula of its indices, or None if it has none.

    It must have two axes longer than 1, and be constant along each diagonal. From one diagonal to
    the next, a band changes its value once or twice, and a ramp changes by a fixed integer.
    """
    matrix = np.squeeze(array)
    if matrix.ndim != 2 or matrix.size < MIN_ELEMENTS:
        return None
    bits = matrix.view(f"u{dtype.size}")
    if not np.array_equal(bits[1:, 1:], bits[:-1, :-1]):
        return None
    line = np.concatenate([matrix[:0:-1, 0], matrix[0]])  # By column - row, from the lowest on.
    value = _band(b, line, matrix.shape, dtype) or _ramp(b, line, matrix.shape, dtype)
    return value and b.reshape(value, array.shape)


def _diagonal(b: Builder, shape: tuple[int, ...]) -> SSAValue:
    """The number of each element's diagonal, from 0 at the bottom left."""
    return b.map("add", b.map("sub", b.iota(shape, 1), b.iota(shape, 0)), shape[0] - 1)


def _band(b: Builder, line: NDArray[Any], shape: tuple[int, ...], dtype: DType) -> SSAValue | None:
    bits = line.view(f"u{dtype.size}")
    edges = (np.flatnonzero(bits[1:] != bits[:-1]) + 1).tolist()
    if (len(edges) != 1 and (len(edges) != 2 or bits[0] != bits[-1])) or (line != line).any():
        return None
    diagonal = _diagonal(b, shape)
    inside = b.map("ge", diagonal, edges[0])
    if len(edges) == 2:
        inside = b.map("and", inside, b.map("lt", diagonal, edges[1]))
    if dtype.kind == "b":
        return b.map("not", inside) if line[0] else inside
    return b.map("where", inside, *(b.constant(line[at].item(), dtype) for at in (edges[0], 0)))


def _ramp(b: Builder, line: NDArray[Any], shape: tuple[int, ...], dtype: DType) -> SSAValue | None:
    if dtype.kind == "b" or not (np.abs(line.astype(np.float64)) < _EXACT).all():
        return None
    first, step = int(line[0]), int(line[1]) - int(line[0])
    if (first + step * np.arange(len(line))).astype(line.dtype).tobytes() != line.tobytes():
        return None
    return b.cast(b.map("add", b.map("mul", _diagonal(b, shape), step), first), dtype)

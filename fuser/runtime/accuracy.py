"""The one numeric check: is a result as close to its float64 evaluation as its dtype allows?"""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from fuser.dialects.dtypes import BY_NUMPY

ROUNDINGS = {1: 1, 2: 3, 4: 16, 8: 16}
"""By a float's size in bytes, how many machine epsilons a short chain of ops may lose."""


def tolerance(dtype: DTypeLike, reduction: int = 1) -> float:
    """The relative error allowed in `dtype`, where sums of `reduction` terms are involved."""
    own = np.dtype(dtype)
    accumulator = own if own.itemsize >= 4 else np.dtype(np.float32)
    chain = ROUNDINGS[own.itemsize] * float(ml_dtypes.finfo(own).eps)
    return chain + 2 * math.sqrt(reduction) * float(ml_dtypes.finfo(accumulator).eps)


def mismatch(
    actual: NDArray[Any],
    exact: NDArray[Any],
    *,
    reduction: int = 1,
    through: DTypeLike | None = None,
    scale: float = 0.0,
) -> str:
    """Says how `actual` is off, or gives "" if it is not.

    Integers, NaNs and infinities must match. Another float may be off by `tolerance` times the sum
    of its own size and that of a typical element, or `scale` if that is more. `through` is the
    coarsest float type that values were rounded to on their way.
    """
    if actual.shape != exact.shape:
        return f"the shape is {actual.shape}, not {exact.shape}"
    if BY_NUMPY[actual.dtype].kind != "f":
        good = actual == exact
    else:
        with np.errstate(all="ignore"):
            got, wanted = actual.astype(np.float64), exact.astype(np.float64)
            rounded = wanted.astype(actual.dtype).astype(np.float64)
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
            typical = max(scale, float(np.median(sizes)) if sizes.size else 0.0)
            dtypes = [actual.dtype] if through is None else [actual.dtype, np.dtype(through)]
            bound = max(tolerance(dtype, reduction) for dtype in dtypes) * (abs(wanted) + typical)
            bound += max(float(ml_dtypes.finfo(dtype).smallest_subnormal) for dtype in dtypes)
            near = np.isfinite(wanted) & (abs(got - wanted) <= bound)
            good = near | (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    if np.all(good):
        return ""
    first = tuple(map(int, np.unravel_index(np.argmin(good), actual.shape)))
    count = f"{actual.size - np.count_nonzero(good)} of {actual.size} elements are off"
    return f"{count}; at {list(first)} is {actual[first]}, not {exact[first]}"

"""Seeded inputs, and the numeric check as an assertion."""

import numpy as np

from fuser.dialects.dtypes import BY_NUMPY
from fuser.runtime.accuracy import mismatch


def randn(*shape, dtype=np.float32, seed=0):
    """Normally distributed values. Arrays that should differ need different seeds or shapes."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def is_float(value):
    return isinstance(value, np.ndarray | np.generic) and BY_NUMPY[value.dtype].kind == "f"


def widen(value):
    """A copy of a NumPy array, in float64 if it holds floats. Anything else is left as it is."""
    if is_float(value):
        return value.astype(np.float64)
    return value.copy() if isinstance(value, np.ndarray) else value


def assert_close(actual, exact, **bounds):
    """Holds `actual` to its dtype's tolerance. `bounds` are `reduction`, `through` and `scale`."""
    __tracebackhide__ = True
    problem = mismatch(np.asarray(actual), np.asarray(exact), **bounds)
    assert not problem, problem

"""The numeric check accepts rounding errors and nothing more."""

import ml_dtypes
import numpy as np
import pytest
from support import randn

from fuser.runtime.accuracy import mismatch, tolerance

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@pytest.mark.parametrize("dtype", FLOATS)
def test_accepts_rounding_and_finds_one_wrong_element(dtype):
    exact = randn(8, 50, dtype=np.float64)
    actual = exact.astype(dtype)
    assert not mismatch(actual, exact)
    actual[3, 7] = exact[3, 7] + 1
    assert mismatch(actual, exact).startswith("1 of 400 elements are off; at [3, 7]")


def test_a_huge_element_does_not_hide_errors_in_the_others():
    exact = np.array([1e30, 1.0, 2.0, 3.0])
    assert mismatch(np.float32([1e30, 1.001, 2.0, 3.0]), exact)


@pytest.mark.parametrize(
    ("actual", "exact", "good"),
    [
        (np.nan, np.nan, True),
        (np.inf, np.inf, True),
        (np.inf, 1e6, True),
        (-np.inf, np.inf, False),
        (1.0, np.inf, False),
        (np.inf, 1.0, False),
        (np.nan, 1.0, False),
        (1.0, np.nan, False),
    ],
)
def test_special_values(actual, exact, good):
    assert (not mismatch(np.array(actual, np.float16), np.array(exact))) == good


def test_integers_and_shapes_are_exact():
    assert mismatch(np.array([2**60 + 1]), np.array([2**60]))
    assert mismatch(np.zeros(3), np.zeros((1, 3))) == "the shape is (3,), not (1, 3)"


def test_tolerance_grows_with_the_reduction_in_the_accumulator_type():
    assert tolerance(np.float32, 10**6) > 50 * tolerance(np.float32)
    assert tolerance(np.float16, 10**6) < 1.1 * tolerance(np.float16)

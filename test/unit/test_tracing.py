"""Each NumPy spelling, traced and interpreted, gives NumPy's shapes, dtypes and values."""

import warnings

import numpy as np
import pytest
from support import assert_close
from support.interpreting import Interpreted
from support.spellings import SPELLINGS, arguments, program

from fuser.tracing import leaves


def pick(names, *sizes):
    made = arguments(*sizes)
    return [made[name] for name in names]


def assert_acts_as_numpy(interpreted, fn, names, *sizes):
    ours, theirs = pick(names, *sizes), pick(names, *sizes)
    with warnings.catch_warnings(action="ignore"):
        expected = leaves([fn(*theirs), theirs])
    for position, pair in enumerate(zip(leaves([interpreted(*ours), ours]), expected, strict=True)):
        actual, wanted = map(np.asarray, pair)
        assert actual.dtype == wanted.dtype, f"result {position}"
        if pair[1] is not None:
            assert_close(actual, wanted, reduction=24)


@pytest.mark.parametrize("source", SPELLINGS, ids=lambda source: source[:40])
def test_constant_sizes(source):
    fn, names = program(source)
    assert_acts_as_numpy(Interpreted(fn, *pick(names)), fn, names)


@pytest.mark.parametrize("source", SPELLINGS, ids=lambda source: source[:40])
def test_symbolic_sizes_hold_wherever_their_facts_do(source):
    fn, names = program(source)
    interpreted = Interpreted(fn, *pick(names), symbolic=True)
    assert interpreted.fits(*pick(names))
    for sizes in ((4, 6), (4, 10), (6, 12), (5, 7)):
        if "xt" not in names and interpreted.fits(*pick(names, *sizes)):
            assert_acts_as_numpy(interpreted, fn, names, *sizes)

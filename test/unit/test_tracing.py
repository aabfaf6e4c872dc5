"""Each NumPy spelling, traced and interpreted, gives NumPy's shapes, dtypes and values."""

import pytest
from support.interpreting import Interpreted
from support.spellings import SPELLINGS, assert_acts_as_numpy, pick, program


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

"""NumPy's spellings, as kernels. A plain run takes a sample; `--examples 1000` takes them all."""

import random

from support.spellings import SPELLINGS, assert_acts_as_numpy, program

import fuser

SHUFFLED = random.Random(0).sample(SPELLINGS, len(SPELLINGS))


def pytest_generate_tests(metafunc):
    chosen = SHUFFLED[: metafunc.config.getoption("examples") or 10]
    metafunc.parametrize("source", chosen, ids=lambda source: source[:40])


def test_it_acts_as_numpy(source, device):
    fn, names = program(source)
    assert_acts_as_numpy(fuser.jit(fn, device=device), fn, names)

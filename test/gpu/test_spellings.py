"""NumPy's spellings, as kernels. A plain run takes a sample; `--examples 1000` takes them all."""

import random

import pytest
from support.numpy_calls import FORMS, Call, compare
from support.spellings import SPELLINGS, assert_acts_as_numpy, program

import fuser

SHUFFLED = random.Random(0).sample(SPELLINGS, len(SPELLINGS))


def pytest_generate_tests(metafunc):
    if "source" not in metafunc.fixturenames:
        return
    chosen = SHUFFLED[: metafunc.config.getoption("examples") or 10]
    metafunc.parametrize("source", chosen, ids=lambda source: source[:40])


def test_it_acts_as_numpy(source, device):
    fn, names = program(source)
    assert_acts_as_numpy(fuser.jit(fn, device=device), fn, names)


@pytest.mark.parametrize("share", range(16))
def test_random_calls_as_kernels(share, device, examples):
    """With `--examples 24`, each form is run twice. A plain run takes a sample."""
    forms = FORMS[share::16]
    for seed in examples(1):
        call = Call(forms[-1 - seed % len(forms)], seed)
        compare(call, lambda fn, *args: fuser.jit(fn, device=device)(*args))

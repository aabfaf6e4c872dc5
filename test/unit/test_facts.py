"""Which calls share a compilation. Nothing is compiled here: only traced and matched."""

import random

import numpy as np
import pytest

from fuser.jitting.arguments import Arguments
from fuser.jitting.facts import History
from fuser.jitting.variant import specialize


def empty(*shape):
    return np.empty(shape, np.int8)


def variants(calls, dynamic=None, fn=lambda x, w: (x * w).sum(-1)):
    history, found = History(dynamic), []
    for args in calls:
        call = Arguments(args, {})
        if all(variant.match(call) is None for variant in found):
            found.append(specialize(fn, call, history))
            assert found[-1].match(call) is not None
    return found


def types(variant):
    return [str(spec.array) for spec in variant.specs.values()]


LAYOUTS = {
    "middle": lambda n: (empty(4, n, 64), empty(64)),
    "row": lambda n: (empty(8, n), empty(n)),
    "square": lambda n: (empty(n, n), empty(n)),
    "prefix of a cache": lambda n: (empty(4, 9000, 64)[:, :n], empty(64)),
    "transposed": lambda n: (empty(n, 4, 64).transpose(1, 0, 2), empty(64)),
    "gapped": lambda n: (empty(n, 192)[:, :64], empty(64)),
    "padded": lambda n: (empty(5, n + 3)[:, :n], empty(n)),
    "reversed": lambda n: (empty(n, 64)[::-1], empty(64)),
}


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_size_never_takes_more_than_four_compilations(layout, dynamic, examples):
    sequences = [range(1, 200, 7), range(64, 0, -3), [1024, 2048, 4096, 8192, 1000, 3, 1]]
    for seed in examples(3):
        rng = random.Random(seed)
        units = (1, 2, 4, 8, 16, 128)
        sequences.append(
            [rng.choice([1, rng.randint(1, 64) * rng.choice(units)]) for _ in range(20)]
        )
    for lengths in sequences:
        assert len(variants(map(LAYOUTS[layout], lengths), dynamic)) <= 4


def test_only_the_size_that_changed_is_symbolic_and_it_keeps_its_divisor():
    first, second, third = variants((empty(n, 64), empty(64)) for n in (1024, 2048, 1536, 4096))
    assert types(first) == ["[1024, 64], i8", "[64], i8"]
    assert types(second) == types(third) == ["[s0 * 16, 64], i8", "[64], i8"]
    assert second.specs[0].array.shape[0].hi == 2048
    assert 1 << 20 < third.specs[0].array.size.hi < 1 << 31


def test_equal_sizes_share_a_symbol_until_they_differ():
    calls = [(empty(m, n), empty(n)) for m, n in [(33, 33), (35, 35), (35, 37)]]
    together, apart = variants(calls, dynamic=True)
    assert types(together) == ["[s0, s0], i8", "[s0], i8"]
    assert types(apart) == ["[s0, s1], i8", "[s1], i8"]


def test_one_row_gets_a_kernel_of_its_own():
    found = variants((empty(n, 64), empty(64)) for n in (517, 1, 300, 1))
    assert [types(variant)[0] for variant in found] == [
        "[517, 64], i8",
        "[1, 64], i8",
        "[s0, 64], i8",
    ]


def test_an_aligned_call_does_not_inherit_a_misaligned_kernel():
    base = np.zeros(80, np.float32)
    found = variants((base[k : k + 64], base[:64]) for k in (1, 0, 4, 5))
    assert [variant.specs[0].array.align for variant in found] == [4, 16]

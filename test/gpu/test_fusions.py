"""Kernels that exist only because of what the tensor passes decide."""

import numpy as np
import pytest
from support import check, randn


def joined(x):
    return np.concatenate([np.tanh(x), x[:, :9] * 2, -x], 1)


def pairs_then_rows(x):
    return x.reshape(-1, 2, 20).max(1).sum(1)


def unrelated(x):
    return x[0] + 1, x.T * 2, np.arange(5) * x[1, 1]


def centre(x):
    x -= x.mean(1, keepdims=True)


def part(x):
    x[:, 8:32] *= 2


def own_row(x):
    shifted = x - x.max(1, keepdims=True)
    return np.take_along_axis(shifted, (x[:, :1] > 0).astype(np.int64), 1)


@pytest.mark.parametrize("fn", [joined, pairs_then_rows, unrelated, centre, part, own_row])
def test_one_launch(fn):
    assert check(fn, randn(37, 40), reduction=40).ir("kernel").count("tensor.call") == 1


def test_a_recurrence_over_rows_reads_past_the_assignments_to_other_rows():
    def recur(x):
        for t in range(1, len(x)):
            x[t] += x[t - 1] * 0.5
        x[1:3, ::2] = x[4:6, 1::2]
        return x[2] + x[0], x[2:4, 1] + x[:2, 2]

    check(recur, randn(8, 6), reduction=8, scale=1.0)

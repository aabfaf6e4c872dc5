"""What a NumPy user writes first: new arrays that are filled in, and masks."""

import threading

import numpy as np
import pytest
from scipy import special

import fuser


def rows(x):
    out = np.zeros((3, 4), x.dtype)
    first, out[2] = out[0], 7
    out[1] = x[0] * 2
    first += x[1]
    out.T[3] -= 1
    return out, out.sum(), first


def accumulated(x):
    total = np.ones(4)
    for row in x:
        total += row
    return total / total[0] + np.eye(4)[(x[0] > 0).astype(int)]


def through_views(x):
    out = np.empty(12)
    grid = out.reshape(3, 4)
    np.multiply(x, 2, out=grid)
    counts = np.zeros(2, np.int64)
    np.add.at(counts, (x > 0).astype(int), 1)
    return np.concatenate([out, out]), x @ grid.T, counts


def converted(x):
    return np.array([x[0], x[1]]), np.asarray(x, np.float32), np.array([x[0, 0], 1.0])


def masks(x):
    x[x < 0] *= 0.5
    x[x > 1] = np.sqrt(x[x > 1]) + x[x > 1]
    return x[x > 0].sum(), np.mean(x[x[:, 0] > -9]), x[x < 0].max()


def statistics(x):
    return np.median(x, 1), np.histogram(x, 5)[0], np.percentile(x, [10, 50], 0, keepdims=True)


@pytest.mark.parametrize("fn", [rows, accumulated, through_views, converted, masks, statistics])
def test_it_gives_numpys_values(fn, device):
    x, y = (np.random.default_rng(0).standard_normal((3, 4)) * 2 for _ in "xy")
    for got, want in zip((*fuser.jit(fn, device=device)(x), x), (*fn(y), y), strict=True):
        np.testing.assert_allclose(got, want, strict=True)


def test_a_new_array_is_real_until_then():
    seen = []

    def fn(x):
        table = np.zeros(3)
        table[1:] = np.linalg.solve(np.eye(2) * 2, np.ones(2))
        other = threading.Thread(target=lambda: seen.append(type(np.zeros(1))))
        other.start()
        other.join()
        return x * table + float(table.sum()) + len(table.tobytes())

    original = np.zeros
    assert fuser.jit(fn, device="sim")(np.ones(3)).tolist() == [25, 25.5, 25.5]
    assert seen == [np.ndarray] and np.zeros is original


@pytest.mark.parametrize(
    "fn", [lambda x: x[x > 0], lambda x: x[x > 0] + x[x > 1], lambda x: x + x[x > 0]]
)
def test_shapes_that_depend_on_data_are_refused(fn):
    with pytest.raises(fuser.TraceError, match="depend on the data"):
        fuser.jit(fn, device="sim")(np.ones(4))


def test_scipys_special_functions(device):
    def fn(x):
        return special.erf(x) + special.expit(x) + special.gammaln(x) + special.xlogy(x - 1, x)

    x = np.arange(1.0, 5)
    np.testing.assert_allclose(fuser.jit(fn, device=device)(x), fn(x))

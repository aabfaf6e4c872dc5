"""What a trace relies on, what it keeps as constants, and what it refuses."""

import collections
import math

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, randn
from support.interpreting import Interpreted

import fuser
from fuser import ops
from fuser.dialects.module import to_text
from fuser.dialects.scalar_ops import compute

BF16, F8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
TABLE = randn(6, seed=9)


def run(fn, *args):
    return Interpreted(fn, *args)(*args)


def assign_to_zeros(x):
    np.tri(*x.shape)[0] = x[0]


def accumulate_in_zeros(x):
    np.add(x, 1, out=np.tri(*x.shape))


def update_broadcast(x):
    np.broadcast_to(x[0], x.shape)[0] = 1


def update_uncertain_reshape(x):
    y = x.T + 1
    y.reshape(-1)[0] = 0
    y.sum()


def update_uncertain_complex_reshape(x):
    z = (x * 1j).T + 1
    z.reshape(-1)[0] = 0
    z.sum()


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a branch .* np.where"),
        (lambda x: max(x[0, 0], 0), "a branch .* np.where"),
        (lambda x: x.dtype.type(x), "astype"),
        (lambda x: math.sqrt(x.sum()), "NumPy's functions rather than math's"),
        (lambda x: x.sum().item(), r"item\(\) needs an array's values"),
        (lambda x: x[x > 0], "depend on the data; use np.where"),
        (lambda x: np.where(x > 0), "depend on the data"),
        (lambda x: np.unique(x), "np.unique: the shape would depend on the data"),
        (lambda x: x.nonzero(), "np.nonzero: the shape would depend on the data"),
        (lambda x: x[: x.argmax()], "a slice bound .* np.arange"),
        (lambda x: np.tri(6)[x.argmax(1)], "fuser.ops.take"),
        (lambda x: np.partition(x, 1), "np.partition cannot be traced"),
        (lambda x: np.linalg.inv(x), "np.linalg.inv cannot be traced"),
        (lambda x: np.frexp(x), "np.frexp: it cannot be traced"),
        (lambda x: np.subtract.reduce(x), "only these ufuncs"),
        (lambda x: np.cross(x, x, axisa=0), "np.cross: its traced form got .* 'axisa'"),
        (lambda x: x.tolist(), "tolist cannot be traced"),
        (lambda x: x + x.T, r"\(4, 6\) and \(6, 4\) do not broadcast"),
        (lambda x: x @ x, "do not align"),
        (lambda x: x.reshape(5, -1), r"\(4, 6\) cannot become \(5, -1\)"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: x[4], "4 is outside an axis of 4"),
        (lambda x: x[[0, -5]], "-5 is outside an axis of 4"),
        (lambda x: x[x], "not float32"),
        (lambda x: x[:0].max(), "no identity"),
        (lambda x: x & 1, "bitwise_and"),
        (lambda x: x.astype("m8[s]"), r"timedelta64\[s\] is not supported"),
        (lambda x: x.astype(np.int8) + 300, "300 out of bounds for int8"),
        (lambda x: x.astype(int) ** -1, "negative integer powers"),
        (lambda x: np.add(x, x, out=x.astype(int)), "cannot cast float32 to int64"),
        (lambda x: ops.uniform(3, x[0, 0]), "a seed and an offset are integers"),
        (lambda x: fuser.tag(x, 3), "a name is a string"),
        (assign_to_zeros, "fuser.ops.zeros"),
        (accumulate_in_zeros, "is a constant"),
        (update_broadcast, "read-only"),
        (update_uncertain_reshape, r"call .copy\(\) before the reshape"),
        (update_uncertain_complex_reshape, r"call .copy\(\) before the reshape"),
    ],
)
def test_a_refusal_has_the_line_and_a_way_out(fn, words):
    with pytest.raises(fuser.TraceError, match=words) as caught:
        run(fn, randn(4, 6))
    *_, (_, _, last_line) = fn.__code__.co_lines()
    assert caught.value.where == f"{__file__}:{last_line}"


def test_a_traced_array_cannot_leave_its_call():
    kept = []
    run(kept.append, randn(3))
    with pytest.raises(fuser.TraceError, match="kept after its function returned"):
        kept[0] + 1
    with pytest.raises(fuser.TraceError, match="belongs to another call"):
        run(lambda x: x + kept[0], randn(3))


@pytest.mark.parametrize("dtype", [BF16, F8])
def test_narrow_floats_follow_the_rules_of_float16(dtype):
    def fn(x, f):
        kept = x * 2.5, x + f, x @ x.T, x.sum(), x.mean(0), np.exp(x), x + x.astype(np.int8)
        return kept, (x + x.astype(np.float16), x * np.float32(2), x + x.astype(np.int16))

    kept, widened = run(fn, randn(2, 3, dtype=dtype), 0.5)
    assert {x.dtype for x in kept} == {np.dtype(dtype)}
    assert {x.dtype for x in widened} == {np.dtype(np.float32)}


def test_narrow_floats_accumulate_in_float32():
    ones = np.ones(4096, BF16)
    assert run(lambda x: [x.sum(), x @ x, x.cumsum()[-1]], ones) == [4096] * 3


def test_results_keep_their_nest_and_arguments_their_identity():
    pair, x = collections.namedtuple("pair", "same rest"), randn(3)
    result = run(lambda x: {"a": pair(x, [-x, None, x.shape])}, x)["a"]
    assert result.same is x and result.rest[1:] == [None, (3,)]
    assert (result.rest[0] == -x).all()


@pytest.mark.parametrize(
    "make",
    [
        np.nanmax,
        lambda x: np.sinc(x[0]),
        lambda x: np.nan_to_num(x[0], nan=np.float64(1)),
        lambda x: np.searchsorted(np.sort(x), x[0]),
        lambda x: np.digitize(x[0], [0, 1]),
        lambda x: np.interp(x[0], [0, 1], [2, 3]),
        lambda x: np.choose(x.argmax(), x),
        lambda x: np.exp(x[0] * 1j),
    ],
)
def test_a_result_that_is_a_scalar_is_not_updated_in_place(make):
    def fn(x):
        kept = other = make(x)
        other += 1
        return kept.real

    np.testing.assert_allclose(run(fn, randn(3)), fn(randn(3)), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.take(x, [True, False, True]),
        lambda x: np.take(x, x > 0),
        lambda x: np.isclose(x, [0, 1, 2], atol=1),
    ],
)
def test_operands_are_converted_as_in_numpy(fn):
    np.testing.assert_array_equal(run(fn, randn(3)), fn(randn(3)), strict=True)


def test_only_a_constant_with_information_takes_memory():
    def fn(x):
        return x * np.ones((4, 6)) + np.arange(6) + np.tile(TABLE, (4, 1)) * TABLE[None]

    assert [c.shape for c in Interpreted(fn, randn(4, 6)).traced.constants] == [(1, 6)]


def test_a_sparse_update_writes_only_its_elements():
    def fn(cache, row):
        cache[5] = row

    text = to_text(Interpreted(fn, randn(64, 8), randn(8)).traced.module)
    assert "to %cache at(" in text


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16, np.complex64])
def test_an_update_through_a_view_of_the_bits_reaches_the_argument(dtype):
    def fn(x):
        x.view(dtype).real[1] = 3

    ours, theirs = randn(8, 6), randn(8, 6)
    run(fn, ours), fn(theirs)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.mean(1) + x.var(1),
        lambda x: x.reshape(-1) * x.shape[1] ** -0.5 / np.sqrt(x.size),
        lambda x: x[:, None].T[::-1, :, 1:],
        lambda x: np.triu(x) + ops.arange(x.shape[1]) + ops.uniform(x.shape, 1),
        lambda x: np.concatenate([x, np.zeros_like(x)], 1).cumsum(1),
        lambda x: np.pad(x, 1).ravel(),
    ],
)
def test_these_rely_on_no_size(fn):
    interpreted, other = Interpreted(fn, randn(4, 6), symbolic=True), randn(9, 35)
    assert not interpreted.traced.conditions
    assert_close(interpreted(other), fn(other), reduction=70)


@pytest.mark.parametrize(
    ("fn", "fitting"),
    [
        (lambda x: x * len(x), [6]),
        (lambda x: x + np.arange(x.shape[0]), [6]),
        (lambda x: x if x.shape[0] > 4 else -x, [5, 6, 7, 8]),
        (lambda x: x.reshape(2, -1), [2, 4, 6, 8]),
        (lambda x: x[:4], [4, 5, 6, 7, 8]),
    ],
)
def test_what_is_asked_about_a_size_becomes_a_fact(fn, fitting):
    interpreted = Interpreted(fn, randn(6), symbolic=True)
    assert [n for n in range(2, 9) if interpreted.fits(randn(n))] == fitting


@pytest.mark.parametrize(
    ("fn", "pinned"),
    [
        (lambda x, f: np.clip(x, -f, f) / (1 - f**2) * np.sqrt(f), False),
        (lambda x, f: x * f if f > 0 else x, False),
        (lambda x, f: x * math.sqrt(2 * f) + np.float32(f), True),
        (lambda x, f: x + np.linspace(0, f, 3) + np.full(3, f, np.float32), True),
    ],
)
def test_a_float_is_a_run_time_value_unless_python_needs_it(fn, pinned):
    interpreted = Interpreted(fn, randn(3), 0.5)
    assert interpreted.fits(randn(3), 0.25) != pinned
    assert_close(interpreted(randn(3), 0.5), fn(randn(3), 0.5), through=np.float32)


def test_philox_gives_its_published_block():
    words = compute("philox", np.int64(0), np.int64(0), np.arange(4), np.int64(0))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_random_numbers_depend_only_on_seed_offset_and_position():
    x = ops.uniform(60, 7, 1)
    assert (ops.uniform((3, 4, 5), np.array([7]), 1).ravel() == x).all()
    assert (ops.uniform(10, 7, 1) == x[:10]).all()
    assert not np.isin(x, [ops.uniform(60, 7, 2), ops.uniform(60, 8, 1)]).any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
def test_random_numbers_have_their_distributions(dtype):
    flat, bell = (draw(20_000, 3, dtype=dtype).astype(float) for draw in (ops.uniform, ops.normal))
    assert flat.min() >= 0 and flat.max() < 1
    assert abs(np.histogram(flat, 8, (0, 1))[0] - 2500).max() < 200
    assert np.allclose([bell.mean(), bell.var(), (bell**4).mean() / 3], [0, 1, 1], atol=0.05)


def test_ops_work_outside_a_trace():
    x = randn(5, dtype=np.float64)
    assert_close(ops.erf(x), np.array([math.erf(v) for v in x]))
    assert_close(ops.sigmoid(x) * ops.rsqrt(4.0), 0.5 / (1 + np.exp(-x)))
    assert_close(ops.erfinv(ops.erf(x / 4)), x / 4)
    assert ops.take(x, [-1, 5]).tolist() == [x[-1], 0]
    assert ops.zeros(2, None).dtype == np.float64
    assert fuser.tag(x, "x") is x

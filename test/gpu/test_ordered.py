"""Sorts, top-k, scans and scattered reductions against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import fuser
from fuser import ops
from fuser.dialects.tensor import binning

draw = np.random.default_rng(0)


def integers(*shape, dtype=np.float32, high=4):
    return draw.integers(-high + 1, high, shape).astype(dtype)


def special(*shape):
    x = integers(*shape, high=40)
    x.flat[::7], x.flat[5::17], x.flat[3::11], x.flat[2::13] = np.nan, -np.nan, np.inf, -np.inf
    x.flat[1::19] = -0.0
    return x


def exactly(fn, *args, reference=None, **options):
    fused, want = fuser.jit(fn, **options), (reference or fn)(*args)
    np.testing.assert_equal(fused(*args), want)
    np.testing.assert_equal(fn(*args), want)
    return len(fused.lower(*args).kernels)


def largest(x, k):
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return np.take_along_axis(x, order, -1), order


def compose(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def recurrence(a, b):
    h = b.copy()
    for i in range(1, h.shape[1]):
        h[:, i] += a[:, i] * h[:, i - 1]
    return h


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((5, 9), 1), ((5, 300), 1), ((3, 4099), 1), ((700, 70), 0), ((2, 1100, 72), 1), ((40000,), 0)],
)
def test_a_scan_fuses_with_the_work_around_it(shape, axis, device):
    scan = lambda x: np.cumsum(x * 2, axis) + x  # noqa: E731
    assert exactly(scan, integers(*shape), device=device) == 1


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.int8, np.float16, np.bool_])
def test_blocks_pass_on_totals_of_any_type(dtype, device):
    x = (np.sort(integers(5000, 8, high=99), 0)[::-1] * (1 + 2**33 * (dtype is np.int64))).astype(
        dtype
    )
    exactly(lambda x: np.minimum.accumulate(x[::-1] if dtype is np.int8 else x), x, device=device)
    exactly(lambda x: np.maximum.accumulate(x), x, device=device)


def test_windows_of_blocks_wait_for_each_other_in_turn():
    for seed in range(3):
        device = fuser.Simulator(multiprocessors=2, seed=seed)
        exactly(lambda x: np.cumsum(x), integers(11 * 8192 + 5), device=device)


def test_one_program_scans_any_length(device):
    fused = fuser.jit(lambda x: np.cumsum(x[:, ::-1], 1)[:, ::-1], dynamic=True, device=device)
    for x in (integers(3, 50), integers(3, 1001), integers(2, 70001)):
        np.testing.assert_equal(fused(x), np.cumsum(x[:, ::-1], 1)[:, ::-1])


@pytest.mark.parametrize("shape", [(2, 7), (2, 300), (1, 9000), (2, 300, 66)])
def test_a_combiner_need_not_commute(shape, device):
    scan = lambda a, b: ops.associative_scan(compose, (a, b), 1)[1]  # noqa: E731
    exactly(scan, integers(*shape, high=2), integers(*shape), reference=recurrence, device=device)


def test_a_combiner_may_use_other_values(device):
    def capped(x, most):
        return ops.associative_scan(lambda a, b: np.minimum(a + b, most), x, 0)

    x, most = np.abs(integers(100, 3)), np.float32([5, 50, 500])
    exactly(capped, x, most, reference=lambda x, m: np.minimum(x.cumsum(0), m), device=device)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: ops.top_k(x, 9), "k is 9, and the axis has 8"),
        (lambda x: ops.associative_scan(lambda a, b: a > b, x, 1), "gives .bool."),
        (lambda x: ops.associative_scan(lambda a, b: a[:, ::-1] + b, x, 1), "mixes elements"),
        (lambda x: ops.associative_scan(lambda a, b: a.sum() + b, x, 1), "mixes elements"),
        (lambda x: ops.associative_scan(x, np.add), "its first argument is the function"),
        (lambda x: ops.associative_scan(lambda a, b: a[0], (x, x)), "must return 2 .* not 1"),
        (lambda x: np.bincount(x[0].astype(int), x[0, :1], 4), "the weights have shape"),
        (lambda x: np.bincount(x[0].astype(int)), "give the number of bins"),
    ],
)
def test_refusals_name_the_line(fn, message):
    with pytest.raises(fuser.TraceError, match=f"test_ordered.py.*{message}"):
        fuser.jit(fn, device="sim")(integers(3, 8))


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 1), 1), ((50, 3), 1), ((5, 300), 1), ((100, 7), 0), ((9000,), 0)]
)
def test_sorts_are_stable_and_put_nan_last(shape, axis, device):
    x = special(*shape)
    exactly(lambda x: np.sort(x, axis), x, device=device)
    exactly(lambda x: x.argsort(axis, kind="stable"), x, device=device)


def test_a_stable_sort_keeps_the_order_of_zeros(device):
    x = special(3, 40)
    got = fuser.jit(lambda x: np.sort(x, stable=True), device=device)(x)
    assert got.tobytes() == np.sort(x, stable=True).tobytes()


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64, np.float16, np.float64])
def test_every_kind_of_key(dtype, device):
    x = integers(3, 70, dtype=dtype)
    exactly(
        lambda x: (np.sort(x), *ops.top_k(x, 2)),
        x,
        reference=lambda x: (np.sort(x), *largest(x, 2)),
        device=device,
    )


@pytest.mark.parametrize(("length", "k"), [(8, 8), (256, 8), (300, 0), (20001, 50), (5000, 2000)])
def test_top_k_picks_each_index_once(length, k, device):
    x = special(4, length)
    x[1], x[2], x[3] = np.nan, -np.inf, integers(length, high=900)
    exactly(lambda x: ops.top_k(x, k), x, reference=lambda x: largest(x, k), device=device)


@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.minimum])
def test_many_updates_of_many_bins(ufunc, device):
    def scatter(base, rows, columns, updates):
        result = base.copy()
        ufunc.at(result, (rows, slice(None), columns), updates)
        return result

    rows, columns = draw.integers(-10, 10, (2, 300)) // [[1], [2]]
    exactly(scatter, integers(10, 3, 9), rows, columns, integers(300, 3), device=device)


def test_bincount(device):
    bins, weights = draw.integers(0, 90, 300), integers(300, dtype=np.float64)
    exactly(lambda i, w: np.bincount(i, w, 100), bins, weights, device=device)
    exactly(lambda i: np.bincount(i, minlength=3), draw.integers(0, 3, 9000), device=device)


def test_bfloat16_is_sorted_as_it_is(device):
    x = integers(2, 33, dtype=ml_dtypes.bfloat16)
    got = fuser.jit(lambda x: np.sort(x), device=device)(x)
    np.testing.assert_equal(got.astype(np.float32), np.sort(x.astype(np.float32)))


def test_scans_and_scattered_sums_can_be_scheduled_by_hand(device):
    def both(bins, weights):
        return np.bincount(bins, weights, 70), np.cumsum(weights)

    bins, weights = draw.integers(0, 70, 80), integers(80, dtype=np.float64)
    exactly(both, bins, weights, schedule=lambda s: None, device=device)
    with pytest.raises(fuser.ScheduleError, match="a sort takes several kernels"):
        fuser.jit(lambda x: np.sort(x), schedule=lambda s: None, device=device)(weights)


@pytest.mark.parametrize(("count", "most"), [(700, 1 << 30), (300, 0)])
def test_indices_are_counted_in_blocks_or_go_through_a_network(count, most, monkeypatch, device):
    monkeypatch.setattr(binning, "MOST_COMPARISONS", most)
    bins = (99 ** draw.random(count)).astype(int)
    exactly(
        lambda i, x: np.bincount(i, x, minlength=99),
        bins,
        integers(count, dtype=float),
        device=device,
    )


def test_a_manual_schedule_scans_halves_with_a_combiner(device):
    fused = fuser.jit(
        lambda x: ops.associative_scan(np.add, x, 0), schedule=lambda s: None, device=device
    )
    np.testing.assert_array_equal(fused(np.ones(40, np.float16)), np.arange(1, 41))


def test_index_arrays_that_the_function_makes_may_be_among_the_indices(device):
    def by_rows(base, columns, updates):
        result = base.copy()
        np.subtract.at(result, (np.arange(3)[:, None], columns), updates)
        return result

    for dtype in (np.float32, np.int32):
        base, updates = integers(3, 5, dtype=dtype), integers(3, 8, dtype=dtype)
        exactly(by_rows, base, draw.integers(0, 5, (3, 8)), updates, device=device)


def test_ufuncs_without_a_reducer_accumulate(device):
    exactly(lambda x: np.fmax.accumulate(x, 1), special(2, 40), device=device)
    exactly(lambda x: np.bitwise_xor.accumulate(x), integers(40, dtype=np.int8), device=device)
    x = np.float32([-np.inf] * 20 + [0, 1, np.inf, np.inf, 2])
    fused = fuser.jit(lambda x: np.logaddexp.accumulate(x), device=device)
    np.testing.assert_allclose(fused(x), np.logaddexp.accumulate(x), 1e-6)


@pytest.mark.parametrize("shape", [(37, 50), (5, 1001), (2, 1024), (2, 20_001)])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_the_results_of_a_scan_leave_through_shared_memory(shape, dtype):
    def fn(x):
        sums = np.cumsum(x, -1, dtype)
        return sums, sums > 0

    exactly(fn, integers(*shape, dtype=dtype), dynamic=False)

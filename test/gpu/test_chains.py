"""Products whose results are reduced or multiplied again: attention, in all its spellings."""

import ml_dtypes
import numpy as np
import pytest
from support.attention import (
    as_on,
    attend,
    compare,
    distance,
    largest_temporary,
    operands,
    random_sum_over_heads,
    random_variant,
    scores,
    softmax,
    wide,
)
from support.running import build

import fuser

draw = np.random.default_rng(0)


def full(q, k, v):
    return attend(scores(q, k), v)


def causal(q, k, v):
    s = scores(q, k)
    return attend(np.where(distance(s) >= 0, s, -np.inf), v)


@pytest.mark.parametrize("part", range(16))
def test_random_variants(part, examples):
    for seed in examples(16)[part::16]:
        fn, args, options = random_variant(seed)
        lowered = compare(fn, *args, **options)
        if args[0].dtype.itemsize == 2:
            assert 'iterdomain.stage "weighted' in lowered.ir("iterdomain"), seed


@pytest.mark.parametrize("part", range(4))
def test_random_sums_over_heads(part, examples):
    for seed in examples(4)[part::4]:
        fn, args, options = random_sum_over_heads(seed)
        lowered = compare(fn, *args, **options)
        if args[0].dtype.itemsize == 2:
            assert 'iterdomain.stage "weighted' in lowered.ir("iterdomain"), seed


@pytest.mark.parametrize(("multiprocessors", "launches"), [(1, 1), (64, 2)])
def test_the_heads_of_a_group_are_summed_before_they_are_rounded(multiprocessors, launches):
    def summed(q, k, v):
        return wide(np.sign(q @ k.mT) @ v).sum(0)

    q, k, v = draw.integers(-99, 100, (3, 2, 256, 16)).astype(np.float16)
    lowered = compare(summed, q, k, v, tolerance=1e-9, **as_on(multiprocessors=multiprocessors))
    assert len(lowered.kernels) == launches


@pytest.mark.parametrize(("sign", "backwards"), [(1, True), (-1, False)])
def test_the_tiles_with_most_work_go_first(sign, backwards):
    def triangle(q, k, v):
        s = scores(q, k)
        return attend(np.where(sign * distance(s) >= 0, s, -np.inf), v)

    lowered = compare(triangle, *operands(draw, 1, 1, 1, 256, 256, 16, 16))
    assert ("iterdomain.reverse" in lowered.ir("iterdomain")) == backwards


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_no_scores_are_stored(arch, dtype):
    q, k, v = operands(draw, 1, 2, 1, 300, 300, 32, 16, dtype)
    lowered = compare(causal, q, k, v, **as_on(arch, 2))
    assert len(lowered.kernels) == 1 and largest_temporary(lowered) == 2 * 300 * 16
    assert "iterdomain.live" in lowered.ir("iterdomain")


def test_the_weights_stay_in_registers_and_the_products_overlap():
    text = compare(
        full, *operands(draw, 1, 3, 3, 256, 384, 128, 128), **as_on(multiprocessors=2)
    ).ir()
    assert "%weights = kernel.alloc : !tensor.array<[64], f16, local>" in text
    assert "kernel.wait mma pending 1" in text


@pytest.mark.parametrize(("queries", "head"), [(256, 128), (384, 32)])
def test_warpgroups_take_turns_at_laborious_scores(queries, head):
    def capped(q, k, v):
        s = 30 * np.tanh(scores(q, k) / 30)
        return attend(np.where(distance(s) >= 0, s, -np.inf), v)

    args = operands(draw, 1, 2, 2, queries, 400, head, head)
    assert (
        "kernel.barrier block only arrive"
        in compare(capped, *args, **as_on(multiprocessors=2)).ir()
    )


def test_a_where_after_the_softmax_clears_rows_that_show_none():
    def cleared(q, k, v, shown):
        weights = softmax(np.where(shown, scores(q, k), -np.inf))
        return np.where(shown, weights, 0).astype(v.dtype) @ v

    shown = draw.random((70, 90)) < 0.5
    shown[[0, 69]] = False
    assert len(compare(cleared, *operands(draw, 1, 2, 2, 70, 90, 32, 32), shown).kernels) == 1


def test_float32_weights_of_half_operands_are_not_stored():
    lowered = compare(
        lambda q, k, v: softmax(scores(q, k)) @ v, *operands(draw, 1, 2, 2, 70, 90, 32, 32)
    )
    assert largest_temporary(lowered) < 2 * 70 * 90


def test_symbolic_lengths_share_one_kernel():
    def causal(q, k, v):
        s = scores(q, k)
        return attend(np.where(np.tril(np.ones_like(s, bool)), s, -np.inf), v)

    fused = fuser.jit(causal, dynamic=True, **as_on())
    for queries, keys in [(130, 270), (70, 75), (200, 201)]:
        q, k, v = operands(draw, 1, 2, 2, queries, keys, 32, 32)
        want = causal(*(x.astype(np.float64) for x in (q, k, v)))
        np.testing.assert_allclose(fused(q, k, v), want, atol=4e-3)
    assert "iterdomain.live" in fused.lower(q, k, v).ir("iterdomain")


def test_more_queries_than_keys_leave_rows_that_show_none():
    compare(causal, *operands(draw, 1, 1, 1, 203, 70, 32, 32))


def test_a_finite_mask_weighs_the_keys_of_a_hidden_row_equally():
    mask = np.zeros((140, 260), np.float32)
    mask[:, :128] = mask[5] = np.finfo(np.float32).min
    q, k, v = operands(draw, 1, 1, 1, 140, 260, 32, 32)
    got = fuser.jit(lambda q, k, v, m: attend(scores(q, k) + m, v), **as_on())(q, k, v, mask)
    np.testing.assert_allclose(got[0, 0, 5], v[0, 0].astype(float).mean(0), atol=2e-3)
    rest = full(*(x.astype(float) for x in (q, k[:, :, 128:], v[:, :, 128:])))
    np.testing.assert_allclose(got[0, 0, 6:], rest[0, 0, 6:], atol=2e-3)


@pytest.mark.parametrize(("dtype", "other"), [(np.float64, -np.inf), (np.int32, 2)])
def test_a_choice_in_another_type_is_added_to_the_scores(dtype, other):
    def biased(q, k, v, bias):
        s = np.where(bias > -3, scores(q, k), -np.inf)
        return attend(s + np.where(bias > -2, bias, other).astype(np.float32), v)

    bias = draw.integers(-3, 3, (20, 40)).astype(dtype)
    compare(biased, *operands(draw, 1, 1, 1, 20, 40, 16, 16), bias)


def test_products_still_overlap_in_a_walk_of_at_most_two_steps():
    fn, args, options = random_variant(41)
    assert not any(binary.serializes for binary in build(fuser.jit(fn, **options).lower(*args)))


def test_huge_equal_scores_give_the_mean():
    q = np.full((1, 1, 70, 64), 133120, ml_dtypes.bfloat16)
    v = draw.standard_normal(q.shape).astype(q.dtype)
    compare(lambda q, k, v: attend(wide(q @ k.swapaxes(-1, -2)) * 0.11, v), q, q.copy(), v)


@pytest.mark.parametrize("window", [3, 1, 10, 0])
def test_slices_of_the_keys_merge_when_most_are_empty(window):
    def decode(q, k, v, end):
        at = np.arange(k.shape[2])
        return attend(np.where((at < end) & (at >= end - window), scores(q, k), -np.inf), v)

    q, k, v = operands(draw, 1, 4, 1, 1, 2100, 32, 32)
    lowered = compare(decode, q, k, v, np.array([1500], np.int32), **as_on(multiprocessors=8))
    assert len(lowered.kernels) == 2


def test_a_paged_cache_is_gathered_as_it_is_loaded():
    def decode(q, keys, values, pages):
        k, v = (x[pages].reshape(2, 1, -1, 32) for x in (keys, values))
        return full(q, k, v)

    q, keys, values = (
        draw.standard_normal(s).astype("e") for s in [(2, 4, 1, 32), *[(99, 16, 32)] * 2]
    )
    pages = draw.permutation(99)[:48].reshape(2, 24).astype(np.int32)
    assert largest_temporary(compare(decode, q, keys, values, pages)) < 24 * 16 * 32


def test_live_tiles_are_found_in_data():
    def documents(q, k, v, ids):
        return attend(np.where(ids[:, None] == ids, scores(q, k), -np.inf), v)

    ids = np.repeat([4, 1, 7], [300, 900, 900])
    lowered = compare(documents, *operands(draw, 1, 2, 1, 2100, 2100, 16, 16), ids)
    assert "live_min" in lowered.ir("iterdomain")


@pytest.mark.parametrize("axis", [0, 2])
def test_a_softmax_along_another_axis_takes_several_kernels_and_is_explained(axis):
    def other(q, k, v):
        return softmax(scores(q, k), axis).astype(v.dtype) @ v

    args = operands(draw, 2, 1, 1, 64, 64, 16, 16)
    compare(other, *args)
    assert "products form a chain only if" in str(fuser.jit(other, **as_on()).explain(*args))


def test_a_head_that_is_too_wide_is_cut():
    compare(full, *operands(draw, 1, 1, 1, 40, 40, 16, 272))


def test_a_mild_mask_is_pointed_out():
    def mild(q, k, v):
        s = scores(q, k)
        return attend(np.where(distance(s) >= 0, s, np.float32(-1e4)), v)

    args = operands(draw, 1, 1, 1, 64, 64, 16, 16)
    compare(mild, *args)
    assert "mask of -10000" in str(fuser.jit(mild, **as_on()).explain(*args))


def test_chains_can_be_left_out():
    pipeline = fuser.Pipeline.parse(
        str(fuser.Pipeline.default()).replace("segment", "segment{chains=false}")
    )
    assert (
        len(
            compare(
                full,
                *operands(draw, 1, 1, 1, 64, 64, 16, 16),
                pipeline=pipeline,
                device=as_on()["device"],
            ).kernels
        )
        == 3
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("depth", [24, 300])
@pytest.mark.parametrize(
    "reduce",
    [
        np.sum,
        np.min,
        np.argmin,
        lambda x, axis: np.log(np.exp(x - x.max(axis, keepdims=True)).sum(axis)) + x.max(axis),
    ],
)
def test_a_product_is_reduced_in_its_epilogue(reduce, depth, axis):
    a, b = (draw.integers(-2, 3, (n, depth)).astype(np.float16) for n in (150, 333))
    lowered = compare(lambda a, b: reduce(wide(a @ b.T), axis), a, b)
    assert largest_temporary(lowered) < 150 * 333 // 8


@pytest.mark.parametrize("k", [-3, 0, 5])
def test_a_constant_band_is_computed_from_indices(k):
    x, band = np.ones((40, 50), np.float32), np.tri(40, 50, k, bool) & ~np.tri(40, 50, k - 7, bool)
    ramp = np.arange(40)[:, None] - np.arange(50) + k
    for constant in (band, ~band, np.where(band, 2.0, -np.inf), ramp, ramp * np.float32(3)):
        fused = fuser.jit(lambda x, c=constant: x * c, **as_on())
        np.testing.assert_array_equal(fused(x), x * constant)
        assert "%constant" not in fused.lower(x).ir("tensor")


def test_a_known_mask_may_be_assigned_under():
    def assigned(q, k, v):
        s = scores(q, k)
        s[..., np.arange(40)[:, None] < np.arange(40)] = -np.inf
        return attend(s, v)

    assert len(compare(assigned, *operands(draw, 1, 1, 1, 40, 40, 16, 16)).kernels) == 1


def test_a_chain_that_adds_to_an_argument_stores_no_scores():
    def residual(x, q, k, v):
        x += full(q, k, v)

    q, k, v = operands(draw, 1, 1, 1, 70, 70, 16, 16)
    want, fused = q + full(q, k, v), fuser.jit(residual, **as_on())
    fused(x := q.copy(), q, k, v)
    np.testing.assert_allclose(x, want, atol=1e-2)
    assert largest_temporary(fused.lower(x, q, k, v)) < 70 * 70


def test_a_cache_is_appended_to_and_masked_without_a_copy():
    def decode(q, k, v, new, at):
        v[:, :, at] = new
        shown = np.arange(300) <= at
        return attend(np.where(shown, scores(q, k), -np.inf), np.where(shown[:, None], v, 0))

    q, k, v = operands(draw, 1, 1, 1, 1, 300, 16, 16)
    v[:, :, 200:], new, at = np.nan, np.ones(16, v.dtype), np.array(200)
    fused, expected = fuser.jit(decode, **as_on()), v.copy()
    np.testing.assert_allclose(fused(q, k, v, new, at), decode(q, k, expected, new, at), atol=2e-3)
    np.testing.assert_equal(v, expected)
    assert largest_temporary(fused.lower(q, k, v, new, at)) < v.size


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda q, k, v: (full(q, k, v), scores(q, k)), "the function returns or stores it"),
        (lambda q, k, v: attend(np.pad(scores(q, k[..., 1:, :]), (0, 1))[:1, :1], v), "tensor.pad"),
    ],
)
def test_explain_says_why_scores_are_stored(fn, reason):
    args = operands(draw, 1, 1, 1, 32, 32, 16, 16)
    assert reason in " ".join(fuser.jit(fn, **as_on()).explain(*args).notes)


def test_a_finite_mask_of_data_skips_tiles_but_not_in_rows_that_it_covers():
    def eager(q, k, v, is_real):
        s = scores(q, k)
        return attend(np.where((distance(s) >= 0) & is_real, s, np.float32(-1e30)), v)

    args = operands(draw, 1, 2, 1, 1100, 1100, 16, 128)
    lowered = compare(eager, *args, np.arange(1100) >= 150)
    assert "iterdomain.live" in lowered.ir("iterdomain")


def test_a_shared_bias_with_its_heads_last_is_copied_into_rows():
    def biased(q, k, v, bias):
        return attend(scores(q, k) + bias.transpose(2, 0, 1), v)

    bias = draw.standard_normal((72, 80, 2)).astype(np.float32)
    lowered = compare(biased, *operands(draw, 3, 2, 2, 72, 80, 16, 16), bias)
    assert len(lowered.kernels) == 2 and largest_temporary(lowered) == bias.size


def test_transposed_float32_values_fit_a_small_shared_memory():
    q, k, v = operands(draw, 1, 1, 1, 130, 40, 80, 256, np.float32)
    compare(full, q, k, np.ascontiguousarray(v.swapaxes(2, 3)).swapaxes(2, 3), **as_on("sm_89", 1))


@pytest.mark.parametrize("by_index", [True, False])
def test_a_bias_may_hide_all_that_a_finite_mask_shows(by_index):
    def padded(q, k, v, is_past, padding):
        s = scores(q, k)
        shown = distance(s) >= 0 if by_index else is_past
        return attend(np.where(shown, s, np.float32(-1e30)) + padding, v)

    padding = np.where(np.arange(520) < 150, -np.inf, 0).astype(np.float32)
    compare(padded, *operands(draw, 1, 2, 1, 520, 520, 16, 128), np.tri(520, dtype=bool), padding)

"""Programs on which automatic fusion compilers have given wrong values."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import assert_close, check, randn

import fuser
from fuser import ops


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_a_sum_over_strides_of_zero():
    check(lambda x: x.sum(0), np.broadcast_to(np.float32(3), (2, 3)))


def test_padding_one_element(device):
    padded = fuser.jit(lambda x: np.pad(x, 1), device=device)(np.array([5], np.float32))
    assert padded.tolist() == [0, 5, 0]


def test_sums_of_an_empty_array():
    check(lambda x: (x.sum(1), x.sum(2)), randn(3, 4, 0, 5))


def test_slices_of_different_alignment():
    check(lambda x: x[4:32] + x[3:31], randn(36))


def test_padding_and_joining_at_each_offset():
    def fn(x):
        padded = [np.pad(x, (k, 8 - k)) for k in range(9)]
        return padded + [np.concatenate([x[:k] * 2, x, x[k:8]]) for k in range(9)]

    check(fn, randn(32))


def test_lanes_that_share_an_element_under_different_masks():
    def fn(x):
        wide = np.pad(x, 1)
        return np.stack([x, -x], -1), np.pad(np.repeat(x, 2), 1), wide[2:] + wide[:-2]

    check(fn, randn(48))


@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_at_which_a_slice_becomes_empty(device, dynamic):
    def fn(x):
        return x[2:] - x[:-2], x[1::2], x[3:].sum(), ops.arange(x.shape[0] - 3)

    fused = fuser.jit(fn, device=device, dynamic=dynamic)
    for x in map(randn, (9, 7, 3, 2, 5)):
        for got, expected in zip(fused(x), fn(x), strict=True):
            assert_close(got, expected)


def test_one_function_on_layout_after_layout(device):
    fused, memory = fuser.jit(lambda x: x + x, device=device), randn(64 * 18 + 2)
    layouts = [(0, 16, 1), (2, 16, 1), (1, 16, 1), (0, 18, 1), (0, 17, 1), (0, 0, 1), (0, 1, 64)]
    for offset, row, column in layouts * 2:
        x = as_strided(memory[offset:], (64, 16), (4 * row, 4 * column))
        assert (fused(x) == x + x).all()


def test_memory_order_is_not_logical_order():
    check(lambda x: x + 5, as_strided(randn(64), (4, 8), (4, 32)))


@pytest.mark.parametrize("length", [7, 64])
def test_extremes_of_infinities_and_of_a_nan_at_each_position(length):
    x = randn(length + 2, length)
    x[np.arange(length), np.arange(length)] = np.nan
    x[-2], x[-1] = -np.inf, np.inf
    check(lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin(1)), x)


def test_softmax_of_minus_infinities_and_then_a_zero(device):
    x = np.array([[-np.inf] * 2000 + [0]], np.float32)
    assert fuser.jit(softmax, device=device)(x).tolist() == [[0] * 2000 + [1]]


def test_softmax_of_a_huge_product(device):
    x = randn(4, 300)
    got = fuser.jit(lambda x: softmax(x * 1e14), device=device)(x)
    assert (got == (x == x.max(-1, keepdims=True))).all()


def test_division_rounds_down(device):
    divide = fuser.jit(lambda a, b: (a // b, a % b), device=device)
    big = 2**62 + 1
    a, b = np.array([[7, -7, 7, -7, big, -big], [2, 2, -2, -2, 3, 3]])
    assert [x.tolist() for x in divide(a, b)] == [(a // b).tolist(), (a % b).tolist()]
    assert divide(np.ones(4), np.array(0.1))[0].tolist() == [9] * 4
    assert divide(np.ones(4, np.float32), np.array([0.1], np.float32))[0].tolist() == [9] * 4
    smallest = np.array([-(2**31)], np.int32)
    assert [x.item() for x in divide(smallest, np.array([-1], np.int32))] == [-(2**31), 0]


def test_a_quotient_that_is_floored_or_compared_is_exact(device):
    def fn(x, d):
        return np.floor(x / d), (x / d).astype(np.int32), x / d == 1

    d = np.arange(1, 65, dtype=np.float32)[:, None]
    x = d * np.arange(32, dtype=np.float32)
    for got, expected in zip(fuser.jit(fn, device=device)(x, d), fn(x, d), strict=True):
        assert (got == expected).all()


def test_a_variance_far_from_zero():
    check(lambda x: (x.var(0), x.var(1)), randn(300, 200, dtype=np.float64) + 1e9, scale=1e8)


def test_an_update_of_a_scalar_that_all_blocks_read():
    def fn(s, x):
        s += 1
        return x * s

    check(fn, np.array(2, np.float32), randn(50_000))


def test_a_python_float_is_never_baked_in(device):
    fused, x = fuser.jit(lambda x, top: np.clip(x, -top, top), device=device), randn(100) * 5
    for limit in (1.0, 2.0, 7.0, 1.0):
        assert (fused(x, limit) == np.clip(x, -limit, limit)).all()
    assert fused.compilations == 1


@pytest.mark.needs_gpu
def test_a_python_float_is_not_in_the_disk_cache(tmp_path):
    script = (
        "import sys, numpy as np, fuser\n"
        "clip = fuser.jit(lambda x, top: np.clip(x, -top, top))\n"
        "print(clip(np.arange(9, dtype=np.float32), float(sys.argv[1])).max())"
    )
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    for limit in ("1.0", "7.0"):
        command = [sys.executable, "-c", script, limit]
        assert subprocess.check_output(command, env=environment, text=True).strip() == limit


def test_a_branch_on_a_python_float_is_taken_anew(device):
    fused, x = fuser.jit(lambda x, p: x / p if p > 0 else x, device=device), randn(8)
    for p, divisor in [(2.0, 2), (0.0, 1), (4.0, 4), (2.0, 2)]:
        assert (fused(x, p) == x / divisor).all()


@pytest.mark.parametrize("rows", [65535, 65536, 131071])
def test_more_rows_than_a_grid_is_high(rows):
    check(lambda x: x.sum(1), randn(rows, 3))


def test_an_index_out_of_range_reads_zero_and_writes_nothing(device):
    def fn(x, i):
        taken = x[i]
        x[i] = -1
        return taken

    memory = np.arange(1, 13, dtype=np.float32)
    taken = fuser.jit(fn, device=device)(memory[4:8], np.array([1, -1, 4, -5, 2**40, -(2**63)]))
    assert taken.tolist() == [6, 8, 0, 0, 0, 0]
    assert memory.tolist() == [1, 2, 3, 4, 5, -1, 7, -1, 9, 10, 11, 12]


def test_random_numbers_do_not_depend_on_the_kernel(device):
    def fn(x, seed):
        noise = ops.uniform(x.shape, seed, 5)
        return noise, noise.T + 0, (noise * x).sum(0), ops.normal(x.shape, seed)

    fused, x = fuser.jit(fn, device=device), randn(33, 20)
    for seed in (1, 2, 2**40 + 1):
        got, expected = fused(x, seed), fn(x, seed)
        assert (got[0] == expected[0]).all() and (got[1] == expected[1]).all()
        assert_close(got[2], expected[2], reduction=33)
        assert_close(got[3], expected[3])


@pytest.mark.needs_gpu
def test_small_inputs_whose_output_needs_wide_indices():
    import torch

    fused = fuser.jit(lambda a, b: a[:, None] + b[None])
    for shape in ((2, 8), (2024, 1024)):
        a, b = torch.randn(2, *shape, device="cuda", dtype=torch.float16)
        assert torch.equal(fused(a, b), a[:, None] + b[None])


@pytest.mark.needs_gpu
def test_more_elements_than_32_bits_count():
    import torch

    x = torch.randint(0, 100, (65_600, 32_771), device="cuda", dtype=torch.int8)
    x[-1, -2] = 127
    assert torch.equal(fuser.jit(lambda x: x + 1)(x), x + 1)
    assert torch.equal(fuser.jit(lambda x: x.T[::-1].copy())(x), x.T.flip(0))
    for axis in (0, 1):
        total = fuser.jit(lambda x, axis=axis: x.sum(axis, np.int32))(x)
        assert torch.equal(total, x.sum(axis, dtype=torch.int32))
    assert fuser.jit(lambda x: x.argmax())(x).item() == x.numel() - 2
    last = torch.tensor([x.numel() - 2], device="cuda")
    assert fuser.jit(lambda x, i: x.ravel()[i])(x, last).item() == 127


def test_a_token_before_flattened_patches_leaves_the_channels_index_plain(device):
    def embed(patches, token):
        rows = (patches.transpose(0, 3, 1, 2) + 1).reshape(2, 16, 9).transpose(0, 2, 1)
        return softmax(np.concatenate([token, rows], 1))

    args = randn(2, 3, 3, 16), randn(2, 1, 16)
    check(embed, *args, reduction=16)
    assert "mod 16" not in fuser.jit(embed, device=device, dynamic=False).lower(*args).ir(
        "iterdomain"
    )

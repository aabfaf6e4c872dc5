"""Sorts, top-k, scans and scattered sums under torch.compile."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, compiled, rand
from torch._higher_order_ops.associative_scan import associative_scan_op

from fuser.torch_backend import matmuls, report


def integers(*shape, high=9, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randint(0, high, shape).to(DEVICE, dtype)


def spoiled(x):
    x.view(-1)[::7], x.view(-1)[3::11], x.view(-1)[2::13] = math.nan, math.inf, -math.inf
    return x


def fused_like_eager(fn, *args, reference=None, **options):
    with report() as seen:
        got = compiled(fn, **options)(*args)
    torch.testing.assert_close(got, (reference or fn)(*args), equal_nan=True)
    assert not seen.left, str(seen)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_sort(dim, descending):
    x = spoiled(integers(20, 70))
    fused_like_eager(lambda x: x.sort(dim=dim, descending=descending, stable=True)[:], x)
    fused_like_eager(lambda x: (x * 2).sort(dim, descending).values, x)


@pytest.mark.parametrize("largest", [False, True])
def test_topk(largest):
    x = torch.rand(5, 300, device=DEVICE).argsort(1).float()
    fused_like_eager(lambda x: x.topk(4, largest=largest)[:], x)
    fused_like_eager(lambda x: x.topk(4, 0, largest).values.softmax(0), x)


def test_running_extremes_and_logcumsumexp():
    x = integers(3, 300)
    x[0, :40], x[1, 100:102], x[2, 250] = -math.inf, math.inf, math.nan
    fused_like_eager(lambda x: (*x.cummax(1), *x.cummin(1), x.logcumsumexp(1)), x)


def test_a_recurrence_keeps_the_order_of_its_operands():
    def scan(a, b):  # The public function takes only tensors on a GPU.
        combine = lambda a0, b0, a1, b1: [a0 * a1, a1 * b0 + b1]  # noqa: E731
        parts = [a.movedim(1, 0), b.movedim(1, 0)]
        return associative_scan_op(combine, parts, additional_inputs=())[1].movedim(0, 1)

    def loop(a, b):
        h = b.clone()
        for i in range(1, h.shape[1]):
            h[:, i] += a[:, i] * h[:, i - 1]
        return h

    a, b = integers(2, 300, 3, high=3) - 1, integers(2, 300, 3)
    fused_like_eager(scan, a, b, reference=loop)


COMBINERS = {
    "linear": lambda a0, b0, a1, b1: [a0 * a1, a1 * b0 + b1],
    "rotation": lambda a0, b0, a1, b1: [a0 * a1 - b0 * b1, a0 * b1 + b0 * a1],
    "segments": lambda a0, b0, a1, b1: [a0 | a1, torch.where(a1, b1, torch.logaddexp(b0, b1))],
}


@pytest.mark.parametrize("name", COMBINERS)
def test_the_gradient_of_a_recurrence_couples_its_parts(name):
    def scan(a, b):
        return associative_scan_op(COMBINERS[name], [a, b], additional_inputs=())[1]

    def loop(a, b):
        states = [(a[0], b[0])]
        for step in zip(a[1:], b[1:], strict=True):
            states.append(COMBINERS[name](*states[-1], *step))
        return torch.stack([state[1] for state in states])

    a, b, dy = rand(9, 3, grad=True), rand(9, 3, seed=1, grad=True), rand(9, 3, seed=2)
    a, leaves = (a > 0.5, [b]) if name == "segments" else (a, [a, b])
    with report() as seen:
        got = torch.autograd.grad(compiled(scan)(a, b), leaves, dy)
    torch.testing.assert_close(got, torch.autograd.grad(loop(a, b), leaves, dy))
    assert not seen.left and seen.graphs[1].fused["scan_by"] == 1


def test_index_add():
    index = integers(200, high=90, dtype=torch.int64)
    fused_like_eager(
        lambda x, i, u: x.index_add(0, i, u, alpha=2), integers(99, 40), index, integers(200, 40)
    )
    many = integers(9000, high=4, dtype=torch.int64)
    fused_like_eager(lambda i: i.new_zeros(4).index_add(0, i, torch.ones_like(i)), many)


@pytest.mark.parametrize("width", [32, 3])
def test_the_gradient_of_an_embedding(width):
    tokens, dy = integers(4, 50, high=30, dtype=torch.int64), integers(4, 50, width)
    table = integers(40, width).requires_grad_()
    embed = lambda table: F.embedding(tokens, table, padding_idx=3)  # noqa: E731
    with report() as seen:
        got = torch.autograd.grad(compiled(embed)(table), table, dy)
    torch.testing.assert_close(got, torch.autograd.grad(embed(table), table, dy))
    assert not seen.left


@pytest.mark.parametrize("blocks", [False, True])
def test_scaled_mm(blocks):
    a, b = (integers(128, 512, high=3, dtype=torch.float8_e4m3fn) for _ in "ab")
    scales = (
        (integers(4, 128, high=3).T, integers(1, 4, high=3).T + 1)
        if blocks
        else (integers(128, 1), integers(1, 128))
    )

    def exact(a, b, sa, sb):
        sa, sb = (s.repeat_interleave(128, dim) if blocks else s for s, dim in ((sa, 1), (sb, 0)))
        return ((a.float() * sa) @ (b.float().T * sb)).bfloat16()

    if DEVICE == "cuda" or not blocks:  # PyTorch has block scales only there.
        product = lambda a, b, *scales: torch._scaled_mm(a, b.T, *scales, out_dtype=torch.bfloat16)  # noqa: E731
        fused_like_eager(product, a, b, *scales, reference=exact, matmul="fuser")
    fused_like_eager(exact, a, b, *scales)


def test_int_mm_and_grouped_mm():
    a, b = integers(32, 64, dtype=torch.int8), integers(48, 64, dtype=torch.int8)
    fused_like_eager(lambda a, b: torch._int_mm(a, b.T), a, b, matmul="fuser")
    x, w = integers(200, 64, dtype=torch.bfloat16), integers(3, 32, 64, dtype=torch.bfloat16)
    ends = torch.tensor([37, 37, 200], dtype=torch.int32, device=DEVICE)
    exact = lambda x, w, _: torch.cat([x[:37] @ w[0].T, x[37:] @ w[2].T])  # noqa: E731
    grouped = lambda x, w, ends: torch._grouped_mm(x, w.mT, ends)  # noqa: E731
    fused_like_eager(grouped, x, w, ends, reference=exact, matmul="fuser")


def test_a_product_of_bytes_is_taken_by_default_for_its_epilogue(monkeypatch):
    monkeypatch.setattr(matmuls, "_TILE", 4)  # So that this small product counts as many tiles.
    a, b = integers(64, 512, dtype=torch.int8), integers(64, 512, high=5, dtype=torch.int8)
    fused_like_eager(lambda a, b: (torch._int_mm(a, b.T) >> 4).short(), a, b)


def test_a_combiner_may_make_a_constant():
    def combine(a0, b0, a1, b1):
        return [a0 | a1, b1 + torch.where(a1, 0.0, b0)]

    def restarting(starts, x):
        return associative_scan_op(combine, [starts, x], additional_inputs=())[1]

    def exact(_, x):
        return x.view(-1, 10).cumsum(1).flatten()

    starts = torch.arange(100, device=DEVICE) % 10 == 0
    fused_like_eager(restarting, starts, integers(100), reference=exact)


def test_the_gradients_of_grouped_mm():
    """Three groups are empty, and the rows past the last end hold NaN."""
    x, w = integers(200, 64, high=3, dtype=torch.bfloat16), integers(6, 32, 64, high=3).bfloat16()
    dy, sizes = integers(200, 32, high=2, dtype=torch.bfloat16), [0, 37, 0, 130, 8, 0]
    x[175:], dy[175:] = math.nan, math.nan
    ends = torch.tensor(sizes, device=DEVICE).cumsum(0).int()
    grouped = compiled(lambda x, w: torch._grouped_mm(x, w.mT, ends))
    with report() as seen:
        dx, dw = torch.autograd.grad(grouped(x.requires_grad_(), w.requires_grad_()), (x, w), dy)
    assert not seen.left, str(seen)
    for group, (rows, gradient) in enumerate(
        zip(x[:175].split(sizes), dy[:175].split(sizes), strict=True)
    ):
        torch.testing.assert_close(dw[group], gradient.T @ rows, rtol=0, atol=0)
        torch.testing.assert_close(
            dx[:175].split(sizes)[group], gradient @ w[group], rtol=0, atol=0
        )
    assert not dx[175:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_scatter_reduce(reduce, dtype):
    base, updates = integers(30, 3, dtype=dtype) - 4, integers(50, 3, dtype=dtype).flip(0) - 4
    if dtype.is_floating_point:
        spoiled(updates[:5])

    def both(base, index, updates):
        return [
            base.scatter_reduce(0, index, updates, reduce, include_self=own)
            for own in (True, False)
        ]

    fused_like_eager(both, base, integers(50, 3, high=20, dtype=torch.int64), updates)


def test_floats_are_added_atomically_only_where_that_is_allowed():
    def add(base, index, updates):
        return base.scatter_add(0, index, updates), base.index_add(0, index[:, 0], updates)

    args = integers(30, 3), integers(50, 3, high=20, dtype=torch.int64), integers(50, 3)
    fused_like_eager(add, *args)
    torch.use_deterministic_algorithms(True)
    try:
        with report() as seen:
            torch.testing.assert_close(compiled(add)(*args), add(*args))
    finally:
        torch.use_deterministic_algorithms(False)
    assert str(seen).count("fuser would add atomically") == 2


def test_histc():
    fused_like_eager(lambda x: torch.histc(x * 0.25, 10, 0.5, 5), spoiled(integers(999, high=24)))


def test_the_gradient_of_a_table_that_scores_index():
    def attend(q, table):
        places = torch.arange(48, device=DEVICE)
        scores = (q @ q.mT).float() / 16 + table[:, places[:, None] - places + 47]
        return scores.softmax(-1).to(q.dtype) @ q

    q, table = integers(4, 2, 48, 16, high=3).half(), integers(2, 95, high=2).requires_grad_()
    with report() as seen:
        got = torch.autograd.grad(compiled(attend)(q, table), table, q)
    assert not seen.left, str(seen)
    assert all("is stored" not in region.explain() for region in seen.regions)
    torch.testing.assert_close(
        got, torch.autograd.grad(attend(q, table), table, q), atol=0.03, rtol=0.02
    )


@pytest.mark.parametrize(
    "scan", [torch.cumsum, torch.logcumsumexp, lambda x, dim: x.cummax(dim)[0]]
)
def test_the_gradients_of_scans(scan):
    x, dy = (integers(3, 300) / 4).requires_grad_(), integers(3, 300).flip(1) - 4
    got = torch.autograd.grad(compiled(lambda x: scan(x, 1))(x), x, dy)
    torch.testing.assert_close(got, torch.autograd.grad(scan(x, 1), x, dy), atol=1e-3, rtol=1e-3)

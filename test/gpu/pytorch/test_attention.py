"""Attention under torch.compile: written out, as SDPA and as flex_attention, with gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, compiled
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from fuser.passes.iterdomain.schedulers.chain import summary
from fuser.torch_backend import report


def draw(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def wide(x):
    return x if x.dtype is torch.float64 else x.float()


def attend(q, k, v, change=lambda s: s):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return change(wide(q @ k.mT) * q.shape[-1] ** -0.5).softmax(-1).to(v.dtype) @ v


def distance(s):
    return torch.arange(s.shape[-2], device=s.device)[:, None] - torch.arange(
        s.shape[-1], device=s.device
    )


def causal(q, k, v):
    return attend(q, k, v, lambda s: s.masked_fill(distance(s) < 0, -math.inf))


def compare(fn, inputs, gradients=3, reference=None, spoil=lambda g: g, **options):
    """Checks the result and the gradients against float64, and gives the report and the results."""

    def run(fn, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs[:gradients]]
        result = fn(*leaves, *inputs[gradients:])
        (seed,) = draw(result.shape)
        found = torch.autograd.grad(result, leaves, spoil(seed.to(result.dtype))) if leaves else ()
        return result.detach(), *found

    with report() as seen:
        got = run(compiled(fn, **options), inputs)
    want = run(reference or fn, [x.double() if x.is_floating_point() else x for x in inputs])
    for a, b in zip(got, want, strict=True):
        assert (a.double() - b).norm() <= 8e-3 * b.norm()
    return seen, got


def streams(seen):
    """Whether no region stores the result of a first product."""
    return not seen.left and all("is stored" not in region.explain() for region in seen.regions)


QKV = (1, 4, 135, 32), (1, 2, 135, 32), (1, 2, 135, 48)


@pytest.mark.parametrize(
    "spoil", [lambda g: g, lambda g: g.mT.contiguous().mT, lambda g: g[:, :1].expand_as(g)]
)
def test_the_backward_pass_computes_the_scores_again(spoil):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    ):
        compiled(causal)(*(x.requires_grad_() for x in draw(*QKV)))
    assert max(saved) < 4 * 135 * 135
    seen, _ = compare(causal, draw(*QKV), spoil=spoil)
    assert streams(seen) and all("wgmma" in region.cuda for region in seen.regions)


def test_a_bias_gets_its_gradient():
    compare(
        lambda q, k, v, b: attend(q, k, v, lambda s: s + b), draw(*QKV, (135, 135)), gradients=4
    )


def test_the_eager_attention_of_transformers_with_rows_that_are_all_hidden():
    mask = torch.zeros(135, 135, device=DEVICE)
    mask[:, :64] = mask[7] = torch.finfo(torch.float32).min
    hidden = mask < 0

    def exact(q, k, v, mask):  # In float32 such a mask swallows the score.
        return attend(
            q, k, v, lambda s: s - torch.where(hidden, s, 0).detach() + mask.clamp(min=-1e5)
        )

    seen, _ = compare(
        lambda q, k, v, m: attend(q, k, v, lambda s: s + m), [*draw(*QKV), mask], reference=exact
    )
    assert streams(seen)


def test_sdpa_gives_zeros_in_rows_that_show_no_key():
    def masked(q, k, v, real):
        return F.scaled_dot_product_attention(q, k, v, real[:, None] & real, enable_gqa=True)

    seen, got = compare(masked, [*draw(*QKV), torch.arange(135, device=DEVICE) < 60])
    assert streams(seen) and not any(x[:, :, 60:].any() for x in got)


def test_sdpa_is_a_chain_when_that_is_asked_for():
    def call(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1, enable_gqa=True)

    assert streams(compare(call, draw(*QKV), matmul="fuser")[0])


def test_dropout_hides_the_same_weights_forward_and_backward():
    q, k = draw((1, 2, 70, 16), (1, 2, 64, 16))
    v = torch.eye(64, device=DEVICE, dtype=q.dtype).expand(1, 2, 64, 64).clone().requires_grad_()
    with report() as seen:
        weights = compiled(F.scaled_dot_product_attention, matmul="fuser")(
            q.requires_grad_(), k, v, dropout_p=0.25
        )
        (seed,) = draw(weights.shape)
        got = torch.autograd.grad(weights, (q, v), seed)
    kept = (weights != 0).detach()
    assert 0.7 < kept.float().mean() < 0.8
    exact = [x.detach().double().requires_grad_() for x in (q, v)]
    result = ((exact[0] @ k.double().mT / 4).softmax(-1) * kept / 0.75) @ exact[1]
    for a, b in zip(got, torch.autograd.grad(result, exact, seed.double()), strict=True):
        assert (a.double() - b).norm() <= 1e-2 * b.norm()
    assert all("is stored" not in region.explain() for region in seen.regions)


def test_flex_attention_with_a_block_mask_and_a_captured_tensor():
    window = create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j < 50), None, None, 135, 135, DEVICE
    )

    def flex(q, k, v, slopes):
        result, logarithm = flex_attention(
            q,
            k,
            v,
            lambda s, b, h, i, j: s - slopes[h] * (i - j),
            window,
            enable_gqa=True,
            return_lse=True,
        )
        return result + logarithm[..., None].to(result.dtype)

    def exact(q, k, v, slopes):
        s = q @ k.repeat_interleave(2, 1).mT * 32**-0.5
        s = s - slopes[:, None, None] * (d := distance(s))
        s = s.masked_fill((d < 0) | (d >= 50), -math.inf)
        return s.softmax(-1) @ v.repeat_interleave(2, 1) + s.logsumexp(-1, keepdim=True)

    inputs = [*draw(*QKV), torch.linspace(0, 0.1, 4, device=DEVICE)]
    assert streams(compare(flex, inputs, 0, exact)[0])
    if DEVICE == "cuda":  # PyTorch refuses to differentiate it on the CPU.
        compare(flex, inputs, 4, exact)


def test_flex_attention_sees_only_the_blocks_that_are_listed():
    indices = torch.tensor([[[[1, 0], [0, 1]]]], device=DEVICE, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(torch.ones_like(indices[..., 0]), indices, BLOCK_SIZE=64)

    def exact(q, k, v):
        halves = torch.arange(128, device=DEVICE) // 64
        return attend(q, k, v, lambda s: s.masked_fill(halves[:, None] == halves, -math.inf))

    compare(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask),
        draw(*[(1, 1, 128, 16)] * 3),
        0,
        exact,
    )


@pytest.mark.parametrize("attention", [F.scaled_dot_product_attention, flex_attention])
def test_the_result_can_be_viewed_as_in_eager_mode(attention):
    def merge_heads(x):
        x = x.transpose(1, 2)
        return attention(x, x, x).transpose(1, 2).view(2, 12, 32)

    def reference(x):
        # In float64 a GPU has no fused attention, and PyTorch's result has other strides.
        x = x.transpose(1, 2)
        return attend(x, x, x).transpose(1, 2).reshape(2, 12, 32)

    assert streams(compare(merge_heads, draw((2, 12, 2, 16)), 0, reference)[0])


def test_symbolic_lengths():
    fused = compiled(causal, dynamic=True)
    for length in (70, 150):
        inputs = [x.requires_grad_() for x in draw(*[(2, 3, length, 32)] * 3)]
        with report() as seen:
            got = torch.autograd.grad(fused(*inputs).float().square().sum(), inputs)
        want = torch.autograd.grad(causal(*(x.double() for x in inputs)).square().sum(), inputs)
        assert all(
            (a - b).float().norm() < 2e-2 * b.float().norm() for a, b in zip(got, want, strict=True)
        )
        assert all("is stored" not in region.explain() for region in seen.regions)


def test_the_gradients_under_a_finite_mask_skip_tiles_but_not_for_covered_rows(monkeypatch):
    monkeypatch.setattr(summary, "MIN_STEPS", 2)

    def eager(q, k, v, is_real):
        def masked(s):
            shown, zero = (distance(s) >= 0) & is_real, torch.zeros((), device=s.device)
            if s.dtype is torch.float64:  # In float32 such a mask swallows the score.
                return s - torch.where(shown, 0, s.detach() + 1e5)
            return s + torch.where(shown, zero, torch.finfo(q.dtype).min).to(q.dtype)

        return attend(q, k, v, masked)

    is_real = torch.arange(300, device=DEVICE) >= 70
    seen, _ = compare(eager, [*draw(*[(1, 2, 300, 32)] * 3), is_real])
    assert sum(region.ir("iterdomain").count("iterdomain.live") for region in seen.regions) >= 5


def test_a_shared_bias_of_symbolic_lengths_gets_its_gradient():
    inputs = draw(*[(3, 2, 144, 32)] * 3, (1, 2, 144, 144))

    def biased(q, k, v, bias):
        return attend(q, k, v, lambda s: s + bias.float())

    def run(fn, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        for x in leaves:
            for axis in (axis for axis, length in enumerate(x.shape) if length == 144):
                torch._dynamo.maybe_mark_dynamic(x, axis)
        return torch.autograd.grad(fn(*leaves).square().sum(), leaves)

    wanted = run(biased, [x.double() for x in inputs])
    for got, want in zip(run(compiled(biased), inputs), wanted, strict=True):
        assert (got.double() - want).norm() <= 1e-2 * want.norm()

"""Each family of ATen ops, at the edges of its rules. `benchmarks/opinfo.py` goes much wider."""

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, rand, same_as_eager

on_gpu = pytest.mark.needs_gpu


def integers(x):
    return (x * 4).long()


def promotion(x, y):
    i, half = integers(x), y.half()
    wide = torch.scalar_tensor(0.1, dtype=torch.float64, device=x.device)
    return i / 3, i * 0.5, i + (x > 0), half * wide, half == 0.1, i.byte() - 200, (x > 0) + (y > 0)


def division(x, y):
    i, j = integers(x), integers(y) | 1
    return i // j, i % j, i.div(j, rounding_mode="trunc"), i.fmod(j), x // y, x % y, 2 / x, i >> 1


def powers(x, y):
    return x**2, x.abs() ** 0.5, x**-2, x**0, 2**x, x.abs() ** y, integers(x) ** 3, x.sign()


def not_a_number(x, y):
    z = (x / y).log()
    return z.clamp(-1, 1), z.relu(), z.maximum(y), z.fmin(y), z.amax(1), z.argmax(1), z.nan_to_num()


def reductions(x, y):
    return x.sum([]), x.mean(0), x.var(1), x.std(), (x > 0).all(1), (x > 0).sum(0), *x.min(1)


def scans(x, y):
    return x.cumsum(1), integers(x).int().cumsum(0), x.cumprod(0), x.logsumexp(1), x.norm(dim=0)


def movement(x, y):
    joined = torch.stack([x, y]).flip(0, 2).permute(2, 0, 1)
    return joined.reshape(-1), F.pad(x, (2, -1, 0, 1), value=3.0), x.roll(2, 1), x.repeat(2, 1)


def slices(x, y):
    parts = torch.slice_scatter(x, y[:, :3], 1, 1, None, 2), torch.select_scatter(x, y[0], 0, -1)
    return *parts, torch.cat([*x.split(4, 1)[::-1], y[:, :0]], 1), x.triu(1), x[-9:, 5:1:1] + 1


def indexing(x, y):
    i = integers(y).abs() % 4
    rows = x[i[:, 0] - 4], x[i[:, :1], i], x[:, i[0]], F.embedding(i, x)
    return *rows, x.gather(0, i), x.scatter(1, i[:, :1], 2.0), x.masked_fill(y > 0, -1)


def sources(x, y):
    steps = torch.arange(0.5, 3.5, 0.5, device=x.device)
    return (
        x + steps,
        torch.full_like(x, 7, dtype=torch.int8),
        x.new_ones(3),
        torch.eye(4, device=DEVICE),
    )


@pytest.mark.parametrize(
    "f",
    [
        promotion,
        division,
        indexing,
        slices,
        *(
            pytest.param(f, marks=on_gpu)
            for f in (powers, not_a_number, reductions, scans, movement)
        ),
        pytest.param(sources, marks=on_gpu),
    ],
)
def test_ops_match_eager(f):
    same_as_eager(f, rand(4, 6), rand(4, 6, seed=1))


def test_evenly_spaced_integers_are_rounded_by_pytorch():
    def f(x):
        return torch.linspace(4.3, -3, 50, dtype=torch.int64, device=DEVICE) + x

    same_as_eager(f, rand(50), left=["linspace"])


def activations(x, w):
    return F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x), F.elu(x), F.mish(x)


def normalizations(x, w):
    return (
        F.rms_norm(x, [6], w),
        F.group_norm(x.view(2, 6, 2), 3, w, w),
        F.normalize(x),
        x.softmax(0),
    )


def losses(x, w):
    target = torch.arange(4, device=DEVICE)
    weighted = F.cross_entropy(x, target, w.detach().abs(), label_smoothing=0.1)
    return (
        weighted,
        F.smooth_l1_loss(x[0], w),
        F.binary_cross_entropy_with_logits(x[1], w.sigmoid()),
    )


@pytest.mark.parametrize(
    "f", [activations, *(pytest.param(f, marks=on_gpu) for f in (normalizations, losses))]
)
def test_gradients_match_eager(f):
    same_as_eager(f, rand(4, 6, grad=True), rand(6, grad=True), tolerance=1e-4)

"""Pooling, and the layout and the biases of convolutions."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support.pytorch import DEVICE, compiled, rand, same_as_eager
from torch import nn

from fuser.torch_backend import report

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max to the edge": lambda x: F.max_pool2d(x, (2, 3), ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 2),
    "average to the edge": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average of what is there": lambda x: F.avg_pool2d(x, 3, (1, 2), 1, count_include_pad=False),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_and_its_gradient_fuse(name):
    pool = lambda x: POOLS[name](x.relu())  # noqa: E731
    x = (rand(2, 3, 9, 10) * 4).round().requires_grad_()
    with report() as seen:
        got = compiled(pool)(x)
        gradient = torch.autograd.grad(got, x, dy := rand(*got.shape, seed=1))
    assert not seen.left, seen
    torch.testing.assert_close((got, gradient), (pool(x), torch.autograd.grad(pool(x), x, dy)))


def test_the_indices_of_maxima_are_eagers():
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1, dilation=(1, 2), return_indices=True)

    x = rand(2, 9, 10).round()
    x[0, :4], x[1, 2::3, 1::4] = -math.inf, math.nan
    with report() as seen:
        torch.testing.assert_close(compiled(pool)(x), pool(x), equal_nan=True)
    assert not seen.left


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GELU(), nn.Conv2d(8, 8, 1)
        )
        self.head = nn.Linear(8 * 4 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        return self.head(x.view(len(x), -1)), x, x[:, 1].cumsum(-1).median(1)[0]


def test_a_network_runs_channels_last_and_gives_eagers_strides():
    torch.manual_seed(0)
    model, x = Network().to(DEVICE), rand(2, 3, 10, 10).requires_grad_()
    results = []
    for each, run in ((model, compiled(model)), (twin := copy.deepcopy(model), twin)):
        with report() as seen:
            outputs = run(x)
            loss = sum(y.square().sum() for y in outputs)
            results.append([*outputs, *torch.autograd.grad(loss, [x, *each.parameters()])])
        if each is model:
            assert any(
                "[2, 8, 4, 4], f32, strides [128, 1, 32, 8]" in r.ir("tensor") for r in seen.regions
            )
    torch.testing.assert_close(*results, atol=0.1, rtol=1e-2, check_stride=True)


def twice(x, weight, bias=None):
    return F.conv2d(F.conv2d(x, weight, bias), weight, bias)


def test_results_that_share_memory_do_so_after_a_change_of_layout():
    def f(x, weight):
        y = twice(x, weight)
        return y, y[:, 1:], y[1].as_strided((3,), (2,), 131)

    args = rand(2, 8, 4, 4), rand(8, 8, 1, 1) / 4
    whole, part, _ = got = compiled(f)(*args)
    torch.testing.assert_close(got, f(*args), atol=0.01, rtol=0.01, check_stride=True)
    assert part.data_ptr() == whole[:, 1:].data_ptr()


def test_only_the_biases_are_trained():
    args = rand(2, 8, 4, 4), rand(8, 8, 1, 1) / 4, rand(8, grad=True)
    same_as_eager(twice, *args, left=["convolution", "convolution_backward"], tolerance=0.03)


@pytest.mark.parametrize(
    "resize", [lambda x: F.interpolate(x, scale_factor=1.5), lambda x: x[x.sum((1, 2, 3)) > 0]]
)
def test_pooling_of_sizes_that_fuser_cannot_express(resize):
    def f(x):
        return F.max_pool2d(resize(x), 2)

    x = rand(5, 3, 6, 8)
    torch._dynamo.mark_dynamic(x, 3)
    torch.testing.assert_close(compiled(f)(x), f(x))


@pytest.mark.parametrize(
    "image, window, layout, dynamic",
    [
        ((12, 8), (4, 2), torch.contiguous_format, False),
        ((6, 6), (3, 3), torch.channels_last, False),
        ((4, 6, 4), (2, 3, 2), torch.contiguous_format, False),
        ((10,), (5,), torch.contiguous_format, True),
    ],
)
def test_a_convolution_of_whole_patches_is_a_matmul(image, window, layout, dynamic):
    convolve = getattr(F, f"conv{len(image)}d")
    x = rand(2, 3, *image).round().bfloat16().contiguous(memory_format=layout).requires_grad_()
    weights, bias = (nn.Parameter(rand(*s).round().bfloat16()) for s in ((8, 3, *window), (8,)))

    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)

    def embed(x, weights, bias):
        return convolve(x, weights, bias, window)

    same_as_eager(embed, x, weights, bias, left=["mm"], tolerance=2e-2)


def test_overlapping_or_ragged_patches_stay_a_convolution():
    def f(x, weights):
        return F.conv2d(x, weights, stride=2)[..., 0, 0] + F.conv2d(x, weights, stride=3)[..., 0, 0]

    x, weights = (rand(*shape).round().bfloat16() for shape in ((2, 3, 7, 7), (8, 3, 3, 3)))
    same_as_eager(f, x, weights, left=["convolution"])

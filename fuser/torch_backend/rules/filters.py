"""Rules for short filters along one axis, in which each channel has weights of its own.

State-space models have such a convolution in each layer. As a sum of shifted views it shares a
kernel with its neighbours, and reads its input in whatever layout that has.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional
from xdsl.ir import SSAValue

from fuser.dialects.index import Expr
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.torch_backend import aot
from fuser.torch_backend.rules.site import Kind, Site, rule

LONGEST_FILTER = 8


def filtered(x: Tensor, weights: Tensor, padding: int, dilation: int) -> Tensor:
    """Stands in a graph for such a convolution. Its result has the order that `x` has in memory."""
    padded = functional.pad(x, (padding, padding))  # A negative padding cuts.
    y = functional.conv1d(padded, weights, dilation=dilation, groups=len(weights))
    is_channels_last = aot.hint(x.stride(1)) < aot.hint(x.stride(2))
    return y.mT.contiguous().mT if is_channels_last else y.contiguous()


def filter_gradient(x: Tensor, gradient: Tensor, taps: int, padding: int, dilation: int) -> Tensor:
    """Stands in a graph for the gradient of the weights of `filtered`."""
    channels = x.shape[1]
    return torch.nn.grad.conv1d_weight(
        x, (channels, 1, taps), gradient, 1, padding, dilation, channels
    )


def _shifted(
    b: Builder, x: SSAValue, length: Expr, taps: int, padding: int, dilation: int
) -> Iterator[SSAValue]:
    """For each tap, the element of `x` that it meets at each of `length` places."""
    widths = [0, 0, max(padding, 0)]
    padded, shape = b.pad(x, widths, widths), [*shape_of(x)[:2], length]
    for tap in range(taps):
        yield b.slice(padded, [0, 0, tap * dilation + max(-padding, 0)], [1, 1, 1], shape)


@rule(Kind.OTHER, filtered)
def _filtered(at: Site, x: SSAValue, weights: SSAValue, *spacing: int) -> SSAValue:
    b, (channels, _, taps), terms = at.b, shape_of(weights), []
    for tap, met in enumerate(_shifted(b, x, at.out.shape[2], taps.lo, *spacing)):
        weight = b.slice(weights, [0, 0, tap], [1, 1, 1], [channels, 1, 1])
        terms.append(b.map("mul", at.wide(met), at.wide(b.reshape(weight, [channels, 1]))))
    return at.total(terms)


@rule(Kind.REDUCTION, filter_gradient)
def _filter_gradient(at: Site, x: SSAValue, gradient: SSAValue, *window: int) -> SSAValue:
    b, (_, channels, length), sums = at.b, shape_of(gradient), []
    for met in _shifted(b, x, length, *window):
        (total,) = b.reduce("sum", b.map("mul", at.wide(met), at.wide(gradient)), [0, 2])
        sums.append(b.reshape(total, [channels, 1, 1]))
    return b.concat(sums, 2)

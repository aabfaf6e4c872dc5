"""Turns a convolution whose windows tile its input into a matmul, and its gradients too.

That is how a vision transformer embeds the patches of an image. cuDNN's quick kernels need many
channels that lie last in memory, and an image has three.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    HALVES,
    aten,
    call,
    inverse,
    is_aligned,
    replace,
    value,
)


def takes_patches(node: Node) -> bool:
    """Whether a convolution or its gradient is such a matmul, and cuDNN would be slow at it."""
    given = aot.arguments_by_name(node)
    x, weights = value(given["input"]), value(given["weight"])
    if not all(isinstance(n, int) for n in (*x.shape[1:], *weights.shape)):
        return False
    window = [*weights.shape[2:]]
    tiles = [*given["stride"]] == window and math.prod(window) > 1
    tiles = tiles and all(n % side == 0 for n, side in zip(x.shape[2:], window, strict=True))
    is_plain = given["groups"] == 1 and not any(given["padding"]) and set(given["dilation"]) == {1}
    suits_cudnn = aot.hint(x.stride(1)) == 1 and is_aligned(x)
    return tiles and is_plain and x.dtype in HALVES and not suits_cudnn


def multiply_patches(node: Node) -> None:
    """Each patch becomes a row of one matrix, and the weights of each filter a row of another."""
    given = aot.arguments_by_name(node)
    x, weights = given["input"], given["weight"]
    (filters, channels, *window), sides = value(weights).shape, value(x).shape[2:]
    counts = [n // side for n, side in zip(sides, window, strict=True)]
    rank, depth = len(window), channels * math.prod(window)
    by_patch = [0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2)]
    channels_last = [0, *range(2, rank + 2), 1]

    def rearranged(y: Node, order: Sequence[int], shape: Sequence[int]) -> Node:
        y = call(node, aten.permute.default, y, order)
        y = call(node, aten.clone.default, y, memory_format=torch.contiguous_format)
        return call(node, aten.view.default, y, shape)

    def product(a: Node, b: Node, shape: Sequence[int]) -> Node:
        return call(node, aten.view.default, call(node, aten.mm.default, a, b), shape)

    cuts = [n for pair in zip(counts, window, strict=True) for n in pair]
    patches = call(node, aten.view.default, x, [-1, channels, *cuts])
    patches = rearranged(patches, by_patch, [-1, depth])
    matrix = rearranged(weights, [*range(rank + 2)], [filters, depth])
    if node.target is aten.convolution.default:
        y = product(patches, call(node, aten.t.default, matrix), [-1, *counts, filters])
        _put_in_place(node, call(node, aten.permute.default, y, inverse(channels_last)))
        return
    gradient = rearranged(given["grad_output"], channels_last, [-1, filters])
    for part in list(node.users):
        if not part.users:
            node.graph.erase_node(part)
        elif part.args[1] == 0:
            y = product(gradient, matrix, [-1, *counts, channels, *window])
            _put_in_place(part, rearranged(y, inverse(by_patch), [-1, channels, *sides]))
        else:
            transposed = call(node, aten.t.default, gradient)
            _put_in_place(part, product(transposed, patches, [filters, channels, *window]))
    node.graph.erase_node(node)


def _put_in_place(old: Node, new: Node) -> None:
    """Replaces `old` by a copy of `new`. A kernel stores that with the strides of its `val`."""
    copy = call(old, aten.clone.default, new)
    copy.meta["val"] = value(old)
    replace(old, copy)

"""Rewrites around convolutions, which stay with cuDNN, but for short filters and whole patches.

A bias becomes an op of its own, so that it fuses with what follows. A network of images or
sequences runs with its channels last in memory. Max pooling saves a byte for each result, in place
of an int64.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.torch_backend import aot
from fuser.torch_backend.layouts import Relayout
from fuser.torch_backend.nodes import (
    HALVES,
    aten,
    call,
    elements,
    packet,
    replace,
    same_layout,
    tensors,
    trace,
    value,
)
from fuser.torch_backend.options import Options
from fuser.torch_backend.patches import multiply_patches, takes_patches
from fuser.torch_backend.recipe import Sizes
from fuser.torch_backend.rules import Unsupported
from fuser.torch_backend.rules.filters import LONGEST_FILTER, filter_gradient, filtered
from fuser.torch_backend.rules.pooling import pooled_maxima, unpooled_maxima, windows

FEWEST_CHANNELS = 8
"""A convolution with fewer channels does not count towards changing the layout."""


def rewrite(graph: Graph, options: Options) -> None:
    """Forward and backward must both be in `graph`, so that they change together."""
    for node in _calls(graph, aten.convolution.default, options):
        _split_bias(node)
    for node in _calls(graph, aten.convolution_backward.default, options):
        _split_bias_gradient(node)
    sizes = Sizes(graph, options)
    filters = [node for node in _replaceable(graph, options, sizes) if _is_short_filter(node)]
    for node in filters:
        _write_out_filter(node)
    moves_images = _wants_channels_last(_calls(graph, aten.convolution.default, options))
    if (filters or moves_images) and not aot.has_sizes_from_data(graph):
        for node in filter(_mixes_sequences, _both_ways(graph, options) if moves_images else ()):
            _make_planar(node)
        Relayout(graph, options).run(moves_images)
    for node in filter(takes_patches, _replaceable(graph, options, sizes)):
        multiply_patches(node)
    for node in _calls(graph, aten.max_pool2d_with_indices.default, options):
        if sizes.describes(value(node.args[0])) and sizes.describes(value(node)[0]):
            _number_maxima(node)


def _calls(graph: Graph, op: Any, options: Options) -> list[Node]:
    found = graph.find_nodes(op="call_function", target=op)
    return [node for node in found if options.covers(value(node.args[0]))]


def _both_ways(graph: Graph, options: Options) -> list[Node]:
    """The convolutions and their gradients."""
    ops = (aten.convolution.default, aten.convolution_backward.default)
    return [node for op in ops for node in _calls(graph, op, options)]


def _replaceable(graph: Graph, options: Options, sizes: Sizes) -> list[Node]:
    """The convolutions and gradients that fuser could compute: plain ones, on one float type."""
    found = []
    for node in _both_ways(graph, options):
        given = aot.arguments_by_name(node)
        x = value(given["input"])
        has_bias = given.get("bias") is not None or given.get("output_mask", [False])[-1]
        is_plain = not has_bias and not given["transposed"] and x.is_floating_point()
        arrays = (y for each in (node, *node.all_input_nodes) for y in tensors(value(each)))
        are_alike = (sizes.describes(y) and y.dtype is x.dtype for y in arrays)
        if is_plain and elements(given["input"]) > 0 and all(are_alike):
            found.append(node)
    return found


def _split_bias(node: Node) -> None:
    """cuDNN adds a bias in a kernel of its own. As an op of the graph, that fuses with the next."""
    x, weight, bias, *rest = node.args
    if bias is not None and value(bias).dtype is value(node).dtype:
        plain = call(node, node.target, x, weight, None, *rest)
        column = call(node, aten.view.default, bias, [-1, *[1] * (value(node).ndim - 2)])
        if same_layout(total := call(node, aten.add.Tensor, plain, column), node):
            replace(node, total)
        else:
            for unused in (total, column, plain):
                node.graph.erase_node(unused)


def _split_bias_gradient(node: Node) -> None:
    """A bias's gradient is a sum, which can share a kernel with whatever makes its operand."""
    *others_wanted, bias_wanted = node.args[-1]
    if not (bias_wanted and any(others_wanted)):
        return
    for user in [user for user in node.users if user.args[1] == 2]:
        axes = [0, *range(2, value(node.args[0]).ndim)]
        replace(user, call(user, aten.sum.dim_IntList, node.args[0], axes))
    node.args = (*node.args[:-1], [*others_wanted, False])
    node.meta["val"] = (*value(node)[:2], None)


def _is_short_filter(node: Node) -> bool:
    """Whether the rules of `rules/filters.py` cover a convolution or its gradient."""
    given = aot.arguments_by_name(node)
    weights = value(given["weight"])
    if weights.ndim != 3 or list(given["stride"]) != [1]:
        return False
    numbers = (*weights.shape, given["groups"], *given["padding"], *given["dilation"])
    if not all(isinstance(number, int) for number in numbers):
        return False
    return bool(weights.shape[:2] == (given["groups"], 1) and weights.shape[2] <= LONGEST_FILTER)


def _write_out_filter(node: Node) -> None:
    """The input's gradient is the same filter, run backwards over the result's gradient."""
    given = aot.arguments_by_name(node)
    x, weights, (padding,), (step,) = (given[k] for k in ("input", "weight", "padding", "dilation"))
    if node.target is aten.convolution.default:
        node.target, node.args = filtered, (x, weights, padding, step)
        return
    gradient, taps = given["grad_output"], value(weights).shape[2]
    for part in list(node.users):
        if part.args[1] == 0:
            backwards = call(part, aten.flip.default, weights, [2])
            aot.always_recompute(backwards)
            part.target = filtered
            part.args = (gradient, backwards, (taps - 1) * step - padding, step)
        elif part.args[1] == 1:
            part.target, part.args = filter_gradient, (x, gradient, taps, padding, step)
        else:
            node.graph.erase_node(part)
    node.graph.erase_node(node)


def _mixes_sequences(node: Node) -> bool:
    """Whether a convolution or its gradient runs along one axis, and sums over channels."""
    given = aot.arguments_by_name(node)
    return value(given["weight"]).ndim == 3 and (
        given["groups"] == 1 or aot.hint(value(given["weight"]).shape[1]) > 1
    )


def _make_planar(node: Node) -> None:
    """Turns sequences into images of one row, because PyTorch keeps only those channels-last.

    The result is given its old layout, which `Relayout` then changes.
    """
    given = aot.arguments_by_name(node)
    for name in given.keys() & {"grad_output", "input", "weight"}:
        given[name] = call(node, aten.unsqueeze.default, given[name], 2)
    for name, neutral in {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}.items():
        given[name] = [neutral, *given[name]]
    aot.set_arguments(node, given)
    is_forward = node.target is aten.convolution.default
    for result in [node] if is_forward else [x for x in node.users if x.users and x.args[1] < 2]:
        users = list(result.users)
        result.meta["val"] = trace(result, aten.unsqueeze.default, (result, 2), {})
        sequence = call(result, aten.squeeze.dim, result, 2)
        result.append(sequence)
        for user in users:
            user.replace_input_with(result, sequence)


def _wants_channels_last(convolutions: list[Node]) -> bool:
    """cuDNN's kernels for tensor cores have the channels last, and transpose what has not.

    A single convolution would need as many transposes after the change as before it.
    """
    uses_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"
    fast = (*HALVES, *[torch.float32] * uses_tf32)
    results = [value(x) for x in convolutions if value(x).ndim == 4 or _mixes_sequences(x)]
    wide = [x for x in results if x.dtype in fast and aot.hint(x.shape[1]) >= FEWEST_CHANNELS]
    return sum(aot.hint(x.stride(1)) != 1 for x in wide) > 1


def _number_maxima(node: Node) -> None:
    """The gradient of max pooling needs a byte for each result, not the input and an int64."""
    x, *window = node.args
    indices = [user for user in node.users if user.args[1] == 1]
    gradients = [user for index in indices for user in index.users]
    try:
        has_gaps = any(w.dilation != 1 for w in windows(*window))
    except Unsupported:
        return
    if has_gaps or not value(x).is_floating_point() or not elements(node):
        return
    if all(packet(user) is aten.max_pool2d_with_indices_backward for user in gradients):
        with aot.fake_tensors(pooled := value(node)[0]):
            numbers = torch.empty_like(pooled, dtype=torch.int8)
        node.target, node.meta["val"] = pooled_maxima, (pooled, numbers)
        for index in indices:
            index.meta["val"] = numbers
        for user in gradients:
            user.target, user.args = unpooled_maxima, (user.args[0], user.args[-1], *window)

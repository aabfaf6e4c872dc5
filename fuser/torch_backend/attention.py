"""Drops an attention mask that is known at compile time, and is causal or hides nothing.

Under `torch.compile`, model libraries often build such a mask from positions, where in eager mode
they would pass `is_causal`. PyTorch's kernels then read the mask, and skip none of the work.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fuser.dialects.errors import warn
from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    aten,
    elements,
    mutated,
    op_name,
    packet,
    tensors,
    value,
    where,
)
from fuser.torch_backend.rules import kind_of

MAX_ELEMENTS = 1 << 28
"""A larger mask is not worth its time and memory on the host."""
FAR_BELOW = -5e8
"""An entry below this hides its key, and so does the lowest finite number of the mask's dtype."""

_KERNELS = ("flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_OPS = {
    getattr(aten, f"_scaled_dot_product_{kernel}{direction}")
    for kernel in _KERNELS
    for direction in ("", "_backward")
}


def drop_known_masks(graph: Graph) -> None:
    """Forward and backward must both be in `graph`, so that they change together."""
    calls = [node for node in graph.nodes if packet(node) in _OPS]
    if not calls:
        return
    known = _known_nodes(graph)
    verdicts: dict[tuple[int, bool], bool | None] = {}
    for node in calls:
        arguments = aot.arguments_by_name(node)
        name = "attn_mask" if "attn_mask" in arguments else "attn_bias"
        mask = arguments.get(name)
        if mask not in known or arguments.get("is_causal"):
            continue
        lengths = [value(arguments[x]).shape[-2] for x in ("query", "key")]
        if not all(map(aot.known_equal, lengths, value(mask).shape[-2:])):
            continue
        if (key := (known[mask], _was_boolean(mask))) not in verdicts:
            verdicts[key] = _is_causal(_evaluate(mask, known), key[1])
        scale = arguments.get("scale")  # With `is_causal`, a kernel may scale its own -inf.
        is_positive = scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf)
        if (causal := verdicts[key]) is not None and (is_positive or not causal):
            aot.set_arguments(node, arguments | {name: None, "is_causal": causal})


def warn_of_stored_scores(graph: Graph) -> None:
    for node in graph.nodes:
        if op_name(node) == "flex_attention" and node.op == "call_function":
            warn(
                'with matmul="torch" or in a checkpoint, PyTorch runs flex_attention unfused and '
                "stores all the scores",
                where(node),
            )
            return


def _was_boolean(mask: Node) -> bool:
    """Whether `scaled_dot_product_attention` itself made this mask, out of one of bools.

    For cuDNN it writes -65504 where a key is hidden, whatever the dtype.
    """
    while aot.is_view(mask) or packet(mask) in (aten.constant_pad_nd, aten.clone):
        mask = mask.all_input_nodes[0]
    return (
        packet(mask) is aten.where and aot.called_function(mask) == "scaled_dot_product_attention"
    )


def _known_nodes(graph: Graph) -> dict[Node, int]:
    """The nodes that depend on no input. Those that are computed alike have the same number."""
    known: dict[Node, int] = {}
    numbers: dict[str, int] = {}
    for node in graph.nodes:
        if kind_of(node) and all(x in known for x in node.all_input_nodes) and not mutated(node):
            static = all(isinstance(x.numel(), int) for x in tensors(value(node)))
            if static and elements(node) <= MAX_ELEMENTS:
                # The braces set the number of an operand apart from an argument that is a number.
                text = repr((node.target, map_arg((node.args, node.kwargs), lambda x: {known[x]})))
                known[node] = numbers.setdefault(text, len(numbers))
    return known


def _evaluate(wanted: Node, known: dict[Node, int]) -> Any:
    """Computes a node that depends on no input. It uses the CPU, wherever the graph runs."""
    needed = {wanted}
    for node in reversed(known):
        needed.update(node.all_input_nodes if node in needed else ())
    values: dict[Node, Any] = {}
    with aot.real_tensors():
        for node in filter(needed.__contains__, known):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            place = {"device": "cpu"} if "device" in kwargs else {}
            values[node] = node.target(*args, **{**kwargs, **place})
    return values[wanted]


def _is_causal(mask: torch.Tensor, was_boolean: bool) -> bool | None:
    """True for a causal mask, False for one that hides nothing, and None for any other."""
    with aot.real_tensors():
        shown = mask == 0
        if shown.all():
            return False
        past = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()
        square = mask.shape[-1] == mask.shape[-2]
        hidden = ~shown if was_boolean else mask <= max(torch.finfo(mask.dtype).min, FAR_BELOW)
        return True if square and torch.where(past, shown, hidden).all() else None

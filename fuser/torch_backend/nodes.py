"""Questions about the nodes of an FX graph of ATen ops, and ways to add one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from fuser.torch_backend import aot

aten = torch.ops.aten
prims = torch.ops.prims

HALVES = (torch.float16, torch.bfloat16)
EMPTY = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


def value(node: Node) -> Any:
    """The fake tensor, symbolic number or tuple of them that stands for the node's result."""
    return node.meta.get("val")


def tensors(x: Any) -> list[torch.Tensor]:
    return [part for part in (x if isinstance(x, list | tuple) else [x]) if torch.is_tensor(part)]


def packet(node: object) -> Any:
    """The op that a node calls, whatever its overload; None for anything but a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def op_name(node: Node) -> str:
    if node.target is aot.ON_COPIES:
        return str(getattr(node.args[0], "overloadpacket", node.args[0]))
    if hasattr(node.target, "overloadpacket"):
        return str(packet(node))
    return str(getattr(node.target, "__name__", node.target))


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost line of the user's code that the node came from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return (frames[-1][0], int(frames[-1][1])) if frames else None


def where(node: Node) -> str:
    """That line as `file:line`, or "" if Dynamo has recorded none."""
    line = source_line(node)
    return f"{line[0]}:{line[1]}" if line else ""


def elements(node: Node) -> int:
    """A typical number of elements, for heuristics."""
    return sum(math.prod(map(aot.hint, x.shape)) for x in tensors(value(node))[:1])


def size_in_bytes(node: Node) -> int:
    return elements(node) and elements(node) * int(tensors(value(node))[0].element_size())


def origin(node: Node) -> Node:
    """The node whose memory this one is a view of; or itself, if it is no view."""
    while aot.is_view(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def storage(node: Node) -> Hashable:
    """Equal for nodes whose results share memory.

    A view is asked for its source, which the partitioner may have merged with an equal node.
    """
    node = origin(node)
    return _storage_of(value(node)) or node


def _storage_of(x: Any) -> Hashable:
    """The reference is wrapped, because it raises when it is compared with another type."""
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return (StorageWeakRef(x.untyped_storage()),) if is_dense else None


def mutated(node: Node) -> list[Node]:
    """The nodes whose memory `node` may write to."""
    if node.target is slice_scatter_:
        return [node.args[0]]
    return aot.written_arguments(node)


def slice_scatter_(base: torch.Tensor, x: torch.Tensor, *where: Any) -> torch.Tensor:
    """The in-place form, which ATen lacks."""
    aten.slice.Tensor(base, *where).copy_(x)
    return base


def returned(graph: Graph) -> set[Hashable]:
    """The storages that the caller gets to see."""
    return set(map(storage, graph.output_node().all_input_nodes))


def is_aligned(x: torch.Tensor) -> bool:
    """Whether one axis is contiguous, and all rows along it start at multiples of 16 bytes."""
    steps = sorted(map(aot.hint, x.stride()))
    others = (*steps[1:], aot.hint(x.storage_offset()))
    return steps[0] == 1 and all(step * x.itemsize % 16 == 0 for step in others)


def memory_order(x: torch.Tensor) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(x.ndim), key=lambda axis: -aot.hint(x.stride(axis)))


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def has_shape(node: Any, shape: Any) -> bool:
    if not isinstance(node, Node) or value(node).ndim != len(shape):
        return False
    return all(map(aot.known_equal, value(node).shape, shape))


def same_layout(a: Node, b: Node) -> bool:
    x, y = value(a), value(b)
    if (x.dtype, x.device, x.ndim) != (y.dtype, y.device, y.ndim):
        return False
    return all(map(aot.known_equal, (*x.shape, *x.stride()), (*y.shape, *y.stride())))


def call(before: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call ahead of `before`, with its source line and its place in checkpointing."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta = {**before.meta, "val": trace(before, op, args, kwargs)}
    return node


def replace(old: Node, new: Node) -> None:
    """`new` must have the layout of `old`. The views of `old` are traced again on its memory."""
    memory, pending = _storage_of(value(old)), list(old.users)
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    while pending and memory != _storage_of(value(new)):
        user = pending.pop()
        if any(_storage_of(x) == memory for x in tensors(value(user))) and callable(user.target):
            user.meta["val"] = trace(new, user.target, user.args, user.kwargs)
            pending += user.users


def trace(beside: Node, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The fake result of a call whose arguments are nodes of the same graph as `beside`."""
    with aot.fake_tensors(tensors(value(beside))[0]):
        return op(*map_arg(args, value), **map_arg(kwargs, value))

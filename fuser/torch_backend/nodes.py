"""Questions about the nodes of an FX graph of ATen ops, and ways to add one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from fuser.torch_backend import aot

aten = torch.ops.aten
prims = torch.ops.prims

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def value(node: Node) -> Any:
    """The fake tensor, symbolic number or tuple of them that stands for the node's result."""
    return node.meta.get("val")


def packet(node: object) -> Any:
    """The op that a node calls, whatever its overload; None for anything but a call."""
    if not isinstance(node, Node) or node.op != "call_function":
        return None
    return getattr(node.target, "overloadpacket", node.target)


def op_name(node: Node) -> str:
    return str(packet(node) if hasattr(node.target, "overloadpacket") else node.target.__name__)


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost line of the user's code that the node came from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return (frames[-1][0], int(frames[-1][1])) if frames else None


def elements(node: Node) -> int:
    """A typical number of elements, for heuristics."""
    result = value(node)
    return aot.hint(result.numel()) if isinstance(result, torch.Tensor) else 0


def size_in_bytes(node: Node) -> int:
    return elements(node) and elements(node) * int(value(node).element_size())


def storage(node: Node) -> Hashable:
    """Equal for nodes whose results share memory."""
    result = value(node)
    if isinstance(result, torch.Tensor) and result.layout is torch.strided:
        return StorageWeakRef(result.untyped_storage())  # type: ignore[no-any-return]
    return node


def readers(graph: Graph) -> dict[Hashable, list[Node]]:
    """For each storage, the calls that use it. A collective reads until it is waited for."""
    found = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function":
            for source in node.all_input_nodes:
                found[storage(source)] += [node, *aot.waits_for(node)]
    return found


def returned(graph: Graph) -> set[Hashable]:
    """The storages that the caller gets to see."""
    return set(map(storage, graph.output_node().all_input_nodes))


def same_layout(a: Node, b: Node) -> bool:
    x, y = value(a), value(b)
    if (x.dtype, x.device, x.ndim) != (y.dtype, y.device, y.ndim):
        return False
    return all(map(aot.known_equal, (*x.shape, *x.stride()), (*y.shape, *y.stride())))


def call(before: Node, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call ahead of `before`, with its source line and its place in checkpointing."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    with value(before).fake_mode:
        result = op(*map_arg(args, value), **map_arg(kwargs, value))
    node.meta = {**before.meta, "val": result}
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)

"""Finds the products of widened int8 or fp8 tensors, which fuser reads as they are stored."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fuser.torch_backend.nodes import aten, elements, packet, prims, value
from fuser.torch_backend.options import Options
from fuser.torch_backend.rules import Kind, rule_for

_NARROW = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
_COPIES = (aten._to_copy, prims.convert_element_type, aten.clone)


def find(graph: Graph, options: Options) -> list[list[Node]]:
    """For each such product, itself and the nodes that widen and scale its operands."""
    found = []
    for node in graph.nodes if options.matmul != "torch" else ():
        if node.target in _PRODUCTS and options.covers(value(node)):
            left, right = map(_widening, node.args[-2:])
            if left and right and options.target(value(node).device).has_wgmma:
                found.append([*left, *right, node])
    return found


def _widening(node: object) -> list[Node]:
    """The nodes that make this one of a narrow tensor; none if it is not made so."""
    if not isinstance(node, Node):
        return []
    if packet(node) is aten.mul:
        for x, scale in (node.args, node.args[::-1]):
            repeating = _repeating(scale)
            is_small = not repeating or elements(repeating[-1]) < elements(node)
            if is_small and (path := _widening(x)):
                return [node, *path, *repeating[:-1]]
    elif _moves(node):
        source = node.all_input_nodes[0]
        if value(source).dtype in _NARROW:
            return [node]
        return [node, *path] if (path := _widening(source)) else []
    return []


def _repeating(scale: object) -> list[Node]:
    """A scale, and all that it is a copy or a view of."""
    if not isinstance(scale, Node) or not isinstance(value(scale), torch.Tensor):
        return []
    return [scale, *(_repeating(scale.args[0]) if _moves(scale) else ())]


def _moves(node: Node) -> bool:
    rule = rule_for(node.target) if node.op == "call_function" else None
    return packet(node) in _COPIES or (rule is not None and rule.kind is Kind.VIEW)

"""Rewrites arithmetic on complex tensors as arithmetic on their real and imaginary parts.

A complex tensor that another op makes or takes is passed through `view_as_real` or
`view_as_complex`, which move nothing. What has no rule here stays with PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    aten,
    call,
    inverse,
    memory_order,
    origin,
    packet,
    replace,
    same_layout,
    value,
)

_PART_BY_PART = (
    aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.expand, aten.slice,
    aten.select, aten.permute, aten.transpose, aten.t, aten.index, aten.index_select, aten.alias,
    aten.detach, aten.clone, aten.neg, aten.sum, aten.mean, aten.flip, aten.cumsum,
)  # fmt: skip
"""Ops that treat both parts alike, and of whose arguments only the first is complex."""


class _Parts(NamedTuple):
    """Each is a node or a number. A real operand has no imaginary part."""

    real: Any
    imag: Any = None


def split_complex(graph: Graph) -> None:
    if any(map(_is_complex, graph.nodes)):
        _Splitting().run(graph)


def _is_complex(x: Any) -> bool:
    found = value(x) if isinstance(x, Node) else None
    return isinstance(found, torch.Tensor) and found.is_complex()


class _Splitting:
    """Adds real ops beside each complex op that has a rule, and then drops the complex ones."""

    def __init__(self) -> None:
        self._parts: dict[Node, _Parts] = {}
        self._at: Node
        """The node that is being rewritten. New nodes go before it."""

    def run(self, graph: Graph) -> None:
        computed = []
        for node in list(graph.nodes):
            self._at = node
            if node.op != "call_function" or node.is_impure():
                continue
            if _is_complex(node) and (parts := self._rule(node)):
                self._parts[node] = parts
                computed += [] if aot.is_view(node) else [node]
            elif not _is_complex(node) and node.args and node.args[0] in self._parts:
                self._replace_real_result(node, self._parts[node.args[0]], computed)
        for node in reversed(self._parts):
            self._at = node
            if not node.users:
                graph.erase_node(node)
            elif node in computed:  # PyTorch needs it as a complex tensor after all.
                self._replace(node, self._do(aten.view_as_complex.default, self._stacked(node)))
        graph.eliminate_dead_code()

    def _do(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return call(self._at, op, *args, **kwargs)

    def _of(self, x: Any) -> _Parts:
        """The parts of any operand: a number, a real tensor or a complex one."""
        if isinstance(x, complex):
            return _Parts(x.real, x.imag)
        if not _is_complex(x):
            return _Parts(x)
        if x in self._parts:
            return self._parts[x]
        plain = self._do(aten.resolve_conj.default, x) if value(x).is_conj() else x
        return self._halves(self._do(aten.view_as_real.default, plain))

    def _halves(self, pairs: Any) -> _Parts:
        return _Parts(*(self._do(aten.select.int, pairs, -1, part) for part in (0, 1)))

    def _stacked(self, node: Any) -> Node:
        """The parts of a node side by side, as `view_as_real` would show them."""
        columns = [self._do(aten.unsqueeze.default, part, -1) for part in self._parts[node]]
        pairs = self._do(aten.cat.default, columns, -1)
        if value(node).is_contiguous() and value(pairs).is_contiguous():
            return pairs
        return self._laid_out(pairs, [*memory_order(value(node)), value(node).ndim])

    def _laid_out(self, x: Node, order: list[int]) -> Node:
        """A copy of `x` whose axes lie in memory in this order."""
        moved = self._do(aten.permute.default, x, order)
        dense = self._do(aten.clone.default, moved, memory_format=torch.contiguous_format)
        return self._do(aten.permute.default, dense, inverse(order))

    def _replace(self, old: Node, new: Node) -> None:
        """Leaves `old` to PyTorch if no dense copy of `new` has its strides."""
        if not same_layout(old, new):
            new = self._laid_out(new, memory_order(value(old)))
        if same_layout(old, new):
            replace(old, new)

    def _replace_real_result(self, node: Node, z: _Parts, computed: list[Node]) -> None:
        if packet(node) is aten.abs:
            self._replace(node, self._do(aten.hypot.default, *z))
        elif packet(node) is aten.angle:
            self._replace(node, self._do(aten.atan2.default, z.imag, z.real))
        elif packet(node) is aten.view_as_real and origin(node.args[0]) in computed:
            self._replace(node, self._stacked(node.args[0]))

    def _rule(self, node: Node) -> _Parts | None:
        """The parts of a complex node, or None if it stays with PyTorch."""
        op, args, kwargs = packet(node), node.args, node.kwargs
        dtype = value(node).dtype.to_real()
        operands = [value(x) for x in node.all_input_nodes if isinstance(value(x), torch.Tensor)]
        numbers = operands[:1] if op in _PART_BY_PART else operands  # Indices do not count.
        is_mixed = any(x.dtype.to_real() != dtype for x in numbers)
        if not args or not isinstance(args[0], Node):
            return None
        if is_mixed or "dtype" in kwargs or kwargs.get("alpha", 1) != 1:
            return None
        if op is aten.view_as_complex:
            return self._halves(args[0])
        if op is aten.polar:
            turned = (self._do(part.default, args[1]) for part in (aten.cos, aten.sin))
            return _Parts(*(self._do(aten.mul.Tensor, args[0], part) for part in turned))
        if op in (aten._conj, aten._conj_physical):
            z = self._of(args[0])
            return _Parts(z.real, self._do(aten.neg.default, z.imag))
        if op in _PART_BY_PART and node.target is not aten.view.dtype:
            parts = self._of(args[0])
            if op in (aten.view, aten._unsafe_view):  # A computed part may have other strides.
                dense = {"memory_format": torch.contiguous_format}
                parts = _Parts(*(self._do(aten.clone.default, x, **dense) for x in parts))
            target: Any = node.target
            return _Parts(*(self._do(target, part, *args[1:], **kwargs) for part in parts))
        if op in (aten.mul, aten.add, aten.sub, aten.div) and len(args) == 2:
            return self._arithmetic(op, self._of(args[0]), self._of(args[1]))
        return None

    def _arithmetic(self, op: Any, a: _Parts, b: _Parts) -> _Parts | None:
        if not isinstance(a.real, Node):
            return None
        if op is aten.mul and a.imag is None and b.imag is not None:
            return _Parts(*(self._do(aten.mul.Tensor, a.real, part) for part in b))
        if op in (aten.mul, aten.div) and b.imag is None:
            return _Parts(*(self._do(op.Tensor, part, b.real) for part in a))
        if a.imag is None or b.imag is None or op is aten.div:
            return None
        if op is not aten.mul:
            return _Parts(*(self._do(op.Tensor, x, y) for x, y in zip(a, b, strict=True)))
        rr, ri, ir, ii = (self._do(aten.mul.Tensor, x, y) for x in a for y in b)
        return _Parts(self._do(aten.sub.Tensor, rr, ii), self._do(aten.add.Tensor, ri, ir))

"""Writes the Python function that runs a graph. It drops each tensor after its last use.

    def run(arguments):
        [v0, v1, v2] = arguments; arguments.clear()
        v3 = c0(v0, view(v1, (64, 96), (1, 64), 0))
        del v0, v1
        [v4] = (not (v2.data_ptr()) & 15 and c1(()) or c2((), v3, v2))(v3, v2)
        del v3, v2
        return (v4,)

Here `c0` is an op that stays with PyTorch, and `v4` comes from a region. If the region's inputs are
aligned, `c1` looks up the function that is ready for the symbolic sizes, of which this region has
none. Otherwise `c2`, which is `Variants.find`, finds or compiles one.

A tensor in a variable always has the strides that were traced for it. A chain of views is one call
that gives the memory of its root another layout. The text holds no name or string from the user.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.dialects.index import ONE
from fuser.torch_backend import aot
from fuser.torch_backend.nodes import aten, mutated, storage, value
from fuser.torch_backend.recipe import Recipe
from fuser.torch_backend.regions import Region, Unit
from fuser.torch_backend.roles import Role, Roles
from fuser.torch_backend.variants import Variants

_PRODUCTS = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
}
"""Their results are dense and row-major, and these entry points are quicker than the overloads."""


def generate(
    graph: Graph,
    roles: Roles,
    units: Sequence[Unit],
    compiled: Mapping[Region, tuple[Recipe, Variants]],
    attributes: Mapping[Node, Any],
    unguarded: Collection[Node],
    missing: Collection[Node],
) -> aot.Boxed:
    """The strides of `unguarded` arguments may not be the traced ones. `missing` ones are None."""
    writer = _Writer(roles, attributes)
    writer.enter(graph, [node for node in unguarded if node not in missing])
    for node in missing:
        if any(roles.of[user] is Role.TORCH for user in node.users):
            writer.allocate(node)
    for unit in units:
        if isinstance(unit, Region):
            writer.region(unit, *compiled[unit])
        else:
            writer.call(unit)
    return writer.finish(graph.output_node())


def _restride(x: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """`x` with these strides. What is not the tensor that was traced is left as it is."""
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided or x.shape != shape:
        return x
    axes = [*zip(shape, x.stride(), strides, strict=True)]
    if not x.numel() or all(n == 1 or actual == wanted for n, actual, wanted in axes):
        return x
    distinct = x[tuple(slice(None if wanted else 1) for wanted in strides)]
    copy = x.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return copy.as_strided(shape, strides)


class _Writer:
    def __init__(self, roles: Roles, attributes: Mapping[Node, Any]) -> None:
        self._roles = roles
        self._scope: dict[str, Any] = {"math": math, "torch": torch, "restride": _restride}
        self._scope |= {"view": aot.reinterpret, "dense": aot.dense}
        self._names = {node: self._constant(x) for node, x in attributes.items()}
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}
        self._aligned: set[Node] = set()
        self._symbols: set[Any] = set()

    def enter(self, graph: Graph, unguarded: Collection[Node]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self._add(f"[{', '.join(map(self._define, inputs))}] = arguments; arguments.clear()")
        for node in inputs:
            self._bind_symbol(node)
        written = {storage(x) for node in graph.nodes for x in mutated(node)}
        for node in unguarded:
            if node.users and storage(node) not in written:
                self._make_dense(node)
                self._check_layout(node)

    def allocate(self, node: Node) -> None:
        """Replaces a gradient that is None by an empty tensor. Only its shape is read."""
        x = value(node)
        empty = functools.partial(torch.empty_strided, dtype=x.dtype, device=x.device)
        layout = self._spell((tuple(x.shape), x.stride()))
        self._add(f"{self._define(node)} = {self._constant(empty)}{layout}")

    def call(self, node: Node) -> None:
        arguments = [self._spell(x) for x in node.args]
        arguments += [f"**{self._spell(dict(node.kwargs))}"] if node.kwargs else []
        if node.target is operator.getitem:
            text = f"{arguments[0]}[{arguments[1]}]"
        else:
            function = self._constant(_PRODUCTS.get(node.target, node.target))
            text = f"{function}({', '.join(arguments)})"
        self._add(f"{self._define(node)} = {text}")
        self._bind_symbol(node)
        if node.target in _PRODUCTS and value(node).is_contiguous():
            self._aligned.add(node)
        elif node.users and not mutated(node):
            if getattr(node.target, "namespace", "") != "aten":
                self._make_dense(node)
            self._check_layout(node)

    def region(self, region: Region, recipe: Recipe, variants: Variants) -> None:
        inputs, unsure = [], []
        for saved in (node for node in region.overwrites.values() if node.op == "placeholder"):
            name = self._spell(saved)
            self._add(f"if {self._constant(aot.graph_is_retained)}(): {name} = {name}.clone()")
        for node, array in zip(region.inputs, recipe.inputs, strict=True):
            text = self._spell(node)
            if not text.isidentifier():
                view, text = text, self._temporary()
                self._add(f"{text} = {view}")
            inputs.append(text)
            if array.memory != "value" and node not in self._aligned:
                unsure.append(f"{text}.data_ptr()")
        for name in self._last_use.keys() & inputs:
            self._last_use[name] = len(self._lines)
        sizes, listed = f"({''.join(f'{v.name}, ' for v in recipe.symbols)})", ", ".join(inputs)
        quick = f"{self._constant(variants.aligned.get)}({sizes})"
        quick = f"not ({' | '.join(unsure)}) & 15 and {quick}" if unsure else quick
        run = f"({quick} or {self._constant(variants.find)}({sizes}, {listed}))"
        fresh = [node for node in region.outputs if node not in region.overwrites]
        self._add(f"[{', '.join(map(self._define, fresh))}] = {run}({listed})")
        for new, old in region.overwrites.items():
            layout = self._spell((old, tuple(value(new).shape), value(new).stride(), 0))
            self._add(f"{self._define(new)} = view{layout}")
        self._aligned.update(region.outputs)
        for node in region.steps:
            if self._roles.of[node] is Role.WRITE and node.users:
                target = self._spell(node.args[0])
                self._add(f"{self._define(node)} = {target}")

    def finish(self, output: Node) -> aot.Boxed:
        self._add(f"return {self._spell(output.args[0])}")
        dying: dict[int, list[str]] = {}
        for name, number in self._last_use.items():
            dying.setdefault(number, []).append(name)
        lines = ["def run(arguments):"]
        for number, line in enumerate(self._lines):
            lines.append(f"    {line}")
            if number in dying and number < len(self._lines) - 1:
                lines.append(f"    del {', '.join(dying[number])}")
        exec(compile("\n".join(lines), "<fuser graph>", "exec"), self._scope)
        run: Callable[[list[Any]], Sequence[Any]] = self._scope["run"]
        return run

    def _add(self, line: str) -> None:
        self._lines.append(line)

    def _constant(self, x: object) -> str:
        name = f"c{len(self._scope)}"
        self._scope[name] = x
        return name

    def _temporary(self) -> str:
        name = f"v{len(self._last_use)}"
        self._last_use[name] = len(self._lines)
        return name

    def _define(self, node: Node) -> str:
        self._names[node] = self._temporary()
        return self._names[node]

    def _bind_symbol(self, node: Node) -> None:
        """If the node is one of PyTorch's symbols, defines a variable with that symbol's name."""
        size = value(node)
        is_symbol = isinstance(size, torch.SymInt) and aot.formula(size).is_Symbol
        if is_symbol and aot.formula(size) not in self._symbols:
            self._symbols.add(aot.formula(size))
            self._add(f"{aot.to_python(size)} = {self._spell(node)}")
            spelled = self._roles.sizes.symbols.get(aot.formula(size), ONE)
            for part in spelled.vars if spelled.divisor > 1 else ():
                self._add(f"{part.name} = {aot.to_python(size)} // {spelled.divisor}")

    def _make_dense(self, node: Node) -> None:
        """Copies a ZeroTensor or a lazily negated tensor that comes in place of a plain one."""
        if self._roles.options.covers(x := value(node)) and not x.is_neg():
            name = self._spell(node)
            self._add(f"{name} = dense({name})")

    def _check_layout(self, node: Node) -> None:
        """Copies a tensor that comes with other strides than the traced ones."""
        x = value(node)
        if not self._roles.options.covers(x) or x.layout is not torch.strided or not x.ndim:
            return
        symbolic = [n for n in (*x.shape, *x.stride()) if isinstance(n, torch.SymInt)]
        if all(aot.formula(n).free_symbols <= self._symbols for n in symbolic):
            name, shape, strides = map(self._spell, (node, tuple(x.shape), x.stride()))
            differs = f"{name} is not None and {name}.stride() != {strides}"
            self._add(f"if {differs}: {name} = restride({name}, {shape}, {strides})")

    def _spell(self, x: Any) -> str:
        if isinstance(x, Node):
            return self._spell_node(x)
        if isinstance(x, torch.SymInt):
            return aot.to_python(x)
        if isinstance(x, list | tuple):
            parts = "".join(f"{self._spell(part)}, " for part in x)
            return f"[{parts}]" if isinstance(x, list) else f"({parts})"
        if isinstance(x, dict):
            items = (f"{self._constant(key)}: {self._spell(part)}" for key, part in x.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(x, slice):
            return f"slice{self._spell((x.start, x.stop, x.step))}"
        return repr(x) if x is None or type(x) in (int, bool) else self._constant(x)

    def _spell_node(self, node: Node) -> str:
        roles, x = self._roles, value(node)
        if roles.of[node] is Role.SIZE:
            return aot.to_python(x)
        if roles.of[node] is Role.VIEW:
            layout = (roles.root[node], tuple(x.shape), x.stride(), roles.offset(node))
            return f"view{self._spell(layout)}"
        name = self._names[node]
        if name in self._last_use:
            self._last_use[name] = len(self._lines)
        return name

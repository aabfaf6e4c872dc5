"""Finds the products whose results fuser need not store, and keeps autograd from saving those."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from fuser.passes.iterdomain.schedulers import cycles
from fuser.passes.iterdomain.schedulers.chain.plan import MOST_FEATURES
from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    aten,
    call,
    elements,
    packet,
    prims,
    replace,
    same_layout,
    value,
)
from fuser.torch_backend.options import Options
from fuser.torch_backend.rules import Kind, kind_of
from fuser.torch_backend.rules.sources import draw, keeps

MAX_NODES = 128
_PRODUCTS = (aten.bmm.default, aten.mm.default)
_CASTS = (aten._to_copy, prims.convert_element_type)
_RESHAPES = (aten.view, aten._unsafe_view, aten.reshape, aten.expand, aten.alias, aten.detach)


@dataclass(eq=False)
class Chain:
    """`scores` are the results of products, and what follows element by element up to `ends`."""

    scores: dict[Node, None] = field(default_factory=dict)
    ends: dict[Node, None] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return [*self.scores, *self.ends]

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.target in _PRODUCTS]


def find(graph: Graph, options: Options, forward_only: bool = False) -> list[Chain]:
    """Products whose results meet element by element are in one chain."""
    found: list[Chain] = []
    for node in graph.nodes if options.matmul != "torch" else ():
        if node.target not in _PRODUCTS or any(node in chain.ends for chain in found[-8:]):
            continue
        if not (forward_only and aot.is_backward(node)) and (
            new := _from(node, options, forward_only)
        ):
            for old in [old for old in found[-8:] if not old.scores.keys().isdisjoint(new.scores)]:
                found.remove(old)
                new = Chain(old.scores | new.scores, old.ends | new.ends)
            found.append(new)
    return found


def _from(first: Node, options: Options, forward_only: bool) -> Chain | None:
    result, depth = value(first), value(first.args[0]).shape[-1]
    types = (torch.float16, torch.bfloat16, *[torch.float32] * (options.matmul == "fuser"))
    if (
        result.dtype not in types
        or not options.covers(result)
        or options.target(result.device).capability < 80
    ):
        return None
    may_decline = options.matmul == "auto"
    if may_decline and not _pays(result, aot.hint(depth)):
        return None
    chain, pending = Chain(), [first]
    while pending:
        chain.scores[node := pending.pop()] = None
        for user in node.users:
            if forward_only and (aot.is_backward(user) or not _reaches_forward_use(user)):
                continue
            kind = kind_of(user)
            if user.target is aten.sym_size.int or (kind is Kind.SOURCE and _is_like(user, node)):
                continue
            if kind is None or len(chain.scores) > MAX_NODES:
                return None
            if user.target in _PRODUCTS or kind is Kind.REDUCTION:
                chain.ends[user] = None
            elif kind not in (Kind.VIEW, Kind.POINTWISE) or elements(user) != elements(first):
                return None
            elif user not in chain.scores:
                pending.append(user)
    for second in (end for end in chain.ends if end.target in _PRODUCTS):
        width = value(second).shape[-1 if second.args[0] in chain.scores else -2]
        if max(aot.hint(width), may_decline * aot.hint(depth)) > MOST_FEATURES:
            return None
    return chain if chain.ends else None


def _pays(scores: torch.Tensor, depth: int) -> bool:
    """A K that is longer than any head pays only where the scores outweigh the operands."""
    m, n = map(aot.hint, scores.shape[-2:])
    is_wide = depth <= MOST_FEATURES or m * n > (m + n) * depth
    return is_wide and cycles.chain_pays(depth, scores.element_size())


def _is_like(source: Node, node: Node) -> bool:
    """Whether an op such as `rand_like` takes only the shape of `node`."""
    return source.args[0] is node and node not in source.args[1:]


def _reaches_forward_use(node: Node) -> bool:
    """False for the aliases that autograd makes of what it saves."""
    if packet(node) not in (aten.alias, aten.detach):
        return True
    return any(not aot.is_backward(user) and _reaches_forward_use(user) for user in node.users)


def hash_dropout(graph: Graph, options: Options) -> None:
    """Has dropout inside a chain draw a key for each row and column, and hash those for each score.

    A generator takes several times as long for one number as all else that a score needs.
    """
    drawn = [node for node in graph.nodes if node.target is draw and node.args[2] == "uniform"]
    scores = {x for chain in find(graph, options, True) for x in chain.scores} if drawn else ()
    for node in drawn:
        (test, *others), like = node.users or [node], value(node)
        p = test.args[1] if packet(test) is aten.ge else None
        if others or node.args[0] not in scores or not isinstance(p, float) or not 0 < p < 1 - 1e-9:
            continue
        keys = []
        for name, axis in (("row keys", -1), ("column keys", -2)):
            with graph.inserting_before(node):
                keys.append(key := graph.call_function(draw, (None, node.args[1], name)))
            with aot.fake_tensors(like):
                key.meta = {**node.meta, "val": like.new_empty(like.narrow(axis, 0, 1).shape)}
        if same_layout(mask := call(test, keeps, *keys, p), test):
            replace(test, mask)
            graph.erase_node(node)


def recompute_scores(graph: Graph, options: Options) -> None:
    """In a joint graph, has the backward pass compute the scores again from saved statistics."""
    if not any(map(aot.is_backward, graph.nodes)):
        return
    for chain in find(graph, options, forward_only=True):
        seconds = [end for end in chain.ends if end.target in _PRODUCTS]
        if not seconds:
            continue
        for second in seconds:
            _sum_over_features(second)
        for end in chain.ends:
            if end not in seconds:
                aot.always_save(_inverted(end))
        for node in _cheaper_than_saved(chain):
            aot.always_recompute(node)


def _inverted(statistic: Node) -> Node:
    """For a sum that only divides a softmax's exponentials, the reciprocal that now scales them."""
    (quotient, *others), terms = statistic.users, statistic.args[0]
    divides = quotient.target is aten.div.Tensor and quotient.args == (terms, statistic)
    if others or not divides or packet(statistic) is not aten.sum or packet(terms) is not aten.exp:
        return statistic
    shifted = terms.args[0]
    if packet(shifted) is not aten.sub or packet(shifted.args[1]) is not aten.amax:
        return statistic
    reciprocal = call(quotient, aten.reciprocal.default, statistic)
    quotient.target, quotient.args = aten.mul.Tensor, (terms, reciprocal)
    return reciprocal


def _cheaper_than_saved(chain: Chain) -> set[Node]:
    """The scores, the masks and biases of their size, and operands that are only rearranged."""
    first = next(iter(chain.scores))
    area = math.prod(map(aot.hint, value(first).shape[-2:]))
    found = set(chain.scores)
    pending = [x for node in found if node.target not in _PRODUCTS for x in node.all_input_nodes]
    while pending:
        node = pending.pop()
        cheap = kind_of(node) in (Kind.VIEW, Kind.POINTWISE, Kind.SOURCE)
        if node not in found and cheap and (elements(node) >= area or _is_formula(node)):
            found.add(node)
            pending += node.all_input_nodes
    found.update(
        u for node in list(found) for u in node.users if packet(u) in (aten.alias, aten.detach)
    )
    for operand in (x for product in chain.products for x in product.all_input_nodes):
        path = []
        while aot.is_view(operand) or packet(operand) is aten.clone:
            path.append(operand)
            operand = operand.all_input_nodes[0]
        found.update(path)
    return found


def _is_formula(node: Node, depth: int = 8) -> bool:
    """Whether a node depends on no tensor that the graph is given."""
    if not isinstance(value(node), torch.Tensor):
        return True
    plain = kind_of(node) is not None and depth > 0
    return plain and all(_is_formula(x, depth - 1) for x in node.all_input_nodes)


def _sum_over_features(output: Node) -> None:
    """Replaces the sum of P * dP over the keys by that of O * dO over the features.

    They are equal, since O = P @ V and dP = dO @ V.T.
    """
    weights, values = output.args
    wanted = _factors(weights)
    transposes = (user for user in values.users if _is_transpose(user))
    for gradient in (
        p for t in transposes for p in t.users if p.target in _PRODUCTS and p.args[1] is t
    ):
        for total in _sums_after(gradient):
            if _factors(total.args[0]) == wanted + Counter([gradient]):
                dtype = value(total).dtype
                wide = [
                    call(total, aten._to_copy.default, x, dtype=torch.float32)
                    for x in (output, gradient.args[0])
                ]
                rows = call(total, aten.sum.dim_IntList, call(total, aten.mul.Tensor, *wide), [-1])
                shape = [-1 if isinstance(n, torch.SymInt) else n for n in value(total).shape]
                if shape.count(-1) > 1:
                    shape = [
                        call(total, aten.sym_size.int, total.args[0], at)
                        for at in range(len(shape) - 1)
                    ] + [1]
                rows = call(total, aten.view.default, rows, shape)
                replace(total, call(total, aten._to_copy.default, rows, dtype=dtype))


def _is_transpose(node: Node) -> bool:
    if packet(node) is aten.permute:
        return list(node.args[1])[-2:] == [len(node.args[1]) - 1, len(node.args[1]) - 2]
    last = value(node).ndim - 2 if packet(node) is aten.transpose else 0
    swaps = packet(node) is aten.transpose and {a % (last + 2) for a in node.args[1:]} == {
        last,
        last + 1,
    }
    return swaps or packet(node) is aten.t


def _sums_after(node: Node) -> list[Node]:
    """The sums over the last axis of `node` times other things."""
    found = []
    for user in node.users:
        if user.target is aten.sum.dim_IntList and len(user.args) == 3 and user.args[2]:
            rank = value(node).ndim
            found += [user] * ([axis % rank for axis in user.args[1] or ()] == [rank - 1])
        elif packet(user) is aten.mul or _keeps_rows(user):
            found += _sums_after(user)
    return list(dict.fromkeys(found))


def _keeps_rows(node: Node) -> bool:
    """Whether a node has its input's elements in their order, in rows of the same length."""
    if packet(node) not in (*_CASTS, *_RESHAPES, aten.clone):
        return False
    new, old = value(node), value(node.args[0])
    same = aot.known_equal(new.numel(), old.numel()) and new.shape[-1:] == old.shape[-1:]
    return same and new.is_floating_point()


def _factors(node: object) -> Counter[object]:
    """The nodes and numbers whose product a node is, but for rounding."""
    if not isinstance(node, Node):
        return Counter([node])
    if packet(node) is aten.mul:
        return _factors(node.args[0]) + _factors(node.args[1])
    return _factors(node.args[0]) if _keeps_rows(node) else Counter([node])

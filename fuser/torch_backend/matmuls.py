"""Which matrix products go to fuser, and which get padded for cuBLAS."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fuser.dialects.target import Target
from fuser.passes.iterdomain.schedulers import cycles
from fuser.passes.tensor.segmentation.cost import LAUNCH
from fuser.torch_backend import aot
from fuser.torch_backend.nodes import (
    HALVES,
    aten,
    call,
    elements,
    is_aligned,
    packet,
    replace,
    same_layout,
    size_in_bytes,
    value,
)
from fuser.torch_backend.options import Options
from fuser.torch_backend.roles import Role, Roles
from fuser.torch_backend.rules import Kind, kind_of
from fuser.torch_backend.rules.views import RESHAPES

_TILE, _LONG_K = 128, 8192
"""cuBLAS leaves multiprocessors idle if the result has few such tiles and K is at least so long."""
_ALIGNMENT = 8
"""So many halves make the 16 bytes to which cuBLAS's quick kernels want rows aligned."""


@dataclass(frozen=True)
class Product:
    """`batch` products of [m, k] by [k, n], with aligned rows of elements of `size` bytes.

    An epilogue of `epilogue_ops` ops would spare `spared` bytes of traffic.
    """

    batch: int
    m: int
    n: int
    k: int
    spared: int = 0
    epilogue_ops: int = 0
    size: int = 2


def fuser_wins(p: Product, target: Target) -> bool:
    """The one rule for `matmul="auto"`."""
    tiles = p.batch * math.ceil(p.m / _TILE) * math.ceil(p.n / _TILE)
    splits_k = p.size == 2 and 4 * tiles <= target.multiprocessors and p.k >= _LONG_K
    depth = p.k * p.size // 2  # Tensor cores take two bytes in the time of one half.
    pays = cycles.epilogue_pays(p.batch * p.m * p.n * depth, depth, p.spared, p.epilogue_ops)
    return target.has_wgmma and (splits_k or (tiles >= target.multiprocessors and pays))


def alone(node: Node, roles: Roles) -> bool:
    """Whether fuser should run this product with nothing after it."""
    return _goes_to_fuser([node], 0, 0, roles.options)


def with_epilogue(
    products: Sequence[Node], members: Sequence[Node], outside: Collection[Node], roles: Roles
) -> list[Node]:
    """Those of the `products` that a region reads which it should compute itself.

    They are the last one and its siblings. Those that are also read `outside` are stored anyway.
    """
    last = products[-1]
    chosen = [
        node
        for node in products
        if roles.root[_factors(node)[0]] is roles.root[_factors(last)[0]]
        and same_layout(node, last)
    ]
    reached = set(chosen)
    for node in sorted(members):
        uses = [x for x in roles.operands[node] if roles.root[x] in reached]
        if uses:
            in_step = all(_is_reshape(x, roles) and elements(x) == elements(node) for x in uses)
            if kind_of(node) is not Kind.POINTWISE or not in_step:
                return []
            reached.add(node)
    spared = sum(size_in_bytes(node) * (1 if node in outside else 2) for node in chosen)
    ops = sum(packet(node) is not aten._to_copy for node in reached.difference(chosen))
    return chosen if _goes_to_fuser(chosen, spared, ops, roles.options) else []


def _is_reshape(node: Node, roles: Roles) -> bool:
    while roles.of[node] is Role.VIEW and (packet(node) in RESHAPES or node.target in RESHAPES):
        node = node.all_input_nodes[0]
    return roles.of[node] is not Role.VIEW


def _factors(node: Node) -> tuple[Node, Node]:
    a, b = node.args[1:3] if node.target is aten.addmm.default else node.args[:2]
    assert isinstance(a, Node) and isinstance(b, Node)
    return a, b


def _goes_to_fuser(products: Sequence[Node], spared: int, ops: int, options: Options) -> bool:
    if options.matmul != "auto":
        return options.matmul == "fuser"
    if any(packet(node) is aten._grouped_mm for node in products):
        return options.target(value(products[0]).device).has_wgmma
    if not all(map(_suits_tensor_cores, products)):
        return False
    result, a = value(products[0]), value(_factors(products[0])[0])
    *batch, m, n = map(aot.hint, result.shape)
    count = len(products) * math.prod(batch)
    product = Product(count, m, n, aot.hint(a.shape[-1]), spared, ops, a.itemsize)
    return fuser_wins(product, options.target(result.device))


def _suits_tensor_cores(product: Node) -> bool:
    """Operands of 8 bits must be contiguous along K, and sums of fp8 serve only narrow results."""
    result, a, b = (value(x) for x in (product, *_factors(product)))
    if not all(map(is_aligned, (result, a, b))):
        return False
    if a.itemsize > 1:
        return all(x.dtype in HALVES for x in (result, a, b))
    along_k = aot.hint(a.stride(-1)) == aot.hint(b.stride(-2)) == 1
    return along_k and (a.dtype is torch.int8 or result.itemsize <= 2)


def pad_unaligned(graph: Graph, options: Options) -> None:
    """Pads a large half-precision product with zeros until all its rows are aligned.

    That is common: a vocabulary such as GPT-2's has an odd size. Where the padded result has to
    have the strides of the plain one it is copied.
    """
    made: dict[tuple[Node, int, int], Node] = {}

    def padded(at: Node, x: Node, rows: int, columns: int) -> Node:
        if not rows and not columns:
            return x
        if packet(x) is aten.t:
            return call(at, aten.t.default, padded(at, x.all_input_nodes[0], columns, rows))
        if (x, rows, columns) not in made:
            pad = call(at, aten.constant_pad_nd.default, x, [0, columns, 0, rows])
            made[x, rows, columns] = pad
            if not rows:
                _sum_padded(x, pad)
        return made[x, rows, columns]

    for node in [n for n in graph.nodes if n.target in (aten.mm.default, aten.addmm.default)]:
        if not options.covers(value(node)) or (extra := _padding(node)) is None:
            continue
        (a, b), (more_m, more_n, more_k) = _factors(node), extra
        args = [padded(node, a, more_m, more_k), padded(node, b, more_k, more_n)]
        if node.target is aten.addmm.default:
            bias = node.all_input_nodes[0]
            args.insert(0, call(node, aten.constant_pad_nd.default, bias, [0, more_n]))
        result = call(node, node.target, *args, **node.kwargs)
        for axis, more in enumerate((more_m, more_n)):
            if more:
                result = call(node, aten.slice.Tensor, result, axis, 0, value(node).shape[axis])
        if more_n:
            result = call(node, aten.clone.default, result, memory_format=torch.contiguous_format)
        replace(node, result)


def _sum_padded(x: Node, padded: Node) -> None:
    """Has a bias's gradient sum the padded rows, so that the two share a kernel."""
    for total in [
        user for user in x.users if user.target is aten.sum.dim_IntList and user > padded
    ]:
        if list(total.args[1] or ()) == [0]:
            wide = call(total, total.target, padded, *total.args[1:], **total.kwargs)
            part = call(total, aten.slice.Tensor, wide, -1, 0, value(x).shape[1])
            replace(
                total, call(total, aten.clone.default, part, memory_format=torch.contiguous_format)
            )


def _padding(node: Node) -> tuple[int, int, int] | None:
    """How much to add to m, n and k, if that pays.

    Only an extent along which an operand or the result is contiguous has to be aligned.
    """
    a, b = map(value, _factors(node))
    if a.dtype not in HALVES or _has_odd_bias(node):
        return None
    a_rows, b_rows = (aot.hint(x.stride(1)) == 1 for x in (a, b))
    extents = (a.shape[0], b.shape[1], a.shape[1])
    along_rows = (not a_rows, True, a_rows or not b_rows)
    more_m, more_n, more_k = (
        -extent % _ALIGNMENT if matters and isinstance(extent, int) else 0
        for extent, matters in zip(extents, along_rows, strict=True)
    )
    m, n, k = map(aot.hint, extents)
    copied = m * k * bool(more_m or more_k) + k * n * bool(more_k or more_n) + m * n * bool(more_n)
    gain = (cycles.UNALIGNED_SLOWDOWN - 1) * cycles.library_matmul(m * n * k)
    pays = gain > cycles.moving(4 * copied + 3 * LAUNCH)
    return (more_m, more_n, more_k) if copied and pays else None


def _has_odd_bias(node: Node) -> bool:
    """Whether something other than one whole row is added to the product."""
    if node.target is not aten.addmm.default:
        return False
    shape = value(node.all_input_nodes[0]).shape
    return len(shape) != 1 or not aot.known_equal(shape[0], value(node).shape[1])

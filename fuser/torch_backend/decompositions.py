"""Composite ATen ops as simpler ones, so that the partitioner can save or recompute their parts.

PyTorch's own table does most. The entries here replace those that would cost fuser speed or digits.
A decomposition must give its result the strides that the op has in eager mode. One that returns
`NotImplemented` leaves the op whole.

`check_one_hot` and `gather_bags` work earlier, on the calls of Dynamo's graph.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from fuser.torch_backend import aot
from fuser.torch_backend.options import Options

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OWN: dict[Any, Callable[..., Any]] = {}
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR

# PyTorch decomposes these only on request.
_ALSO = """
    _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax
    batch_norm_backward elu gelu hardtanh leaky_relu linalg_vector_norm
    native_batch_norm native_layer_norm repeat
"""
# PyTorch has one kernel for each of these, where the decomposition would need atomic additions.
_NEVER = """
    _embedding_bag _scaled_dot_product_flash_attention_for_cpu _unsafe_masked_index_put_accumulate
    avg_pool2d_backward col2im embedding_dense_backward index_add max_unpool2d max_unpool3d
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward unfold_backward
"""
# These have a rule of their own, or gain nothing from tracing a decomposition.
_WHOLE = """
    _unsafe_index _unsafe_view clamp_max clamp_min empty_like floor_divide squeeze t transpose
"""
_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp
    expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow
    reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    stock = aot.stock_decompositions(*(getattr(aten, name) for name in _ALSO.split()))

    def packet_of(op: Any) -> Any:
        return getattr(op, "overloadpacket", op)

    dropped = {getattr(aten, name) for name in (_NEVER + _WHOLE).split()}
    kept = {op: f for op, f in stock.items() if packet_of(op) not in dropped}
    mended = {
        op: functools.partial(_MENDS[packet_of(op)], f)
        for op, f in kept.items()
        if packet_of(op) in _MENDS
    }
    return kept | mended | _OWN | _foreach_table()


def _laid_out_like_first(decompose: Callable[..., Tensor], x: Tensor, *args: Any) -> Any:
    result = decompose(x, *args)
    return (
        aten.copy(torch.zeros_like(x), result)
        if result.shape == x.shape and x.dtype == result.dtype
        else result
    )


def _batch_norm_layout(decompose: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """PyTorch's kernel for the CPU gives a row-major result for a tensor of rank 3."""
    result, *statistics = decompose(x, *args)
    return (result.contiguous() if x.is_cpu and x.ndim == 3 else result, *statistics)


def _row_major(decompose: Callable[..., Any], *args: Any) -> Any:
    return tree_map_only(Tensor, Tensor.contiguous, decompose(*args))


def _only_for_nonzero_alpha(decompose: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """With an `alpha` of 0, PyTorch's kernels skip the product, and so its NaNs."""
    return NotImplemented if kwargs.get("alpha", 1) == 0 else decompose(*args, **kwargs)


def _only_for_floats(decompose: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """For integers, PyTorch's decomposition and its kernel round at different points."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return decompose(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _weight_norm(decompose: Callable[..., Any], v: Tensor, g: Tensor, *args: Any) -> Any:
    """Each element of a vector has a norm of its own. The decomposition would give all one norm."""
    if v.ndim != 1:
        return decompose(v, g, *args)
    return tuple(part.squeeze(1) for part in decompose(v.unsqueeze(1), g.unsqueeze(1), 0))


def _index_fill(
    decompose: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """It takes negative indices, but is decomposed into `index_copy`, which does not."""
    extent = x.shape[dim] if x.ndim else 1
    return decompose(x, dim, torch.where(index < 0, index + extent, index), *args, **kwargs)


_MENDS: dict[Any, Callable[..., Any]] = {
    aten.addbmm: _only_for_nonzero_alpha,
    aten.addmv: _only_for_nonzero_alpha,
    aten.binary_cross_entropy: _laid_out_like_first,
    aten.index_fill: _index_fill,
    aten.linspace: _only_for_floats,
    aten.logspace: _only_for_floats,
    aten.nll_loss2d_forward: _row_major,
    aten.repeat: _row_major,
    aten.native_batch_norm: _batch_norm_layout,
    aten._native_batch_norm_legit: _batch_norm_layout,
    aten._native_batch_norm_legit_functional: _batch_norm_layout,
    aten._native_batch_norm_legit_no_training: _batch_norm_layout,
    aten._weight_norm_interface: _weight_norm,
}
"""Wrappers that make PyTorch's decomposition of an op give its kernel's values and strides."""


def _decomposes(*ops: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _OWN.update(dict.fromkeys(ops, function))
        return function

    return register


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _positions(x: Tensor, dim: int) -> Tensor:
    """The index along `dim`, in a shape that broadcasts against `x`."""
    shape = [extent if axis == dim % x.ndim else 1 for axis, extent in enumerate(x.shape)]
    return torch.arange(x.shape[dim], device=x.device).view(shape)


def _checked(index: Tensor, extent: int) -> Tensor:
    """`index`, by way of an op that raises unless all of it is from 0 to below `extent`."""
    positions = torch.arange(extent, device=index.device)
    return positions.index_select(0, index.reshape(-1)).view(index.shape)


@_decomposes(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """A row that is all -inf gives 0. Written so, that takes no third reduction."""
    if not x.numel() or not x.is_floating_point():
        return NotImplemented
    wide = _wide(x.to(dtype or x.dtype)).contiguous()
    top = wide.amax(dim, keepdim=True)
    weights = (wide - torch.where(top == -math.inf, 0, top)).exp()
    total = weights.sum(dim, keepdim=True)
    return (weights * torch.where(total == 0, 0, total.reciprocal())).to(dtype or x.dtype)


@_decomposes(aten.baddbmm.default)
def _baddbmm(bias: Tensor, x: Tensor, y: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    """PyTorch's decomposition would multiply in float32, without the tensor cores.

    In float16, `alpha` may be what keeps the product in range. An `alpha` of 0 hides its NaNs.
    """
    if alpha == 0 or (x.dtype is torch.float16 and alpha != 1):
        return NotImplemented
    if not (x.is_floating_point() or x.is_complex()):
        alpha, beta = int(alpha), int(beta)
    result = _wide(torch.bmm(x, y))
    result = result if alpha == 1 else result * alpha
    if beta != 0:
        result = result + (_wide(bias) if beta == 1 else _wide(bias) * beta)
    return result.to(x.dtype).contiguous()


@_decomposes(aten.roll.default)
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """Its indices are in range, so no kernel has to check them."""
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    if not x.ndim or not x.numel():
        return x.clone()
    for shift, dim in zip(shifts, dims, strict=True):
        extent = x.shape[dim]
        sources = (torch.arange(extent, device=x.device) + -shift % extent) % extent
        x = aten._unsafe_index(x, [*[None] * (dim % x.ndim), sources])
    return x.contiguous()


@_decomposes(aten.bernoulli.p)
def _bernoulli(like: Tensor, p: float, generator: Any = None) -> Any:
    """Stochastic depth and the dropout of whole channels draw their masks so."""
    if generator is not None or not 0 <= p <= 1:
        return NotImplemented
    return (torch.rand(like.shape, dtype=torch.float32, device=like.device) < p).to(like.dtype)


@_decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.ndim) if axis != dim]
    along = _wide(grad) * _wide(v)
    along = (along.sum(others, keepdim=True) if others else along) / norms
    across = (_wide(grad) - _wide(v) * (along / norms)) * (_wide(g) / norms)
    return across.to(v.dtype), along.to(g.dtype)


@_decomposes(aten._adaptive_avg_pool2d.default)
def _adaptive_pool(x: Tensor, size: Sequence[int]) -> Any:
    window = _equal_windows(x, size)
    return aten.avg_pool2d(x, window) if window else NotImplemented


@_decomposes(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_pool_backward(grad: Tensor, x: Tensor) -> Any:
    if not (window := _equal_windows(x, grad.shape[-2:])):
        return NotImplemented
    return aten.avg_pool2d_backward(grad, x, window, window, [0, 0], False, True, None)


def _equal_windows(x: Tensor, counts: Sequence[int]) -> list[int] | None:
    """The size of the windows, if so many of one size fill the last two axes."""
    pairs = [*zip(x.shape[-2:], counts, strict=True)]
    is_static = all(isinstance(n, int) and n > 0 for pair in pairs for n in pair)
    fills = is_static and all(extent % count == 0 for extent, count in pairs)
    return [extent // count for extent, count in pairs] if fills else None


@_decomposes(aten.avg_pool2d.default)
def _global_pool(x: Tensor, *window: Any) -> Any:
    return _wide(x).mean((-2, -1), True).to(x.dtype) if _is_global(x, *window) else NotImplemented


@_decomposes(aten.avg_pool2d_backward.default)
def _global_pool_backward(grad: Tensor, x: Tensor, *window: Any) -> Any:
    if not _is_global(x, *window):
        return NotImplemented
    shares = (_wide(grad) / (x.shape[-2] * x.shape[-1])).to(grad.dtype)
    return shares.expand(x.shape).clone(memory_format=aot.memory_format(x))


def _is_global(
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> bool:
    """Whether an average pooling has one window, which holds the whole image."""
    sides = [*zip((size[0], size[-1]), x.shape[-2:], strict=True)]
    covers = all(aot.known_equal(torch.sym_max(side, extent), side) for side, extent in sides)
    return covers and x.is_floating_point() and not any(padding) and not divisor_override


@_decomposes(aten.max_unpool2d.default)
def _max_unpool2d(x: Tensor, indices: Tensor, size: Sequence[int]) -> Any:
    """PyTorch's kernel keeps the channels last, but is traced as if it did not."""
    if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return NotImplemented
    result = aten.max_unpool2d.default(x.contiguous(), indices.contiguous(), size)
    return result.contiguous(memory_format=torch.channels_last)


def check_one_hot(module: GraphModule) -> None:
    """Checks the range of `one_hot`, which PyTorch traces as a comparison that takes any class."""
    for node in module.graph.find_nodes(op="call_function", target=functional.one_hot):
        node.target = _one_hot


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    is_checked = input.dtype is torch.int64 and num_classes > 0
    return functional.one_hot(_checked(input, num_classes) if is_checked else input, num_classes)


def gather_bags(module: GraphModule, options: Options) -> None:
    """Makes `embedding_bag` a lookup and a sum, if its bags are the rows of a matrix of indices.

    The gradient of a lookup has a row for each index, so a table that is trained is left alone.
    """
    for node in module.graph.find_nodes(op="call_function", target=functional.embedding_bag):
        if options.takes(result := aot.traced_value(node)) and not result.requires_grad:
            node.target = _embedding_bag


def _embedding_bag(*args: Any, **kwargs: Any) -> Tensor:
    call = inspect.signature(functional.embedding_bag).bind(*args, **kwargs).arguments
    index, table, mode = call["input"], call["weight"], call.get("mode", "mean")
    is_plain = all(call.get(name) is None for name in ("offsets", "max_norm", "padding_idx"))
    if not is_plain or index.ndim != 2 or not index.numel() or mode == "max":
        return functional.embedding_bag(*args, **kwargs)
    rows = _wide(functional.embedding(index, table))
    if (weights := call.get("per_sample_weights")) is not None:
        rows = rows * weights.unsqueeze(-1)
    return (rows.sum(1) if mode == "sum" else rows.mean(1)).to(table.dtype)


def _foreach_table() -> dict[Any, Callable[..., Any]]:
    """Each `_foreach_` op as the plain op on each tensor."""

    def each(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
        lists = (arg if isinstance(arg, list | tuple) else itertools.repeat(arg) for arg in args)
        return [op(*operands, **kwargs) for operands in zip(*lists, strict=False)]

    special = {
        "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
        "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
        "maximum": torch.clamp_min,
        "minimum": torch.clamp_max,
        "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    }
    found: dict[Any, Callable[..., Any]] = {}
    for name in _FOREACH.split():
        overloads = getattr(aten, f"_foreach_{name}")
        for overload in overloads.overloads():
            packs_scalars = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not packs_scalars:
                plain = special.get(name) or getattr(aten, name)
                found[getattr(overloads, overload)] = functools.partial(each, plain)
    return found


@_decomposes(aten.split_with_sizes.default)
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice(x, dim, start, end) for start, end in ends]


@_decomposes(aten.select_scatter.default)
def _select_scatter(base: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    dim, index = dim % base.ndim, index + base.shape[dim] if index < 0 else index
    return aten.slice_scatter(base, source.unsqueeze(dim), dim, index, index + 1)


def _scatter_into_copy(op: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch 2.11 traces the result with the strides of `base`, even if that is expanded."""
    steps = zip(base.stride(), base.shape, strict=True)
    if any(aot.known_equal(step, 0) and not aot.known_equal(n, 1) for step, n in steps):
        return op(base.contiguous(), *args, **kwargs)
    return NotImplemented


for _op in (aten.slice_scatter.default, aten.diagonal_scatter.default):
    _OWN[_op] = functools.partial(_scatter_into_copy, _op)


@_decomposes(aten.index_copy.default)
def _index_copy(base: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Unlike `index_put`, it takes no negative index."""
    if not base.ndim:
        return NotImplemented
    place = [*[None] * (dim % base.ndim), _checked(index, base.shape[dim]).reshape(-1)]
    return aten.index_put(base, place, source).contiguous()


@_decomposes(aten.copysign.Tensor)
def _copysign(magnitude: Tensor, sign: Tensor) -> Any:
    """PyTorch would trace the result with the strides of `sign`."""
    like = torch.add(magnitude, sign)
    dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
    size = magnitude.to(dtype).abs()
    return aten.copy(like.to(dtype), torch.where(sign.to(dtype).signbit(), -size, size))


@_decomposes(aten.silu.default)
def _silu(x: Tensor) -> Tensor:
    wide = _wide(x)
    return (wide * wide.sigmoid()).to(x.dtype)


@_decomposes(aten.silu_backward.default)
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = _wide(x)
    gate = wide.sigmoid()
    return (_wide(grad) * gate * (wide * (1 - gate) + 1)).to(x.dtype)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which takes half the instructions and cancels nothing."""
    if approximate == "tanh":
        return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).sigmoid()
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


@_decomposes(aten.gelu.default)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    wide = _wide(x)
    return (wide * _gelu_gate(wide, approximate)).to(x.dtype)


@_decomposes(aten.gelu_backward.default)
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    wide = _wide(x)
    gate = _gelu_gate(wide, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (wide * wide * (3 * _GELU_CUBIC) + _GELU_LINEAR)
    else:
        slope = (wide * wide * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return (_wide(grad) * (wide * slope + gate)).to(x.dtype)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = torch.rand_like(x, dtype=torch.float32) >= p
    return (_wide(x) * keep * (0.0 if p == 1 else 1 / (1 - p))).to(x.dtype), keep


@_decomposes(aten.native_dropout_backward.default)
def _dropout_backward(grad: Tensor, keep: Tensor, scale: float) -> Tensor:
    return (_wide(grad) * keep * scale).to(torch.result_type(grad, scale))


@_decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Any:
    """Subtracts the mean before it scales. The other order loses digits when the mean is large."""
    if not x.is_contiguous():
        return NotImplemented
    grouped = _wide(x).view(batch, groups, channels // groups, area)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight.reshape(groups, -1, 1)
    y = (grouped - mean) * scale
    y = y if bias is None else y + bias.reshape(groups, -1, 1)
    mean, rstd = (statistic.view(batch, groups).to(x.dtype) for statistic in (mean, rstd))
    return y.view(x.shape).to(x.dtype), mean, rstd


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """A comparison with the target, in place of a scatter into zeros."""
    dim, counted = min(x.ndim - 1, 1), target != ignore_index
    rows = -_wide(grad) / total_weight if reduction == 1 else -_wide(grad)
    if weight is not None:
        rows = rows * weight[target.long().where(counted, 0).flatten()].view(target.shape)
    rows, target = (t.unsqueeze(dim) for t in (rows.where(counted, 0).to(x.dtype), target))
    return rows.where(_positions(x, dim) == target, 0).contiguous()


@_decomposes(aten.scatter.value, aten.scatter.src)
def _one_per_row(base: Tensor, dim: int, index: Tensor, source: Any, *, add: bool = False) -> Any:
    """A scatter of one element into each row is a comparison."""
    row = [1 if axis == dim % base.ndim else extent for axis, extent in enumerate(base.shape)]
    shapes = [t.shape for t in (index, source) if isinstance(t, Tensor)]
    fits = all(len(s) == len(row) and all(map(aot.known_equal, s, row)) for s in shapes)
    if not (row and fits and base.is_contiguous()):
        return NotImplemented
    if not isinstance(source, Tensor):
        source = base.new_full((), source)
    hit = _positions(base, dim) == _checked(index, base.shape[dim])
    return torch.where(hit, base + source if add else source, base).contiguous()


_OWN[aten.scatter_add.default] = functools.partial(_one_per_row, add=True)


def _extreme_and_position(extreme: Any, position: Any) -> Callable[..., Any]:
    def decompose(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
        ordered = x.byte() if x.dtype is torch.bool else x
        return extreme(x, dim, keepdim), position(ordered, dim, keepdim)

    return decompose


_OWN[aten.max.dim] = _extreme_and_position(torch.amax, torch.argmax)
_OWN[aten.min.dim] = _extreme_and_position(torch.amin, torch.argmin)

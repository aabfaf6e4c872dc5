"""The ops of `fd.ops` that multiply matrices, attention among them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuser import ops
from fuser.dialects.dtypes import BOOL
from fuser.nvfuser.dtypes import DataType, cast, dtype_of, element
from fuser.nvfuser.tensors import floats, op, require
from fuser.tracing.session import builder, conform
from fuser.tracing.tracer import Tracer

NAMES = ("matmul", "linear", "grouped_mm", "scaled_mm", "sdpfa_fwd", "sdpfa_bwd")
HEAD_MULTIPLE = 8
"""PyTorch's fused kernels for masked attention take head sizes that are multiples of this, and
round the softmax's weights. For other sizes it keeps the weights in float32, and so does fuser."""


@op
def matmul(arg1: Any, arg2: Any) -> Any:
    require(dtype_of(arg1) is dtype_of(arg2), "the operands differ in dtype")
    return np.matmul(arg1, arg2)


@op
def linear(arg1: Any, arg2: Any, bias: Any = None) -> Any:
    """The bias is added before the product is rounded."""
    dtype = dtype_of(arg1)
    require({dtype} == {dtype_of(x) for x in (arg2, bias) if x is not None}, "the dtypes differ")
    require(arg1.ndim and arg2.ndim == 2, "it takes an input with axes, and a weight of rank 2")
    rows = arg1.reshape(math.prod(arg1.shape[:-1]), arg1.shape[-1])
    weight = conform(arg2.T.value, (rows.place.shape[1], arg2.place.shape[0]))
    product: Any = Tracer(builder().matmul(rows.value, weight))
    product = product if bias is None else product + bias
    return cast(product, dtype).reshape((*arg1.shape[:-1], arg2.shape[0]))


def _group_of(extent: Any, offsets: Any) -> Any:
    """The group of each position along an axis."""
    return (ops.arange(extent)[:, None] >= offsets).sum(1)


def _grouped(mat1: Any, mat2: Any, offsets: Any) -> Any:
    """The groups divide the rows or the columns of whichever operand has rank 2.

    If both have rank 2, the groups divide the axis that is summed over, and each gives a matrix.
    """
    if (mat1.ndim, mat2.ndim) == (2, 3):
        return ops.grouped_matmul(mat1, mat2, offsets)
    if (mat1.ndim, mat2.ndim) == (3, 2):
        return ops.grouped_matmul(mat2.T, mat1.mT, offsets).T
    require((mat1.ndim, mat2.ndim) == (2, 2), "one operand has rank 2, and the other 2 or 3")
    inside = _group_of(mat1.shape[1], offsets) == ops.arange(offsets.shape[0])[:, None]
    return np.where(inside[:, None, :], mat1, 0) @ np.where(inside[:, :, None], mat2, 0)


def _scaled(x: Any, scale: Any) -> Any:
    """`x` in float32, times its scales. There is one scale for each of its equal blocks."""
    require(scale.ndim in (0, x.ndim), "a scale has its operand's rank, or none")
    for axis, (blocks, extent) in enumerate(zip(scale.shape, x.shape, strict=False)):
        if blocks != 1 and blocks != extent:
            require(extent % blocks == 0, f"the scales do not divide axis {axis} into equal blocks")
            scale = ops.take(scale, ops.arange(extent) // (extent // blocks), axis)
    return floats(x) * floats(scale)


def _require_no_output_scales(block_size: int, gamma: bool) -> None:
    message = "output_block_scale_size and output_gamma are not supported; quantise the result"
    require(not block_size and not gamma, f"{message} with other ops")


@op
def grouped_mm(
    mat1: Any, mat2: Any, offsets: Any, scale1: Any = None, scale2: Any = None,
    alpha: Any = None, bias: Any = None, beta: Any = None, dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0, output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Any:  # fmt: skip
    """`offsets` are the groups' ends. With scales it gives three results, as `scaled_mm` does."""
    _require_no_output_scales(output_block_scale_size, output_gamma)
    is_plain = all(x is None for x in (alpha, bias, beta))
    require(is_plain, "alpha, bias and beta are not supported; apply them with mul and add")
    if scale1 is None or scale2 is None:
        require(scale1 is scale2, "scale1 and scale2 go together")
        return _grouped(mat1, mat2, offsets)
    if mat1.ndim == mat2.ndim == 2:
        product = _grouped(floats(mat1), floats(mat2), offsets) * scale1 * scale2
    else:
        product = _grouped(_scaled(mat1, scale1), _scaled(mat2, scale2), offsets)
    return cast(product, element(dtype)), None, None


@op
def scaled_mm(
    mat1: Any, mat2: Any, scale1: Any, scale2: Any,
    alpha: Any = None, bias: Any = None, beta: Any = None, dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0, output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Any:  # fmt: skip
    """The product, and None for the two kinds of scale that a quantised result would have."""
    _require_no_output_scales(output_block_scale_size, output_gamma)
    product = _scaled(mat1, scale1) @ _scaled(mat2, scale2)
    product = product if alpha is None else product * alpha
    if bias is not None:
        product = product + (floats(bias) if beta is None else floats(bias) * beta)
    return cast(product, element(dtype)), None, None


def _scores(query: Any, key: Any, is_causal: Any, scale: Any) -> tuple[Any, Any]:
    """The scores of attention, and the factor by which they were scaled."""
    scores = floats(query) @ floats(key).mT
    factor = cast(query.shape[-1] ** -0.5 if scale is None else scale, dtype_of(scores))
    scores = scores * factor
    if is_causal:
        rows, columns = map(ops.arange, scores.shape[-2:])
        scores = np.where(rows[:, None] >= columns, scores, -np.inf)
    return scores, factor


@op
def sdpfa_fwd(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None,
    dropout_p: Any = None, is_causal: Any = None, scale: Any = None,
) -> Any:  # fmt: skip
    """The output, the log-sum-exp of each row, and a random state that nothing has drawn from."""
    require(dropout_p is None or dropout_p == 0, "dropout is not supported")
    require(mask is None or dtype_of(mask) is BOOL, "a mask is of Bool; pass numbers as the bias")
    scores, _ = _scores(query, key, is_causal, scale)
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else np.where(mask, scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    weights = weights * np.where(total == 0, 0, 1 / total)
    if (bias is not None or mask is not None) and query.shape[-1] % HEAD_MULTIPLE:
        output = cast(weights @ floats(value), dtype_of(value))
    else:
        output = cast(weights, dtype_of(value)) @ value
    return output, (top + np.log(total))[..., 0], ops.zeros(2, np.uint64), ops.zeros((), np.uint64)


@op
def sdpfa_bwd(
    grad_output: Any, query: Any, key: Any, value: Any, output: Any, logsumexp: Any,
    dropout_p: Any = None, is_causal: Any = None,
    philox_seed: Any = None, philox_offset: Any = None, scale: Any = None,
) -> Any:  # fmt: skip
    """The gradients of the query, the key and the value."""
    require(dropout_p is None or dropout_p == 0, "dropout is not supported")
    scores, factor = _scores(query, key, is_causal, scale)
    weights = np.exp(scores - logsumexp[..., None])
    mean = (floats(grad_output) * floats(output)).sum(-1, keepdims=True)
    slopes = weights * (floats(grad_output) @ floats(value).mT - mean) * factor
    slopes, weights = cast(slopes, dtype_of(query)), cast(weights, dtype_of(value))
    return slopes @ key, slopes.mT @ query, weights.mT @ grad_output

"""Rules for sums, minima and maxima into the places that indices name.

Long rows of floats are summed by sorting their indices, which gives the same bits on every run.
Other floats are added atomically, as PyTorch's own kernels for these ops do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, F32, I32, I64, U32, U64
from fuser.dialects.index import Expr, estimate, product
from fuser.dialects.tensor import binning
from fuser.dialects.tensor.builder import Builder, shape_of
from fuser.dialects.types import array_of, dtype_of
from fuser.torch_backend.nodes import aten, inverse
from fuser.torch_backend.rules.indexing import SHORTEST_ROW, along, check, coordinates, leading_part
from fuser.torch_backend.rules.site import Kind, Operand, Site, Size, Unsupported, axis_of, rule

scattered = functools.partial(rule, Kind.OTHER)


def sorts_rows(count: Size, length: int) -> bool:
    """Whether so many rows of floats, of that length, are summed by sorting."""
    return (isinstance(count, int) or not count.vars) and length >= SHORTEST_ROW


def _atomically(at: Site, base: SSAValue, x: SSAValue, indices: Sequence[SSAValue]) -> SSAValue:
    if dtype_of(x).kind != "f" and dtype_of(x).size < 4:
        wide = _atomically(at, at.b.cast(base, I32), at.b.cast(x, I32), indices)
        return at.b.cast(wide, at.out.dtype)
    if dtype_of(x) in (U32, U64):
        raise Unsupported("there are no atomic additions for its type")
    return at.b.scatter(base, x, indices, "add")


@scattered(aten.index_add.default)
def _index_add(
    at: Site, base: SSAValue, dim: int, index: SSAValue, source: SSAValue, alpha: Operand = 1
) -> SSAValue:
    b, axis, rank = at.b, axis_of(base, dim), at.out.rank
    if not rank or array_of(source).rank != rank or 0 in shape_of(source):
        raise Unsupported("a source without axes or without elements")
    index, rows = b.reshape(index, [array_of(index).size]), at.wide(source)
    rows = rows if alpha == 1 else b.map("mul", rows, at.wide(alpha))
    check(at, index, count := at.out.shape[axis])
    order = [axis, *(other for other in range(rank) if other != axis)]
    length = estimate(product(at.out.shape[other] for other in order[1:]))
    if at.out.dtype.kind != "f" or not sorts_rows(shape_of(index)[0], length):
        return _atomically(at, at.wide(base), rows, coordinates(at, base, {axis: index}))
    sums = binning.reduce_by_bin(b, "sum", b.permute(rows, order), b.cast(index, I64), count)
    return b.map("add", at.wide(base), b.permute(sums, inverse(order)))


@scattered(aten.embedding_dense_backward.default)
def _embedding_backward(
    at: Site, gradient: SSAValue, index: SSAValue, count: Size, padding: int, by_frequency: bool
) -> SSAValue:
    b, tokens, (bins, length) = at.b, array_of(index).size, at.out.shape
    if by_frequency or tokens.lo == 0 or not isinstance(padding, int):
        raise Unsupported("it scales by frequency, or has no tokens")
    if tokens.vars:
        raise Unsupported("fuser sums floats by sorting, which needs a static count")
    index = b.reshape(b.cast(index, I64), [tokens])
    rows = b.reshape(at.wide(gradient), [tokens, length])
    index = b.map("where", b.map("eq", index, padding), -1, index)
    return b.map("add", binning.reduce_by_bin(b, "sum", rows, index, bins), 0)


@scattered(aten.scatter_add.default)
def _scatter_add(at: Site, base: SSAValue, dim: int, index: SSAValue, x: SSAValue) -> SSAValue:
    indices = along(at, base, dim, index)
    return _atomically(at, at.wide(base), at.wide(leading_part(at, x, index)), indices)


@scattered(aten.scatter_reduce.two)
def _scatter_reduce(
    at: Site,
    base: SSAValue,
    dim: int,
    index: SSAValue,
    x: SSAValue,
    reduce: str,
    include_self: bool = True,
) -> SSAValue:
    b, indices = at.b, along(at, base, dim, index)
    base, x, shape = at.wide(base), at.wide(leading_part(at, x, index)), at.out.shape
    if reduce == "prod" or at.out.dtype in (BOOL, U32, U64):
        raise Unsupported("there is no atomic for it")
    counts = b.scatter(b.constant(0, I32, shape), b.constant(1, I32), indices, "add")
    if reduce in ("amax", "amin"):
        own, restore = _as_keys(b, base, reduce == "amin")
        keys, _ = _as_keys(b, x, reduce == "amin")
        lowest = b.constant(dtype_of(own).limits[0], dtype_of(own), shape)
        result = restore(b.scatter(own if include_self else lowest, keys, indices, "max"))
    else:
        start = base if include_self else b.constant(0, dtype_of(base), shape)
        result = b.cast(_atomically(at, start, x, indices), dtype_of(base))
    if reduce == "mean":
        terms = b.cast(b.map("add", counts, int(include_self)), dtype_of(result))
        result = b.map("div" if at.out.dtype.kind == "f" else "floordiv", result, terms)
    return result if include_self else b.map("where", b.map("gt", counts, 0), result, base)


def _as_keys(b: Builder, x: SSAValue, reverses: bool) -> tuple[SSAValue, Any]:
    """Integers in the order of `x`, or in its reverse, with NaN last; and the way back."""
    dtype = dtype_of(x)
    signed = I64 if dtype.size == 8 else I32
    if dtype.kind != "f":
        flip = functools.partial(b.map, "not") if reverses else lambda keys: keys
        return flip(b.cast(x, signed)), lambda keys: b.cast(flip(keys), dtype)

    def ordered(bits: SSAValue) -> SSAValue:
        return b.map("where", b.map("lt", bits, 0), b.map("xor", bits, signed.limits[1]), bits)

    def restored(keys: SSAValue) -> SSAValue:
        floats = b.map("from_bits", b.cast(ordered(keys), U32 if dtype is F32 else U64))
        return b.map("neg", floats) if reverses else floats

    x = b.map("where", b.map("ne", x, x), math.nan, b.map("neg", x) if reverses else x)
    return ordered(b.cast(b.map("to_bits", x), signed)), restored


@scattered(aten.histc.default)
def _histc(at: Site, x: SSAValue, bins: Size = 100, min: Operand = 0, max: Operand = 0) -> SSAValue:
    b = at.b
    if any(isinstance(end, SSAValue | Expr) for end in (min, max)):
        raise Unsupported("its range changes from call to call")
    if not -math.inf < min < max < math.inf:  # type: ignore[operator]
        raise Unsupported("its range is that of the data, which PyTorch has to check")
    dtype = at.out.dtype if at.out.dtype.kind == "f" else I64
    x, low, high, count = (at.wide(part, dtype) for part in (x, min, max, bins))
    scaled = b.map("truncdiv", b.map("mul", b.map("sub", x, low), count), b.map("sub", high, low))
    inside = b.map("and", b.map("ge", x, low), b.map("le", x, high))
    place = b.map("where", inside, b.map("min", scaled, b.map("sub", count, 1)), -1)
    return b.scatter(
        b.constant(0, I64, at.out.shape), b.constant(1, I64), [b.cast(place, I64)], "add"
    )

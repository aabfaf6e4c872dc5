"""Rules for ops that make a tensor from a shape, or that overwrite all of one."""

from __future__ import annotations

import functools
from typing import Any

import torch
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import F64, I64
from fuser.dialects.tensor import composite
from fuser.torch_backend.nodes import aten, prims
from fuser.torch_backend.rules.site import Kind, Operand, Site, rule

source = functools.partial(rule, Kind.SOURCE)
_KEYS = ("row keys", "column keys")
"""The two distributions that attention's dropout draws from: 32 random bits, held in a float32."""
_MIXER = 0x9E3779B1
"""An odd number near 2**32 over the golden ratio. It spreads each bit over the higher ones."""


def draw(like: object, seed: torch.Tensor, distribution: str) -> torch.Tensor:
    """Stands in a graph for random numbers that depend on `seed` alone. Only fuser can run it."""
    raise NotImplementedError


@source(draw)
def _draw(at: Site, like: None, seed: SSAValue, distribution: str) -> SSAValue:
    if distribution in _KEYS:
        stream = at.b.constant(_KEYS.index(distribution), I64)
        return at.b.map("from_bits", composite.random_words(at.b, at.out.shape, seed, stream))
    sample = {"normal": composite.normal, "uniform": composite.uniform}[distribution]
    return sample(at.b, at.out.shape, at.out.dtype, seed, at.b.constant(0, I64))


def keeps(row_keys: torch.Tensor, column_keys: torch.Tensor, p: float) -> torch.Tensor:
    """Stands for a mask that fails with probability `p`, and that is a hash of two random keys."""
    return row_keys < column_keys  # This serves only to find the result's shape.


@rule(Kind.POINTWISE, keeps)
def _keeps(at: Site, row_keys: SSAValue, column_keys: SSAValue, p: float) -> SSAValue:
    both = at.b.map("xor", *(at.b.map("to_bits", keys) for keys in (row_keys, column_keys)))
    return at.b.map("ge", at.b.map("mul", both, _MIXER), round(p * (1 << 32)))


@source(aten.full.default, aten.full_like.default, aten.copy.default)
def _full(at: Site, like: None, fill: Operand, *_: Any, **__: Any) -> SSAValue:
    return at.convert(fill, at.out.dtype)


@source(aten._efficientzerotensor.default)
def _zeros(at: Site, *_: Any, **__: Any) -> SSAValue:
    return at.convert(0, at.out.dtype)


@rule(Kind.OTHER, aten.scalar_tensor.default)
def _scalar(at: Site, number: Operand, **_: Any) -> SSAValue:
    return at.convert(number, at.out.dtype)


@rule(Kind.OTHER, aten.arange.start_step)
def _arange(at: Site, start: Operand, end: Operand, step: Operand = 1, **_: Any) -> SSAValue:
    whole = all(isinstance(x, int) for x in (start, step)) or at.out.dtype.kind != "f"
    dtype = I64 if whole else F64
    if whole and type(start) is type(step) is int and (start, step) == (0, 1):
        return at.b.iota(at.out.shape)
    steps = at.b.map("mul", at.b.cast(at.b.iota(at.out.shape), dtype), at.convert(step, dtype))
    return at.b.map("add", steps, at.convert(start, dtype))


@rule(Kind.OTHER, prims.iota.default)
def _iota(at: Site, length: Operand, *, start: Operand, step: Operand, **_: Any) -> SSAValue:
    return _arange(at, start, length, step)


@rule(Kind.POINTWISE, aten.copy_.default)
def _write(at: Site, target: SSAValue, x: SSAValue, non_blocking: bool = False) -> SSAValue:
    at.b.write(at.b.broadcast_to(at.b.cast(x, at.out.dtype), at.out.shape), target)
    return target

"""The ops of `fd.ops` on complex numbers, each of which is traced as a pair of real ones."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fuser.dialects.dtypes import BOOL, F32, F64, DType
from fuser.nvfuser import pointwise, tensors
from fuser.nvfuser.dtypes import PARTS, DataType, cast, dtype_of, is_scalar, promote
from fuser.tracing import leaves, map_leaves
from fuser.tracing.pairs import ELEMENTWISE, Pair, choose, exp

_ELEMENTWISE = ELEMENTWISE | {"exp": functools.partial(exp, real_exp=pointwise.precise_exp)}
_PART_BY_PART = (
    "broadcast", "broadcast_in_dim", "cat", "cumsum", "expand", "gather", "index_select", "permute",
    "reshape", "scatter", "segment_set", "select", "set", "slice", "squeeze", "stride_order", "sum",
    "take_along_axis", "triu",
)  # fmt: skip
"""These ops are applied to the real parts and to the imaginary parts, separately."""
_REAL = pointwise.OPS | tensors.OPS


def is_complex(x: Any) -> bool:
    return isinstance(x, Pair | complex) or (isinstance(x, DataType) and x in PARTS)


def _pair(x: Any, dtype: DType) -> Pair:
    if isinstance(x, Pair | complex):
        parts = x if isinstance(x, Pair) else Pair(x.real, x.imag)
        return parts.map(functools.partial(cast, dtype=dtype))
    return Pair(real := cast(x, dtype), np.zeros_like(real))


def _promoted(operands: tuple[Any, ...]) -> list[Pair]:
    """The operands as pairs of one dtype. As with reals, a scalar does not widen a tensor."""
    reals = [
        x.re if isinstance(x, Pair) else 0.0 if isinstance(x, complex) else x for x in operands
    ]
    are_scalars = all(map(is_scalar, reals))
    wide = any(dtype_of(x) is not F32 for x in reals) if are_scalars else promote(reals) is F64
    return [_pair(x, F64 if wide else F32) for x in operands]


def _cast(arg: Any, dtype: DataType) -> Any:
    if dtype in PARTS:
        return _pair(arg, PARTS[dtype])
    (z,) = _promoted((arg,))
    return (z.re != 0) | (z.im != 0) if dtype.value is BOOL else pointwise.cast(z.re, dtype)


def _part(x: Any, name: str) -> Any:
    if isinstance(x, DataType):
        return DataType(PARTS[x]) if x in PARTS else x
    if isinstance(x, complex):
        return x.real if name == "re" else x.imag
    return getattr(x, name) if isinstance(x, Pair) else x


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Traces an op of which an operand, or the dtype, is complex.

    Whatever can be passed by position must be in `args`.
    """

    def on(part: str) -> Any:
        given, named = map_leaves(functools.partial(_part, name=part), (args, kwargs))
        return _REAL[name](*given, **named)

    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*_promoted((*args, *kwargs.values())))
    if name == "cast":
        return _cast(*args, **kwargs)
    if name == "where" and not is_complex(args[0]) and dtype_of(args[0]) is BOOL:
        return choose(args[0], *_promoted(args[1:]))
    if name in ("size", "shape"):
        return on("re")
    if name == "var":
        return on("re") + on("im")
    if name == "var_mean":
        (re_var, re_mean), (im_var, im_mean) = on("re"), on("im")
        return re_var + im_var, Pair(re_mean, im_mean)
    if name == "full" and args[2] in PARTS:
        shape, fill, dtype = args
        return _pair(fill, PARTS[dtype]).map(lambda x: tensors.full(shape, x, _part(dtype, "re")))
    data = leaves(args[0]) + [*args[2:3]] * (name == "scatter")
    data += [x for x in leaves((args, kwargs)) if isinstance(x, DataType) and x.value is not None]
    if name in _PART_BY_PART and all(map(is_complex, data)):
        return Pair(on("re"), on("im"))
    raise TypeError("it does not take complex numbers here; apply it to their `real` and `imag`")

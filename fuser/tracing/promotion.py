"""How operands become values: NumPy 2's type promotion, literals and closed-over arrays.

bfloat16 and float8 follow float16's rules, and two different narrow floats meet in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BOOL, BY_NUMPY, F16, F32, I64, DType
from fuser.dialects.index import Expr
from fuser.dialects.types import Array, array_of
from fuser.tracing.numbers import Number, Size, compute
from fuser.tracing.patterns import from_indices
from fuser.tracing.session import Shape, builder, current
from fuser.tracing.stand_in import Deferred, StandIn, resolved
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves


def dtype_from(spelling: Any) -> DType:
    dtype = np.dtype(spelling)
    if dtype not in BY_NUMPY:
        raise TypeError(f"the dtype {dtype} is not supported")
    return BY_NUMPY[dtype]


def is_array(x: Any) -> bool:
    return isinstance(x, Tracer | np.ndarray) or hasattr(x, "__dlpack__")


def is_number(x: Any) -> bool:
    return type(x) in (bool, int, float)


def is_weak(x: Any) -> bool:
    """Whether it is a Python number, or stands for one. Such a number takes an array's dtype."""
    return is_number(x) or isinstance(x, Number)


def as_operand(x: Any) -> Any:
    """A Python number or its stand-in, or else a tracer."""
    if isinstance(x, Number) and not x.is_live:
        return x.value
    return x if is_weak(x) else as_tracer(x)


def shape_of_operand(x: Any) -> Shape:
    return () if is_weak(x) else tuple(x.place.shape)


def as_tracer(x: Any) -> Tracer:
    """`x` as an array. A Python number becomes one of rank 0, as in `np.asarray`."""
    if isinstance(x, Tracer):
        return x
    if isinstance(x, Deferred):
        return as_tracer(resolved(x))
    if isinstance(x, Number):
        fits = x.kind is not int or isinstance(x, Size) or _fits(x, I64)
        return Tracer(x.in_program()) if x.is_live and fits else as_tracer(x.known())
    if isinstance(x, tuple | list) and any(
        isinstance(leaf, StandIn | Deferred) for leaf in leaves(x)
    ):
        parts: list[Any] = [as_tracer(part) for part in x]
        return as_tracer(np.stack(parts))
    if is_array(x) and not isinstance(x, np.ndarray):
        return Tracer(_foreign(x))
    return Tracer(_constant(np.asarray(x)))


def _foreign(array: Any) -> SSAValue:
    describe = current().describe
    if describe is None:
        raise TypeError(f"a {type(array).__name__} must be passed as an argument")
    return current().pass_constant(id(array), array, describe(array))


def _constant(array: NDArray[Any]) -> SSAValue:
    """The value of a known array. It takes memory only if it cannot be computed from an index."""
    if array.size and isinstance(first := array.flat[0], StandIn):
        first.known()  # It is an array that `fresh` has emptied.
    b, dtype = builder(), dtype_from(array.dtype)
    if not array.size:
        return b.constant(0, dtype, array.shape)
    bits = array.view(f"u{dtype.size}")
    for axis in range(array.ndim):
        layer = bits[(*[slice(None)] * axis, slice(1))]
        bits = layer if (bits == layer).all() else bits
    core = bits.view(array.dtype).copy()
    flat = core.ravel()
    if core.size == 1:
        return b.constant(flat[0].item(), dtype, array.shape)
    with np.errstate(over="ignore"):
        counts = np.arange(core.size).astype(core.dtype).tobytes() == core.tobytes()
    if dtype.kind != "b" and counts:
        value = b.reshape(b.cast(b.iota([core.size]), dtype), core.shape)
    elif formula := from_indices(b, core, dtype):
        value = formula
    else:
        type = Array.of(core.shape, dtype)
        value = current().pass_constant((type, core.tobytes()), core, type)
    return b.broadcast_to(value, array.shape)


def as_value(x: Any, dtype: DType, shape: Shape = ()) -> SSAValue:
    """`x` as a `dtype`. A Python number fills `shape`; an int too large is refused, as in NumPy."""
    b, x = builder(), as_operand(x)
    if isinstance(x, Tracer):
        return b.cast(x.value, dtype)
    if is_number(x):
        number = x if dtype.kind == "f" else np.array(x, dtype.numpy).item()
        return b.constant(number, dtype, shape)
    if not isinstance(x, Size):
        kind = {"b": bool, "f": float}.get(dtype.kind, int)
        x = x if x.kind is kind else compute(kind, x)
    if dtype.kind in "iu" and not _fits(x, dtype):
        return as_value(x.known(), dtype, shape)
    return b.broadcast_to(b.cast(x.in_program(), dtype), shape)


def as_word(x: Any) -> Tracer:
    """An array; or the lowest 64 bits of a Python int, which may be of any size."""
    if isinstance(x, Number) and x.is_live:
        return Tracer(x.in_program())
    return as_tracer(I64.round(x) if type(x) is int else x)


def _fits(x: Any, dtype: DType) -> bool:
    """Whether the stand-in of an int is in a dtype's range. The trace relies on the answer."""
    low, high = dtype.limits
    if isinstance(x.step, Expr):
        return dtype is I64 or (x >= max(low, -(2**61)) and x <= min(high, 2**61))
    return bool(compute(_is_between, low, x, high))


def _is_between(low: int, x: int, high: int) -> bool:
    return low <= x <= high


def widen(x: SSAValue) -> SSAValue:
    return builder().cast(x, F32) if array_of(x).dtype.is_narrow_float else x


class Promotion:
    """The operands' types as NumPy should see them, and the way back from its answers."""

    def __init__(self, operands: Sequence[Any]) -> None:
        types = [_type_of(x) for x in operands]
        narrow = {t for t in types if isinstance(t, DType) and t.is_narrow_float}
        self.narrow = F32 if len(narrow) > 1 else next(iter(narrow), F16)
        self.types = [self._disguise(t) if isinstance(t, DType) else t for t in types]

    def _disguise(self, dtype: DType) -> np.dtype[Any]:
        return (F32 if self.narrow is F32 else F16).numpy if dtype.is_narrow_float else dtype.numpy

    def reveal(self, dtype: np.dtype[Any]) -> DType:
        return self.narrow if dtype == np.float16 else dtype_from(dtype)


def _type_of(x: Any) -> DType | type:
    """A dtype, or `int` or `float` for a weak number."""
    if isinstance(x, DType):
        return x
    if is_weak(x):
        kind: type = x.kind if isinstance(x, Number) else type(x)
        return BOOL if kind is bool else kind
    dtype: DType = x.place.dtype
    return dtype


def common_dtype(*operands: Any) -> DType:
    """`np.result_type` of operands and `DType`s."""
    promotion = Promotion(operands)
    samples = [t() if isinstance(t, type) else t for t in promotion.types]
    return promotion.reveal(np.result_type(*samples))


def loop_dtypes(ufunc: np.ufunc, operands: Sequence[Any], result: DType | None) -> list[DType]:
    """The dtypes of the inputs, and then of the outputs, of the loop that NumPy would run."""
    promotion = Promotion(operands)
    types: list[Any] = promotion.types
    if all(isinstance(t, type) for t in types):
        types = [np.dtype(t) for t in types]
    outputs: list[Any] = [None] * ufunc.nout
    if result is None:
        return [promotion.reveal(t) for t in ufunc.resolve_dtypes((*types, *outputs))]
    wanted = Promotion([result])
    signature: Any = (*[None] * ufunc.nin, *wanted.types * ufunc.nout)
    loop = ufunc.resolve_dtypes((*types, *outputs), signature=signature, casting="unsafe")
    return [wanted.reveal(t) for t in loop]


def as_float(x: Any) -> SSAValue:
    """`x` in the narrowest float type that holds it, as a ufunc such as `np.exp` takes it."""
    operand = as_operand(x)
    return as_value(operand, loop_dtypes(np.exp, [operand], None)[0])


def check_cast(source: Any, target: DType, casting: Any) -> None:
    """Refuses what NumPy's rule `casting` forbids."""
    natural = source.place.dtype if isinstance(source, Tracer) else None
    dtype = natural or common_dtype(source, target)
    old, new = (Promotion([d]).types[0] for d in (dtype, target))
    if not np.can_cast(old, new, casting):
        raise TypeError(f"cannot cast {dtype.numpy} to {target.numpy} by the rule '{casting}'")

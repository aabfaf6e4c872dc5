"""The stand-in for a complex array, and NumPy's functions on it.

It holds two real tracers, so nothing after the trace knows of complex numbers. An array that enters
or leaves the program is a real one, with a last axis of 2 for the parts.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser.tracing.creation import full
from fuser.tracing.masked import Masked
from fuser.tracing.numbers import Number
from fuser.tracing.pairs import ELEMENTWISE, Pair
from fuser.tracing.promotion import as_tracer, is_weak
from fuser.tracing.session import refusal
from fuser.tracing.stand_in import (
    IMPLEMENTATIONS,
    UNKNOWN,
    StandIn,
    call,
    has_deferred,
    implements,
    is_complex,
    name_of,
)
from fuser.tracing.tracer import Tracer
from fuser.tracing.tree import leaves, map_leaves

_LARGEST_POWER = 100
"""Up to here, NumPy too multiplies out an integer power."""


class Parts(NamedTuple):
    """A complex argument, as a real array with a last axis for the two parts.

    If that array `is_copy`, an update of it would not reach the argument, and so is refused.
    """

    array: Any
    is_copy: bool = False


class Complex(StandIn):
    """A complex array. Each of its two parts is a tracer, or a selection by a mask."""

    goes_first = has_parts = True

    def __init__(self, real: Any, imag: Any) -> None:
        self._real, self._imag = real, imag

    @property
    def real(self) -> Any:
        return self._real

    @real.setter
    def real(self, value: Any) -> None:
        self._real[...] = value

    @property
    def imag(self) -> Any:
        return self._imag

    @imag.setter
    def imag(self, value: Any) -> None:
        self._imag[...] = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def is_scalar(self) -> bool:
        return type(self.real) is Tracer and self.real.is_scalar

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.real.dtype, np.complex64)

    def map(self, function: Callable[[Any], Any]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def is_row_major(self) -> bool:
        return bool(self.real.is_row_major())

    def stacked(self) -> Any:
        return np.stack([self.real, self.imag], -1).copy()

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape} and dtype {self.dtype}>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if has_deferred(args, kwargs):
            return NotImplemented
        return call(method, name_of(ufunc, method), (ufunc, *args), kwargs)

    def update(self, python: Callable[..., Any], ufunc: np.ufunc, other: Any) -> Any:
        result = ufunc(self, other)
        if self.is_scalar:
            return result
        if isinstance(self.real, Masked):
            self.real.whole[...], self.imag.whole[...] = result.real.whole, result.imag.whole
        else:
            self[...] = result
        return self

    def __len__(self) -> int:
        return len(self.real)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.map(lambda part: part[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        call(operator.setitem, "assignment", (self, key, value), {})

    def astype(self, dtype: Any, **options: Any) -> Any:
        return call(np.astype, "astype", (self, dtype), options)

    def conj(self) -> Any:
        return np.conj(self)

    conjugate = conj

    def fill(self, value: Any) -> None:
        self[...] = value

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size"):
            return getattr(self.real, name)
        if name in ("itemsize", "nbytes"):
            return 2 * getattr(self.real, name)
        if name in ("T", "mT"):
            return self.map(operator.attrgetter(name))
        if name in ("reshape", "transpose", "copy", "flatten"):
            return lambda *args, **kwargs: self.map(operator.methodcaller(name, *args, **kwargs))
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np, name, None)):
            raise refusal(f"a complex array's .{name} cannot be traced; use its .real and .imag")
        return functools.partial(getattr(np, name), self)


def from_parts(x: Any, is_copy: bool = False) -> Complex:
    """The complex array whose parts lie along the last axis of `x`. See `Parts`."""
    x = np.broadcast_to(x, x.shape) if is_copy else x  # That gives a read-only view.
    return Complex(x[..., 0], x[..., 1])


def as_complex(x: Any, dtype: Any = None) -> Complex:
    """`x` with parts of the real `dtype`, or of its own."""
    if type(x) is not Complex:
        if isinstance(x, tuple | list):
            x = _array(x)
        elif is_complex(x):
            x = Complex(as_tracer(np.array(np.real(x))), as_tracer(np.array(np.imag(x))))
        elif isinstance(x, Masked):
            x = Complex(x, Masked(np.zeros_like(x.whole), x.mask))
        else:
            x = Complex(real := as_tracer(x), np.zeros_like(real))
    found: Complex = x
    return found if dtype is None else found.map(lambda part: _cast(part, dtype))


def _cast(part: Any, dtype: Any) -> Any:
    return part if part.dtype == dtype else part.astype(dtype)


def _real_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype of the `.real` of an array of this dtype."""
    return np.empty(0, dtype).real.dtype


def _part_dtype(*operands: Any) -> np.dtype[Any]:
    """The dtype of each part of the complex type to which NumPy would promote these operands."""

    def sample(x: Any) -> Any:
        if isinstance(x, Number):
            return x.kind()
        if is_weak(x) or type(x) is complex:
            return x
        if isinstance(x, tuple | list):
            x = _array(x) if is_complex(x) else as_tracer(x)
        dtype = x.dtype if isinstance(x, Tracer | Complex | Masked) else np.asarray(x).dtype
        return dtype if dtype.kind in "biufc" else np.float32

    return _real_dtype(np.result_type(*map(sample, operands), 1j))


def _is_real(x: Any) -> bool:
    return not is_complex(x)


def _multiplied(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Complex:
    """A product that is linear in each operand. A real operand saves half of the work."""
    dtype = _part_dtype(a, b)
    x, y = as_complex(a, dtype), as_complex(b, dtype)
    if _is_real(a):
        return y.map(lambda part: function(x.real, part))
    if _is_real(b):
        return x.map(lambda part: function(part, y.real))
    real = function(x.real, y.real) - function(x.imag, y.imag)
    return Complex(real, function(x.real, y.imag) + function(x.imag, y.real))


def _power(base: Any, exponent: int) -> Any:
    if exponent < 0:
        return 1 / _power(base, -exponent)
    if exponent < 2:
        return +base if exponent else np.ones_like(base)
    half = _power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


_NAMES = {
    "subtract": "sub", "divide": "div", "negative": "neg", "absolute": "abs", "equal": "eq",
    "not_equal": "ne", "power": "pow",
}  # fmt: skip


def _ufunc(ufunc: np.ufunc, *args: Any, out: Sequence[Any] = ()) -> Any:
    if out:
        if _is_real(result := _ufunc(ufunc, *args)) or is_complex(out[0]):
            out[0][...] = result
            return out[0]
        raise TypeError(f"a complex result cannot be stored in an array of {out[0].dtype}")
    if ufunc in (np.multiply, np.matmul):
        return _multiplied(ufunc, *args)
    n = args[1] if ufunc is np.power else None
    if n is not None and type(n) in (int, float) and abs(n) <= _LARGEST_POWER and n == int(n):
        return _power(args[0], int(n))
    first, *_ = operands = [as_complex(x, _part_dtype(*args)) for x in args]
    if ufunc is np.divide and _is_real(args[1]):
        return first.map(lambda part: part / operands[1].real)
    if ufunc in (np.conjugate, np.positive):
        return Complex(+first.real, -first.imag if ufunc is np.conjugate else +first.imag)
    name = _NAMES.get(ufunc.__name__, ufunc.__name__.replace("arc", "a"))
    if name not in ELEMENTWISE:
        raise TypeError(_WAY_OUT)
    result = ELEMENTWISE[name](*(Pair(x.real, x.imag) for x in operands))
    if not isinstance(result, Pair):
        return result
    # A ufunc gives a scalar where `np.where` has made an array of rank 0.
    return Complex(result.re, result.im).map(lambda x: x[()] if type(x) is Tracer else x)


def _setitem(target: Any, key: Any, value: Any) -> None:
    if _is_real(target):
        raise TypeError(f"a complex value cannot be stored in an array of {target.dtype}")
    value = as_complex(value, target.real.dtype).map(operator.pos)  # It may be a view of `target`.
    target.real[key], target.imag[key] = value.real, value.imag


def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    if is_complex(dtype):
        converted = as_complex(x, _real_dtype(dtype))
        return converted.copy() if copy or _is_real(x) else converted
    return x != 0 if np.dtype(dtype) == bool else x.real.astype(dtype)


def _array(a: Any, dtype: Any = None, *, copy: bool | None = True) -> Any:
    if isinstance(a, tuple | list):
        a = np.stack([_array(x) if is_complex(x) else as_tracer(x) for x in a])
    whole = as_complex(a)
    return _astype(whole, whole.dtype if dtype is None else dtype, bool(copy) or _is_real(a))


def _ravel(a: Any, order: str = "C") -> Any:
    """It is a view if the complex elements are dense. Those of interleaved parts lie 2 apart."""
    flat = a.reshape(-1, order=order)
    step = 2 if flat.real.place.storage is flat.imag.place.storage else 1
    return flat.map(lambda part: Tracer(part.place.ravel(step)))


def _view(x: Any, dtype: Any) -> Complex:
    """Pairs of neighbours along the last axis of a real array, as complex numbers."""
    parts = x.view(_real_dtype(dtype))
    if not parts.ndim or not parts.place.is_dense(-1) or parts.shape[-1] % 2:
        raise ValueError("the last axis must be contiguous, and hold whole pairs")
    return from_parts(parts.reshape(*parts.shape[:-1], parts.shape[-1] // 2, 2))


def _filled(value: Any, shape: Any, dtype: Any = None) -> Any:
    part = _part_dtype(value) if dtype is None else _real_dtype(dtype)
    filled = as_complex(value, part).map(lambda x: full(shape, x))
    return filled if dtype is None or is_complex(dtype) else filled.real


def _filled_like(value: Any, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _filled(value, a.shape if shape is None else shape, a.dtype if dtype is None else dtype)


def _einsum(subscripts: str, *operands: Any, **options: Any) -> Any:
    """Each complex operand is expanded in turn into its two parts."""
    at = next((at for at, x in enumerate(operands) if is_complex(x)), None)
    if at is None:
        return np.einsum(subscripts, *operands, **options)
    z = as_complex(operands[at], _part_dtype(*operands))
    real, imag = (
        as_complex(_einsum(subscripts, *operands[:at], part, *operands[at + 1 :], **options))
        for part in (z.real, z.imag)
    )
    return Complex(real.real - imag.imag, real.imag + imag.real)


def _var(z: Any, *args: Any, **options: Any) -> Any:
    return np.var(z.real, *args, **options) + np.var(z.imag, *args, **options)


_WAY_OUT = "it takes no complex numbers here; use it on their .real and .imag"
_OWN: dict[object, Callable[..., Any]] = {
    "__call__": _ufunc,
    operator.setitem: _setitem,
    np.copyto: lambda dst, src: _setitem(dst, ..., src),
    np.astype: _astype,
    **dict.fromkeys((np.asarray, np.asanyarray), functools.partial(_array, copy=False)),
    np.array: _array,
    np.ravel: _ravel,
    np.ascontiguousarray: lambda a: _ravel(a).reshape(a.shape or 1),
    np.ndarray.view: _view,
    np.real: lambda z: z.real,
    np.imag: lambda z: z.imag,
    np.angle: lambda z, deg=False: np.atan2(z.imag, z.real) * (180 / np.pi if deg else 1),
    np.iscomplexobj: lambda z: True,
    np.isrealobj: lambda z: False,
    np.shape: lambda z: z.shape,
    np.ndim: lambda z: z.ndim,
    np.size: lambda z, axis=None: np.size(z.real, axis),
    np.var: _var,
    np.std: lambda *args, **options: np.sqrt(_var(*args, **options)),
    np.linalg.norm: lambda z, *args, **options: np.linalg.norm(abs(z), *args, **options),
    np.vdot: lambda a, b: np.dot(np.conj(np.ravel(a)), np.ravel(b)),
    np.einsum: _einsum,
    np.append: lambda arr, values, axis=None: _part_by_part(
        lambda both: np.append(both[0], both[1], axis), (as_complex(arr), as_complex(values))
    ),
    np.full: lambda shape, fill_value, dtype=None: _filled(fill_value, shape, dtype),
    np.full_like: lambda a, fill_value, *args, **options: _filled_like(
        fill_value, a, *args, **options
    ),
    **dict.fromkeys((np.zeros, np.empty), functools.partial(_filled, 0)),
    **dict.fromkeys((np.zeros_like, np.empty_like), functools.partial(_filled_like, 0)),
    np.ones: functools.partial(_filled, 1),
    np.ones_like: functools.partial(_filled_like, 1),
}
_PRODUCTS = (np.dot, np.inner, np.outer, np.kron, np.tensordot)
_LINEAR = (
    np.reshape, np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.squeeze,
    np.expand_dims, np.broadcast_to, np.copy, np.flip, np.roll, np.repeat, np.tile, np.take,
    np.take_along_axis, np.diag, np.diagonal, np.tril, np.triu, np.trace, np.sum, np.mean,
    np.cumsum, np.diff, np.concatenate, np.stack, np.hstack, np.vstack, np.split, np.array_split,
    np.dstack, np.column_stack, np.flipud, np.fliplr, np.rot90, np.hsplit, np.vsplit, np.pad,
    np.fft.fftshift, np.fft.ifftshift,
)  # fmt: skip
"""These act on each part of their first argument alone, unless they get one of `_NOT_LINEAR`."""
_NOT_LINEAR = ("out", "dtype", "initial", "prepend", "append", "constant_values")
_MOST_POSITIONAL: dict[object, int] = {np.sum: 2, np.mean: 2, np.cumsum: 2, np.diff: 3, np.trace: 4}
"""A further positional argument would be one of those."""


def _part_by_part(function: Callable[[Any], Any], data: Any) -> Any:
    dtype = _part_dtype(*leaves(data))
    data = map_leaves(lambda x: as_complex(x, dtype), data)
    real, imag = (function(map_leaves(operator.attrgetter(x), data)) for x in ("real", "imag"))
    imaginary = iter(leaves(imag))
    return map_leaves(lambda part: Complex(part, next(imaginary)), real)


@implements(complex)
def _call(key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a call of which an operand, or the dtype, is complex."""
    if key in _OWN:
        return _OWN[key](*args, **kwargs)
    if key in _PRODUCTS:
        return _multiplied(lambda a, b: key(a, b, *args[2:], **kwargs), *args[:2])
    if key is np.where and len(args) == 3 and _is_real(args[0]):
        return _part_by_part(lambda choices: np.where(args[0], *choices), args[1:])
    more = [*args[_MOST_POSITIONAL.get(key, len(args)) :], *map(kwargs.get, _NOT_LINEAR)]
    is_linear = key in _LINEAR and all(x is None for x in more)
    if is_linear and args and not is_complex(leaves((args[1:], kwargs))):
        return _part_by_part(lambda part: key(part, *args[1:], **kwargs), args[0])
    raise TypeError(_WAY_OUT if key in IMPLEMENTATIONS else f"it {UNKNOWN}")

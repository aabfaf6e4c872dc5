"""What all stand-ins share: NumPy hands them every call, and they look up its implementation."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fuser.dialects.errors import TraceError
from fuser.tracing.session import current, refusal, where
from fuser.tracing.tree import leaves, map_leaves

_Function = TypeVar("_Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
"""The traced form of each NumPy function.

The methods of ufuncs, such as "reduce", are under their names, and take the ufunc first. The entry
under `complex` takes every call that has a complex operand.
"""

UNKNOWN = "cannot be traced; see fuser.ops, or compute it outside and pass the result in"
_SHAPED_BY_DATA = (
    np.nonzero, np.flatnonzero, np.argwhere, np.unique, np.extract, np.compress, np.trim_zeros,
)  # fmt: skip
_TYPED_BY_OUT = (np.sum, np.prod, np.cumsum, np.cumprod, np.nansum, np.nanprod)
"""These accumulate in the dtype of `out`. Any other function's result is just copied there."""
_LEFT_TO_NUMPY_IF_KNOWN = (np.copyto, np.linspace, np.unravel_index)
"""These can be traced, but NumPy computes them if no argument is data."""
_CONVERT = "keep it an array: convert with x.astype, and use NumPy's functions rather than math's"
NOT_NUMPY = (
    "to convert, use x.astype; to join arrays or a list of them, np.stack or np.concatenate; to "
    "index a constant, fuser.ops.take; and to get an array to assign to, np.zeros or "
    "fuser.ops.zeros"
)


class ValuesNeededError(TraceError):
    """A stand-in has reached code that needs real values."""


def implements(*keys: object) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        IMPLEMENTATIONS.update(dict.fromkeys(keys, function))
        return function

    return register


def is_complex(x: Any) -> bool:
    """Whether it is a complex number, array or dtype, or a sequence that holds one."""
    if isinstance(x, StandIn):
        return x.has_parts
    if isinstance(x, np.ndarray | np.generic):
        return bool(x.dtype.kind == "c")
    if isinstance(x, type):
        return issubclass(x, complex | np.complexfloating)
    if isinstance(x, str):
        return x.lstrip("<=") in ("complex", "complex64", "complex128", "c8", "c16")
    if isinstance(x, tuple | list):
        return any(map(is_complex, x))
    return isinstance(x, complex) or (isinstance(x, np.dtype) and x.kind == "c")


def name_of(ufunc: np.ufunc, method: str) -> str:
    """What errors call a method of a ufunc. That of another library, such as SciPy, has no `np`."""
    prefix = "np." if vars(np).get(ufunc.__name__) is ufunc else ""
    return prefix + ufunc.__name__ + ("" if method == "__call__" else f".{method}")


def call(key: object, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Traces a call of the function that is registered under `key`. Errors call it `name`."""
    args, kwargs = resolved((args, dict(kwargs)))
    has_complex = any(map(is_complex, leaves((args, kwargs))))
    if key not in IMPLEMENTATIONS and not has_complex:
        if key in _SHAPED_BY_DATA:
            raise refusal(f"{name}: the shape would depend on the data; mask with np.where instead")
        raise refusal(f"{name} {UNKNOWN}")
    row_major = all(x.is_row_major() for x in leaves(args) if isinstance(x, StandIn))
    with current().operation(name, row_major):
        if has_complex:
            return IMPLEMENTATIONS[complex](key, args, kwargs)
        return IMPLEMENTATIONS[key](*args, **kwargs)


class Deferred(np.ndarray[Any, Any]):
    """A real array, whose place a tracer may take. It handles any call that it is an operand of."""

    def traced(self) -> Any:
        """That tracer, or None."""
        raise NotImplementedError


def resolved(tree: Any) -> Any:
    """The same nest, with each `Deferred` as its tracer, or else as a plain array."""

    def resolve(x: Any) -> Any:
        if not isinstance(x, Deferred):
            return x
        return np.ndarray.view(x, np.ndarray) if (tracer := x.traced()) is None else tracer

    return map_leaves(resolve, tree)


def has_deferred(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether NumPy would ask a `Deferred` about this call of a ufunc.

    It never asks one that lies inside a tuple or a list, as the indices of `ufunc.at` may.
    """
    operands = (*args, *kwargs.get("out", ()), kwargs.get("where"))
    return any(isinstance(x, Deferred) for x in operands)


class StandIn:
    """An array or a number whose value is known only when the program runs.

    One that depends only on sizes and scalar arguments has a `pin`, which gives its value in this
    call and records that the program requires it. Any other is *data*.
    """

    pin: Callable[[], Any] | None = None
    has_parts = False
    """Whether it is complex."""
    goes_first = False
    """Whether it handles a ufunc in which it meets a plain tracer."""

    def is_row_major(self) -> bool:
        """Whether it leaves NumPy no reason to give a result another layout than row-major."""
        return True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = name_of(ufunc, method)
        if any(type(x) is complex for x in args) and _are_known(args):
            return getattr(ufunc, method)(*_known(args), **kwargs)
        goes_second = any(isinstance(x, StandIn) and x.goes_first for x in leaves((args, kwargs)))
        if goes_second or has_deferred(args, kwargs):
            return NotImplemented  # NumPy then asks that operand.
        if any(type(x) is np.ndarray for x in kwargs.get("out", ())) and _are_known(args):
            return getattr(ufunc, method)(*_known(args), **kwargs)
        result = call(method, name, (ufunc, *args), kwargs)
        if isinstance(result, StandIn) and not kwargs:
            result.pin = _pin_of(getattr(ufunc, method), args)
        return result

    def __array_function__(
        self, function: Any, types: Iterable[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np")
        if any(issubclass(t, Deferred) for t in types):
            return NotImplemented
        is_numpys = function not in IMPLEMENTATIONS or function in _LEFT_TO_NUMPY_IF_KNOWN
        if is_numpys and _are_known((args, kwargs)):
            return function(*_known(args), **_known(kwargs))
        args, kwargs = out_by_name(function, args, kwargs)
        if kwargs.get("out") is None:
            return call(function, name, args, {k: v for k, v in kwargs.items() if k != "out"})
        if function in _TYPED_BY_OUT:
            return call(function, name, args, kwargs)
        result = self.__array_function__(function, types, args, {**kwargs, "out": None})
        call(np.copyto, name, (kwargs["out"], result), {})
        return kwargs["out"]

    def known(self, user: str = "", way_out: str = _CONVERT) -> Any:
        """Its value in this call. If that is data, the error says that `user` needed it."""
        if self.pin is None:
            message = f"{user} needs an array's values, which a trace does not know; {way_out}"
            raise ValuesNeededError(message, where())
        return self.pin()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.known("making or using a NumPy array", NOT_NUMPY), dtype)

    def __bool__(self) -> bool:
        way_out = "use np.where for `if`, & and | for `and` and `or`, and np.maximum for max()"
        return bool(self.known("a branch or bool()", way_out))

    def __int__(self) -> int:
        return int(self.known("int()"))

    def __index__(self) -> int:
        way_out = "pass a Python int, or index with an array, as in x[start + np.arange(n)]"
        return operator.index(self.known("a size, a slice bound or a Python index", way_out))

    def __float__(self) -> float:
        return float(self.known("float()"))

    def __hash__(self) -> int:
        return hash(self.known("a key of a dict or a set", "look values up with fuser.ops.take"))

    def __format__(self, specification: str) -> str:
        return format(self.known(), specification) if self.pin else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.known("round()"), digits)

    def operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        """What a Python operator gives."""
        return ufunc(*operands)

    def update(self, python: Callable[..., Any], ufunc: np.ufunc, other: Any) -> Any:
        """What an augmented assignment gives."""
        return self.operate(python, ufunc, self, other)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


def out_by_name(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The same arguments, with `out` and all that follow it passed as keywords."""
    names = _from_out_on(function, len(args)) if len(args) > 2 else []
    kept = len(args) - len(names)
    return args[:kept], {**kwargs, **dict(zip(names, args[kept:], strict=True))}


@functools.cache
def _from_out_on(function: Callable[..., Any], count: int) -> list[str]:
    """Of the first `count` parameters, `out` and those after it."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    return names[names.index("out") :] if "out" in names and len(names) == count else []


def _are_known(tree: Any) -> bool:
    return all(x.pin for x in leaves(tree) if isinstance(x, StandIn))


def _known(tree: Any) -> Any:
    return map_leaves(lambda x: x.known() if isinstance(x, StandIn) else x, tree)


def _pin_of(function: Callable[..., Any], operands: Sequence[Any]) -> Callable[[], Any] | None:
    """The `pin` of a call's result, if all of its operands are scalars and none is data."""
    if not all(x.pin if isinstance(x, StandIn) else np.ndim(x) == 0 for x in operands):
        return None
    return lambda: function(*_known(operands))


def _define_operator(name: str, ufunc: np.ufunc, has_variants: bool) -> None:
    python = getattr(operator, f"__{name}__")
    setattr(StandIn, f"__{name}__", lambda self, *rest: self.operate(python, ufunc, self, *rest))
    if has_variants:
        setattr(StandIn, f"__r{name}__", lambda self, x: self.operate(python, ufunc, x, self))
        setattr(StandIn, f"__i{name}__", lambda self, x: self.update(python, ufunc, x))


_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "mod": np.mod,
    "floordiv": np.floor_divide, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_OTHERS: dict[str, np.ufunc] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute,
    "invert": np.invert,
}  # fmt: skip
for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    _define_operator(_name, _ufunc, _name in _ARITHMETIC)

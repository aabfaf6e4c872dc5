"""Lets a function assign traced values to the arrays that `np.zeros` and its kin give it.

NumPy's protocols do not see these calls, so they are replaced while any trace runs. In other
threads the replacements only hand on to NumPy. In the trace they give a `Fresh` array, which is a
real one until a traced value is written into it or into one of its views. From then on, it hands
every operation to a tracer.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.tracing import creation  # noqa: F401  It registers the functions that are replaced.
from fuser.tracing.complexes import as_complex
from fuser.tracing.elementwise import constant_updated
from fuser.tracing.indexing import gives_view
from fuser.tracing.promotion import as_tracer
from fuser.tracing.session import ACTIVE, current, package_of, refusal
from fuser.tracing.stale_views import warn_of_stale_views
from fuser.tracing.stand_in import (
    IMPLEMENTATIONS,
    Deferred,
    StandIn,
    call,
    out_by_name,
    resolved,
)
from fuser.tracing.tree import leaves, map_leaves

_MAKERS = ("zeros", "ones", "empty", "full", "eye", "identity", "linspace", "arange")
_CONVERTERS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_UPDATING_FUNCTIONS = (np.copyto, np.putmask, np.put_along_axis, np.fill_diagonal)
_UPDATING_METHODS = ("__setitem__", "fill")
"""Each of these functions and methods writes into its first argument."""
CLOSED_OVER = "a closed-over array cannot take traced values; pass it as an argument"
_CHANGED = "an array whose shape was assigned to cannot take traced values; use reshape instead"


class _Memory:
    """What a new array and its views share. `obstacle` says why it cannot take traced values."""

    def __init__(self, array: NDArray[Any], obstacle: str = "") -> None:
        self.array, self.obstacle = array, obstacle
        self.tracer: Any = None
        self.users: list[weakref.ref[Fresh]] = []

    def hand_to_trace(self) -> None:
        """Makes the tracer, and sees to it that the old values cannot be read by mistake."""
        if self.obstacle:
            raise refusal(self.obstacle)
        with current().operation():
            self.tracer = _as_constant(self.array).copy("F" if np.isfortran(self.array) else "C")
        current().has_emptied_arrays = True
        for user in self.users:
            if (fresh := user()) is not None:
                _empty(fresh)
        warn_of_stale_views(self.array)
        if self.array.dtype.kind in "fc":  # A plain view, taken by C code, cannot be emptied.
            self.array[...] = np.nan


class _Missing(StandIn):
    """The one element of an emptied array. Any use of it raises."""

    def operate(self, python: Callable[..., Any], ufunc: np.ufunc, *operands: Any) -> Any:
        return self.__array__()

    def known(self, user: str = "", way_out: str = "") -> Any:
        way_out = "make the other array with np.zeros or np.array, or compute this outside"
        return super().known("code that NumPy runs on a constant array", way_out)


def _empty(fresh: Fresh) -> None:
    """Turns the array, in place, into one of objects that holds only a `_Missing`.

    NumPy's C code reads an operand's memory without asking, as in `plain[:] = fresh`. Now that
    raises, where it would have found the values from before the traced assignment.
    """
    shape = (1,) * np.ndarray.view(fresh, np.ndarray).ndim
    state: Any = 1, shape, np.dtype(object), False, [_Missing()]  # As in a pickle of such an array.
    np.ndarray.__setstate__(fresh, state)


class Fresh(Deferred):
    """An array made during a trace. A view has `_remake`, which repeats the call that gave it.

    One that NumPy's C code derived from another has no `_memory`, and stays a constant.
    """

    _memory: _Memory | None = None
    _remake: Callable[[], Any] | None = None

    def traced(self) -> Any:
        if self._memory is None or self._memory.tracer is None:
            return None
        return self._memory.tracer if self._remake is None else self._remake()

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name == "traced" or not hasattr(np.ndarray, name):
            return super().__getattribute__(name)
        if callable(getattr(np.ndarray, name)):
            return functools.partial(_method, name, self)
        return _forward(operator.attrgetter(name), (self,), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):
            getattr(self, name)[...] = value
        elif name.startswith("_") or self._memory is None:
            super().__setattr__(name, value)
        elif self._memory.tracer is not None:
            raise refusal(f"an array's .{name} cannot be assigned to once it holds traced values")
        else:
            super().__setattr__(name, value)
            if name != "flat":
                self._memory.obstacle = _CHANGED

    def __getitem__(self, key: Any) -> Any:
        return _getitem(self, key)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __buffer__(self, flags: int) -> memoryview:
        """From NumPy 2.5 on, `_empty` frees what a memoryview of this very array would point to."""
        return np.ndarray.view(self, np.ndarray).data

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        targets = args[:1] if method == "at" else kwargs.get("out", ())
        return _forward(getattr(ufunc, method), args, kwargs, targets)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = out_by_name(function, args, kwargs)
        if function is np.take and args:  # NumPy does not hand this call to traced indices.
            return _method("take", *args, **kwargs)
        targets = [kwargs.get("out")]
        if function in _UPDATING_FUNCTIONS:
            targets = [args[0] if args else kwargs.get("dst", kwargs.get("arr", kwargs.get("a")))]
        return _forward(function, args, kwargs, targets)


def _method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    def method(array: Any, /, *rest: Any, **options: Any) -> Any:
        return getattr(_to_meet(array, (rest, options)), name)(*rest, **options)

    targets = args[:1] if name in _UPDATING_METHODS else [kwargs.get("out")]
    return _forward(method, args, kwargs, targets)


def _getitem(array: Fresh, key: Any) -> Any:
    """A view at a position that is data stays tied to its array, so the trace takes that over."""
    if not has_data(key) or not gives_view(array, key) or array.traced() is not None:
        return _method("__getitem__", array, key)
    if array._memory is None or array._memory.obstacle:
        row = _method("__getitem__", array, key)
        return np.broadcast_to(row, row.shape)  # It is read-only, as the array takes no updates.
    return _forward(operator.getitem, (array, key), {}, [array])


def _define_special_method(name: str) -> None:
    setattr(Fresh, name, lambda *args: _method(name, *args))


for _name in [
    "setitem", "len", "contains", "bool", "int", "float", "complex", "index", "str", "repr",
    "format", "copy", "reduce_ex",
]:  # fmt: skip
    _define_special_method(f"__{_name}__")


def as_fresh(array: NDArray[Any], obstacle: str = "") -> Fresh:
    """The same array, as one that may take traced values unless there is an `obstacle`."""
    return _user_of(_Memory(array, obstacle), array, None)


def _user_of(memory: _Memory, array: NDArray[Any], remake: Callable[[], Any] | None) -> Fresh:
    fresh = array.view(Fresh)
    fresh._memory, fresh._remake = memory, remake
    memory.users.append(weakref.ref(fresh))
    return fresh


def _as_constant(array: NDArray[Any]) -> Any:
    return as_complex(array) if array.dtype.kind == "c" else as_tracer(array)


def _to_meet(array: Any, operands: Any) -> Any:
    """The array as a tracer if any operand is data, since its own methods would ask for values."""
    if type(array) is not np.ndarray or not has_data(operands):
        return array
    with current().operation():
        return _as_constant(array)


def has_data(tree: Any) -> bool:
    """Whether it holds a stand-in whose value is unknown while tracing."""
    return any(isinstance(x, StandIn) and x.pin is None for x in leaves(resolved(tree)))


def _forward(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    targets: Sequence[Any] = (),
) -> Any:
    """Calls `function` on the tracers or plain arrays that the `Fresh` arguments stand for.

    It writes into the `targets`, so the trace takes those over if any argument is data.
    """
    args, kwargs = map_leaves(lambda x: x, (args, kwargs))  # `remake` outlives the caller's lists.
    for target in targets if has_data((args, kwargs)) else ():
        if isinstance(target, Fresh) and target.traced() is None:
            if target._memory is None:
                raise constant_updated()
            target._memory.hand_to_trace()
    given, options = resolved((args, kwargs))
    result = function(*given, **options)
    pairs = list(zip(leaves((args, kwargs)), leaves((given, options)), strict=True))

    def adopt(position: int, x: Any) -> Any:
        def remake() -> Any:
            return leaves(function(*resolved(args), **resolved(kwargs)))[position]

        return _adopted(x, pairs, remake)

    if not any(isinstance(x, np.ndarray) for x in leaves(result)):
        return result  # It may be a nest that cannot be rebuilt.
    parts = (adopt(*part) for part in enumerate(leaves(result)))
    return map_leaves(lambda _: next(parts), result)


def _adopted(result: Any, operands: Sequence[tuple[Any, Any]], remake: Callable[[], Any]) -> Any:
    """What the user gets for a result. `operands` pairs each argument with what NumPy was given."""
    if not isinstance(result, np.ndarray):
        return result
    for operand, given in operands:
        if result is given:
            return operand
    if type(result) is not np.ndarray or ACTIVE.get() is None:
        return result
    for operand, given in operands:
        if isinstance(given, np.ndarray) and np.may_share_memory(result, given):
            is_ours = isinstance(operand, Fresh) and operand._memory is not None
            return _user_of(operand._memory, result, remake) if is_ours else result
    return as_fresh(result)


def _replacement(name: str) -> Callable[..., Any]:
    original = getattr(np, name)

    def convert(*args: Any, **kwargs: Any) -> Any:
        if has_data((args, kwargs)):
            return call(original, f"np.{name}", args, kwargs)
        return original(*args, **kwargs)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        caller = package_of(sys._getframe(1))
        if ACTIVE.get() is None or caller in ("fuser", "numpy", "xdsl") or "like" in kwargs:
            return original(*args, **kwargs)
        if name in _CONVERTERS and args and _lends_memory(args[0]):
            return original(*args, **kwargs)
        return _forward(convert, args, kwargs)

    if original in IMPLEMENTATIONS:  # For `like=`, NumPy looks the function up by its name.
        IMPLEMENTATIONS[replacement] = IMPLEMENTATIONS[original]
    return replacement


def _lends_memory(x: Any) -> bool:
    """Whether converting it may give a view of some other object's memory, such as a tensor's."""
    return not isinstance(x, np.ndarray | np.generic | StandIn | list | tuple | range | int | float)


class _Replacing:
    """While any thread is inside `with replacing():`, NumPy's module holds the replacements."""

    def __init__(self) -> None:
        self._originals = {name: getattr(np, name) for name in (*_MAKERS, *_CONVERTERS)}
        self._replacements = {name: _replacement(name) for name in self._originals}
        self._traces, self._lock = 0, threading.Lock()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def replacement_of(self, x: Any) -> Any:
        """What stands for `x` in a trace, if it is one of the functions that are replaced."""
        return next((self._replacements[n] for n, f in self._originals.items() if f is x), x)

    def _count(self, change: int) -> None:
        with self._lock:
            self._traces += change
            vars(np).update(self._replacements if self._traces else self._originals)


replacing = _Replacing()

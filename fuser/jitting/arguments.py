"""The arguments of one call: the key that finds a ready launch, and what each of them is."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fuser.dialects.dtypes import BY_NUMPY, F64
from fuser.dialects.errors import ArgumentError
from fuser.dialects.types import Array
from fuser.runtime.libraries import Staged, library_of, view_of
from fuser.runtime.memo import Memo
from fuser.runtime.program import common_device
from fuser.runtime.view import View
from fuser.tracing import Spec, leaves, map_leaves
from fuser.tracing.complexes import Parts
from fuser.tracing.stand_in import StandIn

KEYS: Memo[Callable[[Any], object]] = Memo(1024)
"""By an argument's type, the function that gives its key. That of a number is just its type."""
NO_GRADIENT = (
    "a tensor requires a gradient, but autograd does not see through fuser.jit; pass x.detach(), "
    'call it under torch.no_grad(), or train with torch.compile(backend="fuser")'
)


def key_of(value: Any) -> object:
    """What a launch depends on: an array's layout, a number's type, or a constant itself."""
    return (KEYS.get(type(value)) or KEYS.put(type(value), _key_function(value)))(value)


def _key_function(value: Any) -> Callable[[Any], object]:
    if (library := library_of(value)) is not None:
        return library.key
    if type(value) is int or _number(value) or isinstance(value, StandIn):
        return type
    if isinstance(value, tuple | list):
        return lambda items: (type(items), *map(key_of, items))
    if isinstance(value, dict):
        return lambda items: (dict, *items, *map(key_of, items.values()))
    return lambda constant: (type(constant), constant)


def _number(value: Any) -> Spec | None:
    """What stands for a Python float or a NumPy scalar, which is a run-time value."""
    if isinstance(value, np.generic):
        dtype = BY_NUMPY.get(value.dtype)
        return Spec(Array.of([], dtype, memory="value")) if dtype else None
    if isinstance(value, float) and not isinstance(value, enum.Enum):
        return Spec(Array.of([], F64, memory="value"), weak=True)
    return None


class Arguments:
    """The `leaves` of the nests of tuples, lists and dicts that were passed, by their position.

    Each is one of `views`, `numbers` or `integers`, or else a constant. Calls of one `family` have
    the same nests, constants, dtypes and ranks. The arrays lie on `gpu`, or else on the host.
    """

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._nest = args, kwargs = as_parts((args, kwargs)) or (args, kwargs)
        self.leaves = leaves(self._nest)
        self.is_flat = not any(
            isinstance(x, tuple | list | dict) for x in (*args, *kwargs.values())
        )
        self.views: dict[int, View] = {}
        self.numbers: dict[int, Spec] = {}
        self.integers: dict[int, int] = {}
        for i, leaf in enumerate(self.leaves):
            if library_of(leaf) is not None:
                self.views[i] = view_of(leaf)
            elif type(leaf) is int:
                self.integers[i] = leaf
            elif number := _number(leaf):
                self.numbers[i] = number
            elif not _can_be_constant(leaf):
                raise ArgumentError(
                    f"a {type(leaf).__name__} cannot be an argument: pass arrays of torch, CuPy, "
                    "JAX or NumPy, numbers, hashable constants, and tuples, lists or dicts of those"
                )
        if any(view.device is not None for view in self.views.values()):
            for i, view in list(self.views.items()):
                if view.device is None and not view.shape:
                    self.numbers[i] = Spec(Array.of([], self.views.pop(i).dtype, memory="value"))
        self.gpu = common_device(list(self.views.values()))
        kinds = {i: Spec(Array.of([1] * len(v.shape), v.dtype)) for i, v in self.views.items()}
        self.family = (self.gpu, key_of(self.replaced(kinds | self.numbers)))

    def replaced(self, changes: Mapping[int, Any]) -> Any:
        """The pair of `args` and `kwargs`, with the leaves at these positions changed."""
        new = (changes.get(i, leaf) for i, leaf in enumerate(self.leaves))
        return map_leaves(lambda _: next(new), self._nest)


def as_parts(nest: Any) -> Any:
    """The nest with each complex array as `Parts`; or None if it holds no complex array."""
    found: dict[int, Parts] = {}  # An array that is passed twice stays one array.

    def change(x: Any) -> Any:
        library = None if isinstance(x, Staged) else library_of(x)
        if library is None or (parts := library.parts(x)) is None:
            return x
        return found.setdefault(id(x), Parts(parts, library.is_conjugated(x)))

    changed = map_leaves(change, nest)
    return changed if found else None


def _can_be_constant(value: Any) -> bool:
    """An array of another library cannot, even if it is hashable: its values would be frozen."""
    try:
        hash(value)
    except TypeError:
        return False
    return not any(hasattr(value, name) for name in ("__dlpack__", "__cuda_array_interface__"))


def aliases(
    values: Sequence[Any], arrays: Sequence[int], written: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    """For each array that is updated and passed again: that position, and its first one."""
    if len({id(values[i]) for i in arrays}) == len(arrays):
        return ()
    updated, first = {id(values[i]) for i in written}, dict[int, int]()
    pairs = [(i, first.setdefault(id(values[i]), i)) for i in arrays if id(values[i]) in updated]
    return tuple((i, earlier) for i, earlier in pairs if i != earlier)

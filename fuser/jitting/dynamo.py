"""A jitted function that is called inside `torch.compile` becomes one op of PyTorch's graph.

Dynamo traces `call` in place of `Jitted.__call__`. The shapes of the op's results come from tracing
the function, so the graph is specialised to the sizes and numbers of the call.
"""

from __future__ import annotations

import ctypes
import hashlib
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fuser.dialects.dtypes import DTYPES
from fuser.dialects.tensor.host import entry_point
from fuser.dialects.types import Array, array_of
from fuser.jitting.arguments import NO_GRADIENT, as_parts
from fuser.runtime.libraries import facts_of
from fuser.runtime.libraries.torch import FROM_TORCH, TO_TORCH
from fuser.runtime.view import View
from fuser.tracing import Spec, Traced, leaves, map_leaves, trace

_OBJECT = "fuser object "
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))
_SCALAR_TYPES = [
    (kind, _OBJECT + str(id(kind)))
    for kind in (dtype.numpy.type for dtype in DTYPES)
    if kind.__module__ == "numpy"
]
_calls: dict[str, tuple[Callable[..., list[Any]], list[View]]] = {}
"""By the op's first argument: what it runs, and the layouts of its results."""
_numbers: dict[str, int] = {}
"""The number of each nest in `_nests`, by its text."""
_nests = types.ModuleType("nests")
"""What calls return, with a `_Place` for each tensor. Dynamo guards each attribute by itself."""


@dataclass(frozen=True)
class _Place:
    """Stands in a nest for the tensor at this position of a list."""

    position: int


def call(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A graph's op returns only tensors, so the nest around them travels as a constant."""
    *tensors, number = _in_graph(id(jitted), _by_identity(args), _by_identity(kwargs))
    return _filled(getattr(_nests, f"nest{number.shape[0]}"), tensors)


def _filled(nest: Any, tensors: Sequence[Any]) -> Any:
    if isinstance(nest, _Place):
        return tensors[nest.position]
    if isinstance(nest, dict):
        return {name: _filled(x, tensors) for name, x in nest.items()}
    if isinstance(nest, tuple | list):
        items = [_filled(x, tensors) for x in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return nest


def _by_identity(x: Any) -> Any:
    """A graph cannot hold any object, but Dynamo guards one whose `id` is taken."""
    if isinstance(x, tuple | list):
        return [_by_identity(y) for y in x] if isinstance(x, list) else (*map(_by_identity, x),)
    if isinstance(x, dict):
        return {name: _by_identity(y) for name, y in x.items()}
    if isinstance(x, (*_PLAIN, torch.dtype)):
        return x
    for kind, name in _SCALAR_TYPES:  # Dynamo 2.11 cannot take the `id` of these.
        if x is kind:
            return name
    return _OBJECT + str(id(x))


def _restored(x: Any) -> Any:
    """Undoes `_by_identity`. The object is alive, since the call that Dynamo traces holds it."""
    if isinstance(x, str) and x.startswith(_OBJECT):
        return ctypes.cast(int(x.removeprefix(_OBJECT)), ctypes.py_object).value
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(x)](x) if type(x) in kinds else x


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(identity: int, args: Any, kwargs: Any) -> tuple[torch.Tensor, ...]:
    """The tensors that the call returns, and an empty one whose length numbers their nest."""
    tensors: list[torch.Tensor] = []

    def place(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        tensors.append(x)
        return _Place(len(tensors) - 1)

    nest = map_leaves(place, _run(identity, args, kwargs))
    number = _numbers.setdefault(repr(nest), len(_numbers))
    vars(_nests).setdefault(f"nest{number}", nest)
    return (*tensors, torch.empty(number, 0, device="cpu"))


def _run(identity: int, args: Any, kwargs: Any) -> Any:
    jitted = _restored(f"{_OBJECT}{identity}")
    nest = map_leaves(_restored, _mutable((args, kwargs)))
    if not any(isinstance(x, FakeTensor | FunctionalTensor) for x in leaves(nest)):
        return jitted(*nest[0], **nest[1])
    nest = as_parts(nest) or nest  # The op takes and gives complex tensors as pairs of reals.
    tensors = list({id(x): x for x in leaves(nest) if isinstance(x, torch.Tensor)}.values())
    if any(x.requires_grad for x in tensors) and torch.is_grad_enabled():
        jitted._warn("gradient", NO_GRADIENT, "")
    places, arrays = {id(x): _Place(i) for i, x in enumerate(tensors)}, [*map(_type_of, tensors)]
    template = map_leaves(lambda x: places.get(id(x), x), nest)
    traced, operands = _trace(jitted, template, arrays)
    written = [operands[i] for i in traced.written]
    name = _register(jitted, template, arrays, traced, written)
    made = torch.ops.fuser.call(name, [x.detach() for x in tensors])
    count = len(made) - len(written)
    with torch.no_grad():
        for i, new in zip(written, made[count:], strict=True):
            tensors[i].copy_(new)
    return traced.rebuild(made[:count], [tensors[i] for i in operands], (), torch.view_as_complex)


def _mutable(x: Any) -> Any:
    """The same nest in plain lists and dicts. A graph holds immutable subclasses of them."""
    if isinstance(x, dict):
        return {name: _mutable(y) for name, y in x.items()}
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else tuple)(map(_mutable, x))
    return x


def _type_of(x: torch.Tensor) -> Array:
    return Array.of([*map(int, x.shape)], FROM_TORCH[x.dtype], [*map(int, x.stride())])


def _trace(jitted: Any, template: Any, given: Sequence[Array]) -> tuple[Traced, list[int]]:
    """The trace, and for each of its arguments the position among the distinct tensors."""
    operands = [x.position for x in leaves(template) if isinstance(x, _Place)]
    order = iter(range(len(operands)))

    def plain(x: Any) -> Any:
        if not isinstance(x, _Place):
            return x
        first = operands.index(x.position)
        return Spec(given[x.position], same_as=first if first < next(order) else None)

    with torch.utils._python_dispatch._disable_current_modes():
        args, kwargs = map_leaves(plain, template)
        return trace(jitted._fn, args, kwargs, facts_of), operands


def _register(
    jitted: Any, template: Any, given: Sequence[Array], traced: Traced, written: Sequence[int]
) -> str:
    """The op returns the function's arrays, and then the new values of the `written` tensors."""
    returned = entry_point(traced.module).terminator.values
    marks = [object() for _ in returned]
    places = leaves(traced.rebuild(marks, [None] * len(leaves(template)), (), lambda x: x))
    positions = [next(i for i, x in enumerate(places) if x is mark) for mark in marks]
    arrays = [*map(array_of, returned), *(given[i] for i in written)]
    layouts = [View.of_type(Array.of(array.shape, array.dtype), {}) for array in arrays]

    def run(tensors: list[Any]) -> list[Any]:
        own = [x.clone() if i in written else x for i, x in enumerate(tensors)]
        args, kwargs = map_leaves(lambda x: own[x.position] if type(x) is _Place else x, template)
        results = leaves(jitted(*args, **kwargs))
        made = [results[i] for i in positions]
        made = [torch.view_as_real(x) if x.is_complex() else x for x in made]
        return [*made, *(own[i].contiguous() for i in written)]

    name = hashlib.sha256(repr((id(jitted), template, given, layouts)).encode()).hexdigest()[:16]
    _calls[name] = run, layouts
    return name


@torch.library.custom_op("fuser::call", mutates_args=(), schema="(str a, Tensor[] b) -> Tensor[]")  # type: ignore[untyped-decorator]
def _op(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return _calls[name][0](tensors)


@_op.register_fake  # type: ignore[untyped-decorator]
def _results(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    device = next((x.device for x in tensors if x.is_cuda), tensors[0].device)
    return [torch.empty(x.shape, dtype=TO_TORCH[x.dtype], device=device) for x in _calls[name][1]]

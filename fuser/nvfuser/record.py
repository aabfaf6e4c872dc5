"""The record of a definition: its values, and the statements that make them.

A value knows only its dtype and rank. These come from tracing its op on tensors of one element,
which finds most mistakes at once. Sizes are checked when the record is replayed on real inputs.
"""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fuser.dialects.dtypes import BOOL, F64, I64, DType
from fuser.dialects.errors import TraceError
from fuser.dialects.op import location
from fuser.dialects.types import Array
from fuser.nvfuser import complexes, pointwise, tensors
from fuser.nvfuser.complexes import Pair
from fuser.nvfuser.dtypes import PARTS, DataType, dtype_of
from fuser.nvfuser.errors import DefinitionError, OperandTypeError
from fuser.tracing import leaves, map_leaves
from fuser.tracing.session import Session, current, where
from fuser.tracing.tracer import Tracer

OPS = pointwise.OPS | tensors.OPS
_SIGNATURES = {name: inspect.signature(function) for name, function in OPS.items()}
_TENSOR_PARAMETERS = ("arg", "arg1", "arg2", "input", "weight")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, or a scalar if `rank` is None. An output with an `order` gets those strides."""

    record: Record
    number: int
    element: DType
    rank: int | None
    constant: Any = None
    order: Sequence[int] = ()
    is_complex: bool = False
    """Then `element` is the type of each part."""

    def __repr__(self) -> str:
        return f"{'c' if self.rank is None else 'tv'}{self.number}"

    @property
    def ndim(self) -> int:
        return self.rank or 0

    def dtype(self) -> DataType:
        if self.is_complex:
            return next(dtype for dtype, part in PARTS.items() if part is self.element)
        return DataType(self.element)

    def size(self, dim: int) -> Any:
        return self.record.apply("size", self, dim)

    def shape(self) -> Any:
        return self.record.apply("shape", self)

    def is_tensor(self) -> bool:
        return self.rank is not None

    def is_scalar(self) -> bool:
        return self.rank is None


@dataclass(frozen=True)
class Statement:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    where: str

    def run(self, operand: Any, seed: Any, position: int) -> Any:
        """Traces the op. A random one with no seed draws stream `position` of `seed`."""
        args, kwargs = map_leaves(operand, (self.args, dict(self.kwargs)))
        if self.needs_seed:
            kwargs |= {"rng_seed": seed, "rng_offset": position}
        with traced_at(self.name, self.where):
            if any(map(complexes.is_complex, leaves((args, kwargs)))):
                return complexes.apply(self.name, *args, **kwargs)
            return OPS[self.name](*args, **kwargs)

    @property
    def needs_seed(self) -> bool:
        draws = "rng_seed" in _SIGNATURES[self.name].parameters
        return draws and self.kwargs.get("rng_seed") is None


@contextlib.contextmanager
def traced_at(name: str, line: str) -> Iterator[None]:
    """Gives ops and errors the line of the definition, whatever is running now."""
    file, _, number = line.rpartition(":")
    try:
        with current().operation(name):
            current().builder.location = location(file, int(number))
            yield
    except TraceError as error:
        kind = OperandTypeError if isinstance(error.__context__, TypeError) else DefinitionError
        raise kind(error.message, line) from None


def number(value: Any, dtype: DType) -> Any:
    """What a scalar is in a trace: a Python number if its dtype is Python's, else NumPy's."""
    rounded = dtype.round(value)
    return rounded if dtype in (F64, I64, BOOL) else dtype.numpy.type(rounded)


def spell(x: Any) -> str:
    """Python source for an argument."""
    if isinstance(x, tuple | list):
        return f"[{', '.join(map(spell, x))}]"
    if isinstance(x, complex):
        return f"complex({spell(x.real)}, {spell(x.imag)})"
    return f'float("{x}")' if isinstance(x, float) and not math.isfinite(x) else repr(x)


@dataclass
class Record:
    """`lines` are the source of the definition so far."""

    is_open: bool = False
    count: int = 0
    statements: list[Statement] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def check(self, holds: object, message: str) -> None:
        if not holds:
            raise DefinitionError(message, where())

    def value(self, element: DType, rank: int | None, **details: Any) -> Value:
        self.count += 1
        return Value(self, self.count - 1, element, rank, **details)

    def write(self, results: Any, method: str, *args: Any, **kwargs: Any) -> None:
        """Adds the line that assigns `fd.method(...)` to `results`, unless those are None."""
        self.check(self.is_open, f"fd.{method} belongs inside `with FusionDefinition() as fd:`")
        for leaf in leaves((args, kwargs)):
            ours = not isinstance(leaf, Value) or leaf.record is self
            self.check(ours, f"{method}: {leaf} belongs to another definition")
        listed = [*map(spell, args), *(f"{name}={spell(x)}" for name, x in kwargs.items())]
        target = "" if results is None else f"{spell(results)} = "
        self.lines.append(f"{target}fd.{method}({', '.join(listed)})")

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Records an op, and gives its values."""
        args, kwargs = map_leaves(self._literal, (args, kwargs))
        try:
            bound = _SIGNATURES[name].bind(*args, **kwargs)
        except TypeError as error:
            raise DefinitionError(f"{name}: {error}", where()) from None
        self._check_literals(name, bound.arguments)
        is_scalar = name in ("size", "shape") or (
            name in pointwise.OPS
            and not any(isinstance(x, Value) and x.is_tensor() for x in leaves((args, kwargs)))
        )
        order = bound.arguments.get("stride_order", ())

        def value_like(x: Any) -> Value:
            real, is_pair = (x.re, True) if isinstance(x, Pair) else (x, False)
            rank = None if is_scalar else real.ndim
            return self.value(dtype_of(real), rank, order=order, is_complex=is_pair)

        results = map_leaves(value_like, _probe(name, bound))
        self.write(results, f"ops.{name}", *args, **kwargs)
        self.statements.append(Statement(name, args, kwargs, results, where()))
        return results

    def _literal(self, leaf: Any) -> Any:
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        leaf = list(leaf) if isinstance(leaf, range) else leaf
        known = isinstance(leaf, Value | DataType | bool | int | float | complex | list | None)
        self.check(known, f"an op takes values of the definition and numbers, not {type(leaf)}")
        return leaf

    def _check_literals(self, name: str, given: Mapping[str, Any]) -> None:
        """What the probe cannot see, since it gives every size and scalar the value 1."""
        for parameter in _TENSOR_PARAMETERS if name in tensors.OPS else ():
            if parameter in given:
                is_tensor = isinstance(given[parameter], Value) and given[parameter].is_tensor()
                self.check(is_tensor, f"{name}: `{parameter}` must be a tensor")
        both = (given.get("rng_seed") is None) == (given.get("rng_offset") is None)
        self.check(both, f"{name}: rng_seed and rng_offset go together")
        for parameter in {"shape", "new_shape", "start_indices", "end_indices"} & given.keys():
            is_list = isinstance(given[parameter], tuple | list)
            self.check(is_list, f"{name}: `{parameter}` must be a list")
        for start, end in zip(
            given.get("start_indices", ()), given.get("end_indices", ()), strict=False
        ):
            self.check(
                type(start) is not int or start >= 0, f"{name}: the start {start} is negative"
            )
            ordered = type(start) is not int or type(end) is not int or start <= end
            self.check(ordered, f"{name}: the end {end} is before the start {start}")


def _probe(name: str, bound: inspect.BoundArguments) -> Any:
    """Traces an op alone, on operands in which every size is 1."""

    def sample(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf
        if leaf.is_complex:
            part = sample(replace(leaf, is_complex=False))
            return Pair(part, part)
        if leaf.rank is None:
            return number(1, leaf.element)
        argument = current().builder.argument(Array.of([1] * leaf.rank, leaf.element))
        return Tracer(argument)

    if name == "reshape":
        bound.arguments["new_shape"] = [1] * len(bound.arguments["new_shape"])
    elif name == "topk":
        bound.arguments["k"] = min(k, 1) if type(k := bound.arguments["k"]) is int else k
    elif name == "sdpfa_fwd" and isinstance(bound.arguments.get("dropout_p"), Value):
        bound.arguments["dropout_p"] = 0
    elif name == "select" and type(index := bound.arguments["index"]) in (int, Value):
        is_index = type(index) is int or (index.is_scalar() and index.element.kind == "i")
        bound.arguments["index"] = 0 if is_index else index
    with Session(None):
        return Statement(name, bound.args, bound.kwargs, None, where()).run(sample, 0, 0)

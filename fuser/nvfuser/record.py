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
import torch

from fuser.dialects.dtypes import BOOL, F64, I64, DType
from fuser.dialects.errors import TraceError
from fuser.dialects.op import location
from fuser.dialects.types import Array
from fuser.nvfuser import complexes, pointwise, products, tensors  # noqa: F401
from fuser.nvfuser.dtypes import PARTS, DataType, dtype_of
from fuser.nvfuser.errors import DefinitionError, OperandTypeError
from fuser.nvfuser.scheduling import Plan, Schedulable
from fuser.tracing import leaves, map_leaves
from fuser.tracing.pairs import Pair
from fuser.tracing.session import Session, current, where
from fuser.tracing.tracer import Tracer

OPS = pointwise.OPS | tensors.OPS
"""All of `fd.ops`. Importing `products` has added its ops to those of `tensors`."""
_SIGNATURES = {name: inspect.signature(function) for name, function in OPS.items()}
_SIZE_PARAMETERS = (
    "shape", "new_shape", "start_indices", "end_indices", "pad_widths", "length", "k",
)  # fmt: skip
_TENSOR_PARAMETERS = (
    "arg", "arg1", "arg2", "input", "weight", "mat1", "mat2", "offsets", "scale1", "scale2",
    "query", "key", "grad_output", "output", "logsumexp",
)  # fmt: skip

_HINTS = {
    torch.Tensor: "; make it an input with fd.from_pytorch, and pass the tensor to execute",
    torch.dtype: "; use a DataType, such as the one that torch_dtype_to_nvfuser_dtype gives",
}


@dataclass(frozen=True, eq=False)
class Value(Schedulable):
    """A tensor, or a scalar if `rank` is None."""

    record: Record
    number: int
    element: DType
    rank: int | None
    constant: Any = None
    order: Sequence[int] = ()
    """The stride order that it has if it is an output. By default that is row-major."""
    input_order: Sequence[int] = ()
    """The stride order with which it was defined, if it is an input."""
    is_complex: bool = False
    """If so, `element` is the type of each of its two parts."""
    reduced: tuple[bool, ...] = ()
    """For the result of a reduction: whether it reduces each axis of its operand."""

    def __repr__(self) -> str:
        return f"{'c' if self.rank is None else 'tv'}{self.number}"

    @property
    def plan(self) -> Plan:
        return self.record.plan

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
    """One call of `fd.ops`, with the file and line of the call in `where`."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Any
    where: str

    def run(self, operand: Any, seed: Any, position: int, may_reduce: bool = True) -> Any:
        """Traces the op, on what `operand` gives for each value.

        A random op with no seed of its own draws stream `position` of `seed`. Where the fusion
        reduces nothing, and so has no softmax to recognise, `exp` is CUDA's more precise one.
        """
        args, kwargs = map_leaves(
            lambda x: operand(x) if isinstance(x, Value) else x, (self.args, dict(self.kwargs))
        )
        if self.needs_seed:
            kwargs |= {"rng_seed": seed, "rng_offset": position}
        with traced_at(self.name, self.where):
            if any(map(complexes.is_complex, leaves((args, kwargs)))):
                bound = _SIGNATURES[self.name].bind(*args, **kwargs)
                return complexes.apply(self.name, *bound.args, **bound.kwargs)
            if self.name == "exp" and not may_reduce:
                return pointwise.precise_exp(*args, **kwargs)
            return OPS[self.name](*args, **kwargs)

    @property
    def reads(self) -> list[Value]:
        return _values_in((self.args, dict(self.kwargs)))

    @property
    def sizes(self) -> list[Value]:
        """The scalars that it uses as sizes or bounds."""
        given = _SIGNATURES[self.name].bind(*self.args, **self.kwargs).arguments
        return _values_in([given.get(parameter) for parameter in _SIZE_PARAMETERS])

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
    if isinstance(x, float) and not math.isfinite(x):
        return f'float("{x}")'
    return f"{x:#.6g}" if isinstance(x, float) and float(f"{x:#.6g}") == x else repr(x)


@dataclass(frozen=True)
class Line:
    """The source of a call, with the values that it `makes` and `reads`."""

    text: str
    makes: Sequence[Value]
    reads: Sequence[Value]


@dataclass
class Record:
    """What a definition has been told. `lines` are its source, and `plan` its schedule."""

    is_open: bool = False
    values: list[Value] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    plan: Plan = field(default_factory=Plan)

    def check(self, holds: object, message: str) -> None:
        if not holds:
            raise DefinitionError(message, where())

    def value(self, element: DType, rank: int | None, **details: Any) -> Value:
        number = sum((other.rank is None) == (rank is None) for other in self.values)
        self.values.append(Value(self, number, element, rank, **details))
        return self.values[-1]

    def write(self, results: Any, method: str, *args: Any, **kwargs: Any) -> None:
        """Adds the line that assigns `fd.method(...)` to `results`, unless those are None."""
        self.check(self.is_open, f"fd.{method} belongs inside `with FusionDefinition() as fd:`")
        for leaf in leaves((args, kwargs)):
            ours = not isinstance(leaf, Value) or leaf.record is self
            self.check(ours, f"{method}: {leaf} belongs to another definition")
        if method.removeprefix("ops.") in pointwise.OPS:
            args = tuple(map(_as_literal, args))
        listed = [*map(spell, args), *(f"{name}={spell(x)}" for name, x in kwargs.items())]
        target = "" if results is None else f"{spell(results).replace('None', '_')} = "
        makes, reads = (_values_in(x) for x in (results, (args, kwargs)))
        self.lines.append(Line(f"{target}fd.{method}({', '.join(listed)})", makes, reads))

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Records an op, and gives its values."""
        args, kwargs = map_leaves(self._literal, (args, kwargs))
        try:
            bound = _SIGNATURES[name].bind(*args, **kwargs)
        except TypeError as error:
            raise DefinitionError(f"{name}: {error}", where()) from None
        self._check_literals(name, bound.arguments)
        given = dict(bound.arguments)
        if name == "broadcast_in_dim" and _adds_no_axis(**given):
            return self.apply("expand", given["arg"], given["shape"])
        is_scalar = name in ("size", "shape") or (
            name in pointwise.OPS
            and not any(isinstance(x, Value) and x.is_tensor() for x in leaves((args, kwargs)))
        )
        probed, reduced = _probe(name, bound), tuple[bool, ...]()
        if name in tensors.REDUCTIONS:
            axes = tensors.reduced_axes(**given)
            reduced = tuple(axis in axes for axis in range(given["arg"].ndim))

        def value_like(x: Any) -> Value | None:
            if x is None:
                return None
            real, is_pair = (x.re, True) if isinstance(x, Pair) else (x, False)
            rank = None if is_scalar else real.ndim
            order = _stride_order(name, given, rank)
            details = {"order": order, "is_complex": is_pair, "reduced": reduced}
            return self.value(dtype_of(real), rank, **details)

        results = map_leaves(value_like, probed)
        shown_args, shown_kwargs = _as_written(name, given, results) or (args, kwargs)
        self.write(results, f"ops.{name}", *shown_args, **shown_kwargs)
        self.statements.append(Statement(name, args, kwargs, results, where()))
        return results

    def _literal(self, leaf: Any) -> Any:
        leaf = leaf.item() if isinstance(leaf, np.generic) else leaf
        leaf = list(leaf) if isinstance(leaf, range) else leaf
        known = isinstance(leaf, Value | DataType | bool | int | float | complex | list | None)
        if not known:
            hint = next((text for kind, text in _HINTS.items() if isinstance(leaf, kind)), "")
            taken = "an op takes values of the definition and numbers"
            raise DefinitionError(f"{taken}, not {type(leaf)}{hint}", where())
        return leaf

    def _check_literals(self, name: str, given: Mapping[str, Any]) -> None:
        """Checks what `_probe` cannot see, since it gives every size and scalar the value 1."""
        for parameter in _TENSOR_PARAMETERS if name in tensors.OPS else ():
            x = given.get(parameter)
            if x is not None or (parameter in given and not parameter.startswith("scale")):
                is_tensor = isinstance(x, Value) and x.is_tensor()
                self.check(is_tensor, f"{name}: `{parameter}` must be a tensor")
        both = (given.get("rng_seed") is None) == (given.get("rng_offset") is None)
        self.check(both, f"{name}: rng_seed and rng_offset go together")
        for parameter in {"shape", "new_shape", "start_indices", "end_indices"} & given.keys():
            is_list = isinstance(given[parameter], tuple | list)
            self.check(is_list, f"{name}: `{parameter}` must be a list")
        starts, ends = given.get("start_indices", ()), given.get("end_indices", ())
        for start, end in zip(starts, ends, strict=False):
            is_negative = type(start) is int and start < 0
            self.check(not is_negative, f"{name}: the start {start} is negative")
            ordered = type(start) is not int or type(end) is not int or start <= end
            self.check(ordered, f"{name}: the end {end} is before the start {start}")


def _values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


def _as_literal(x: Any) -> Any:
    """A constant of one of Python's own types is written as its number, which means the same."""
    return x.constant if isinstance(x, Value) and type(x.constant) in (bool, int, float) else x


def _stride_order(name: str, given: Mapping[str, Any], rank: int | None) -> Sequence[int]:
    """The stride order of an op's result of that rank. Attention's follows its queries."""
    if name == "sdpfa_fwd" and rank == (query := given["query"]).ndim:
        return tuple(query.order or query.input_order)
    return tuple(given.get("stride_order", ()))


def _adds_no_axis(arg: Value, shape: Sequence[Any], broadcast_dims: Any) -> bool:
    return len(shape) == arg.ndim and broadcast_dims == list(range(arg.ndim))


def _as_written(name: str, given: Mapping[str, Any], result: Any) -> Any:
    """The arguments in the one form that nvFuser prints, for an op that has several."""
    if name == "squeeze" and not given.get("squeeze_expanded"):
        return [given["arg"]], {"dims": [axis % given["arg"].ndim for axis in given["dims"]]}
    if name == "linear" and given.get("bias") is not None:
        return [given["arg1"], given["arg2"]], {"bias": given["bias"]}
    if name == "sum" and result.element is given["arg"].element and not result.is_complex:
        if result.element.is_narrow_float:
            return None
        axes = [axis for axis, is_reduced in enumerate(result.reduced) if is_reduced]
        keeps = {"keepdim": True} if given.get("keepdim") else {}
        return [given["arg"]], {"dims": axes, **keeps, "dtype": result.dtype()}
    return None


def _probe(name: str, bound: inspect.BoundArguments) -> Any:
    """Traces an op alone, on operands in which every size is 1."""

    def sample(leaf: Value) -> Any:
        if leaf.is_complex:
            part = sample(replace(leaf, is_complex=False))
            return Pair(part, part)
        if leaf.rank is None:
            return number(1, leaf.element)
        argument = current().builder.argument(Array.of([1] * leaf.rank, leaf.element))
        return Tracer(argument)

    if name == "reshape":
        bound.arguments["new_shape"] = [1] * len(bound.arguments["new_shape"])
    elif name == "pad" and isinstance(widths := bound.arguments["pad_widths"], tuple | list):
        bound.arguments["pad_widths"] = [0] * len(widths)
    elif name == "topk":
        bound.arguments["k"] = min(k, 1) if type(k := bound.arguments["k"]) is int else k
    elif name.startswith("sdpfa") and isinstance(bound.arguments.get("dropout_p"), Value):
        bound.arguments["dropout_p"] = 0
    elif name == "select" and type(index := bound.arguments["index"]) in (int, Value):
        is_index = type(index) is int or (index.is_scalar() and index.element.kind == "i")
        bound.arguments["index"] = 0 if is_index else index
    with Session(None):
        return Statement(name, bound.args, bound.kwargs, None, where()).run(sample, 0, 0)

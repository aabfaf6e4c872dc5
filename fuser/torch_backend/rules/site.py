"""What a rule is, and what it has to work with.

A rule takes a `Site`, then the op's own arguments: tensors as SSA values, symbolic sizes as index
expressions, all else as it is. Its result is broadcast and rounded to the type that PyTorch gave
the op, so a rule for half types simply returns float32.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.fx import Node
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import F32, I64, DType, Number
from fuser.dialects.index import Expr, expr
from fuser.dialects.tensor.builder import Builder
from fuser.dialects.types import Array, array_of

Operand = SSAValue | Expr | Number
Size = Expr | int
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """This use of an op stays with PyTorch. The message says why, for the report."""


class Kind(enum.Enum):
    VIEW = enum.auto()
    """Shares memory with its first argument."""
    SOURCE = enum.auto()
    """Reads no more than a shape from its first argument."""
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    MATMUL = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Rule:
    build: Callable[..., Any]
    kind: Kind


RULES: dict[Any, Rule] = {}


def rule(kind: Kind, *ops: Any) -> Callable[[_Function], _Function]:
    """Registers a rule for overloads, or for whole ops."""

    def register(build: _Function) -> _Function:
        RULES.update(dict.fromkeys(ops, Rule(build, kind)))
        return build

    return register


def rule_for(op: Any) -> Rule | None:
    return RULES.get(op) or RULES.get(getattr(op, "overloadpacket", None))


def kind_of(node: Node) -> Kind | None:
    """The kind of the rule for a node's op, if it has one."""
    found = rule_for(node.target) if node.op == "call_function" else None
    return found.kind if found else None


def widened(dtype: DType) -> DType:
    """The type in which PyTorch does arithmetic on `dtype`."""
    return F32 if dtype.is_narrow_float else dtype


def holds(dtype: DType, x: Operand) -> bool:
    """Whether an integer type surely holds a number. Each op treats one beyond it its own way."""
    low, high = dtype.limits
    if isinstance(x, SSAValue):
        return array_of(x).dtype.limits[0] >= low and array_of(x).dtype.limits[1] <= high
    if isinstance(x, Expr):
        return dtype is I64 or low <= x.lo <= x.hi <= high
    return low <= x <= high


def check_number(x: Number, dtype: DType) -> None:
    if dtype.kind in "iu" and not holds(dtype, x):
        raise Unsupported(f"the number {x} does not fit {dtype.numpy}")


def axis_of(x: SSAValue, dim: int) -> int:
    return dim % max(array_of(x).rank, 1)


def from_end(position: Size, extent: Expr) -> Expr:
    """Python's meaning of a negative position."""
    at = expr(position)
    if at.lo < 0 <= at.hi:
        raise Unsupported("the sign of a symbolic position is unknown")
    return at + extent if at.hi < 0 else at


@dataclass(frozen=True)
class Site:
    """`out` is the type of the op's first result. `unrounded` may know a half value in float32."""

    b: Builder
    out: Array
    unrounded: Mapping[SSAValue, SSAValue]

    def convert(self, x: Operand, dtype: DType) -> SSAValue:
        if isinstance(x, complex):
            raise Unsupported("a complex number")
        if isinstance(x, Expr):
            x = self.b.size(x)
        if isinstance(x, SSAValue):
            return self.b.cast(x, dtype)
        check_number(x, dtype)
        return self.b.constant(x, dtype)

    def total(self, terms: Iterable[SSAValue]) -> SSAValue:
        """The elementwise sum of some arrays, from left to right."""
        return functools.reduce(functools.partial(self.b.map, "add"), terms)

    def wide(self, x: Operand, dtype: DType | None = None) -> SSAValue:
        """`x` promoted to `dtype`, or the result's, and ready for arithmetic.

        As in PyTorch, a scalar is not rounded to a half type on the way.
        """
        dtype = dtype or self.out.dtype
        if isinstance(x, SSAValue):
            if x in self.unrounded and array_of(x).dtype is dtype:
                return self.unrounded[x]
            if array_of(x).rank:
                x = self.b.cast(x, dtype)
        return self.convert(x, widened(dtype))

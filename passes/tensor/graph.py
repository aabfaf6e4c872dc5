"""What tensor passes share: the functions they work on, and small questions about values."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BF16, F16, F32, Number
from fuser.dialects.index import ONE, ZERO, Expr, estimate, loop_var
from fuser.dialects.navigation import users
from fuser.dialects.op import Op, ops_in
from fuser.dialects.tensor.builder import shape_of
from fuser.dialects.tensor.compute import CastOp, ConstantOp, MapOp, ReduceOp, TagOp
from fuser.dialects.tensor.host import CallOp, EmptyOp, FuncOp
from fuser.dialects.tensor.views import ViewOp
from fuser.dialects.types import array_of, dtype_of

ELEMENTWISE = (MapOp, CastOp, TagOp)
COMMUTATIVE = frozenset(("add", "mul", "and", "or", "xor", "eq", "ne"))
Index = tuple[Expr, ...]


def programs(module: ModuleOp) -> list[FuncOp]:
    """The `tensor.func`s that have not been cut into kernels yet."""
    functions = [op for op in ops_in(module.body.block) if isinstance(op, FuncOp)]
    return [f for f in functions if not any(isinstance(op, CallOp | EmptyOp) for op in f.body.ops)]


def signature(op: Op) -> Hashable:
    """Equal for two ops that give equal results for equal operands. 0.0 and -0.0 differ in it."""
    if isinstance(op, MapOp):
        return op.op
    properties = sorted((name, repr(getattr(op, name))) for name in op.properties)
    return op.name, *properties, op.array if isinstance(op, ConstantOp) else None


def made_from(sources: Iterable[SSAValue], among: set[SSAValue]) -> set[SSAValue]:
    """The values of `among` that depend on one of `sources`, by a path that stays in `among`."""
    found: set[SSAValue] = set()
    pending = list(sources)
    while pending:
        fresh = {x for user in users(pending.pop()) for x in user.results if x in among} - found
        found |= fresh
        pending += fresh
    return found


@functools.lru_cache(maxsize=1 << 12)
def _volume(shape: tuple[Expr, ...]) -> int:
    return math.prod(map(estimate, shape))


def elements(value: SSAValue) -> int:
    """How many elements `value` has in a typical call."""
    return _volume(shape_of(value))


def size_in_bytes(value: SSAValue) -> int:
    return elements(value) * array_of(value).dtype.size


def is_empty(value: SSAValue) -> bool:
    return ZERO in shape_of(value)


def without_ones(shape: Sequence[Expr]) -> list[Expr]:
    return [extent for extent in shape if extent is not ONE]


def literal(value: SSAValue) -> Number | None:
    """The number that every element of `value` is, if it is a constant."""
    op = value.owner
    return op.array.dtype.round(op.value) if isinstance(op, ConstantOp) else None


def operands_of(value: SSAValue, name: str) -> tuple[SSAValue, ...]:
    """The operands of the scalar op `name` if that makes `value`, and otherwise none."""
    op = value.owner
    return op.args if isinstance(op, MapOp) and op.op == name else ()


def is_half_cast(op: CastOp) -> bool:
    """Whether `op` only converts between float32, float16 and bfloat16."""
    return {op.dtype, dtype_of(op.source)} <= {F16, BF16, F32}


def any_index(shape: Sequence[Expr]) -> Index:
    """An index that stands for every element of `shape`."""
    return tuple(ZERO if n is ONE else loop_var(f"axis{i}", n) for i, n in enumerate(shape))


def below_views(value: SSAValue) -> SSAValue:
    """The value that `value` is a view of, through any number of views."""
    while isinstance(value.owner, ViewOp):
        value = value.owner.source
    return value


def origin(value: SSAValue, index: Sequence[Expr]) -> tuple[SSAValue, Index]:
    """Looks through a few views, to the value and index that element `index` comes from."""
    for _ in range(8):
        if not isinstance(op := value.owner, ViewOp) or is_empty(value):
            break
        value, index = op.source, op.source_index(index)
    return value, tuple(index)


def reduction_at(value: SSAValue, index: Index, x: SSAValue, like: ReduceOp) -> ReduceOp | None:
    """The reduction of `x` over the axes of `like`, if `value[index]` is its result for x's row.

    `index` is in terms of `any_index` of the shape of `x`.
    """
    source, position = origin(value, index)
    op = source.owner
    if not isinstance(op, ReduceOp) or op.args != (x,) or set(op.axes) != set(like.axes):
        return None
    kept = tuple(i for axis, i in enumerate(any_index(shape_of(x))) if axis not in op.axes)
    return op if position == kept else None

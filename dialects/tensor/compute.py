"""Tensor ops that make values."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Attribute, SSAValue

from fuser.dialects.dtypes import (
    ATOMIC_OPS,
    ATOMIC_TYPES,
    F8E4M3,
    F8E5M2,
    F32,
    I8,
    I32,
    I64,
    combines,
)
from fuser.dialects.fields import DTYPE, EXPR, FLAG, INT, INTS, NUMBER, TEXT, WORD, one_of
from fuser.dialects.index import Expr
from fuser.dialects.op import PURE, Op, Operand, Operands, Prop
from fuser.dialects.reducers import REDUCERS
from fuser.dialects.scalar_ops import result_dtype
from fuser.dialects.types import Array, array_of


class TensorOp(Op):
    """An op without effects, on whole arrays."""

    traits = PURE

    @property
    def array(self) -> Array:
        """The type of the first result."""
        return array_of(self.result)

    def common_shape(self, values: Sequence[SSAValue]) -> tuple[Expr, ...]:
        shapes = list(dict.fromkeys(array_of(value).shape for value in values))
        self.check(len(shapes) == 1, f"operands need one shape, not {[list(s) for s in shapes]}")
        return shapes[0]

    def check_axes(self, axes: Sequence[int], rank: int) -> None:
        self.check(all(0 <= axis < rank for axis in axes), f"{list(axes)} exceeds rank {rank}")
        self.check(len(set(axes)) == len(axes), f"{list(axes)} repeats an axis")


def check_indices(op: Op, indices: Sequence[SSAValue], rank: int, shape: Sequence[Expr]) -> None:
    op.check(len(indices) == rank > 0, f"needs an index for each of {rank} axes")
    for index in map(array_of, indices):
        op.check(index.dtype is I64 and index.shape == tuple(shape), f"<{index}> is no index here")


class ConstantOp(TensorOp):
    """An array whose elements are all one literal."""

    name = "tensor.constant"
    syntax = "$value : $type"
    value = Prop(NUMBER)

    def verify_(self) -> None:
        self.check(self.array.dtype.can_round(self.value), f"{self.value} is no integer")


class IotaOp(TensorOp):
    """0, 1, 2, ... up to `extent`, as i64."""

    name = "tensor.iota"
    syntax = "$extent"
    extent = Prop(EXPR)

    def infer(self) -> Sequence[Attribute]:
        self.check(self.extent.lo >= 0, "the extent may be negative")
        return [Array.of([self.extent], I64).ir]


class SizeOp(TensorOp):
    """The value of an expression of symbols, as an i64 of rank 0."""

    name = "tensor.size"
    syntax = "$size"
    size = Prop(EXPR)

    def infer(self) -> Sequence[Attribute]:
        return [Array.of([], I64).ir]


class MapOp(TensorOp):
    """An op of the scalar-op table, applied to each element of operands of one shape."""

    name = "tensor.map"
    syntax = "$op$args"
    op = Prop(WORD)
    args = Operands("array")

    def infer(self) -> Sequence[Attribute]:
        dtype = result_dtype(self.op, [array_of(arg).dtype for arg in self.args])
        return [Array.of(self.common_shape(self.args), dtype).ir]


class CastOp(TensorOp):
    """Converts each element, as NumPy's `astype` does."""

    name = "tensor.cast"
    syntax = "$source to $dtype"
    source = Operand("array")
    dtype = Prop(DTYPE)

    def infer(self) -> Sequence[Attribute]:
        return [Array.of(array_of(self.source).shape, self.dtype).ir]


class TagOp(TensorOp):
    """The same value, under a name by which a manual schedule finds it."""

    name = "tensor.tag"
    syntax = "$source as $label"
    source = Operand("array")
    label = Prop(TEXT)

    def infer(self) -> Sequence[Attribute]:
        source = array_of(self.source)
        return [Array.of(source.shape, source.dtype).ir]


class ReduceOp(TensorOp):
    """Merges states along `axes`, which it drops. It has an operand for each part of the state."""

    name = "tensor.reduce"
    syntax = "$reducer$args over $axes"
    reducer = Prop(one_of(REDUCERS))
    args = Operands("array")
    axes = Prop(INTS)

    def infer(self) -> Sequence[Attribute]:
        width = REDUCERS[self.reducer].width
        self.check(len(self.args) == width, f"{self.reducer} takes {width} operands")
        shape = self.common_shape(self.args)
        self.check_axes(self.axes, len(shape))
        dtypes = [array_of(arg).dtype for arg in self.args]
        self.check(not any(d.is_narrow_float for d in dtypes), "cast narrow floats to f32 first")
        if self.reducer in ("argmax", "argmin"):
            self.check(dtypes[1] is I64, "a position is an i64")
        elif width > 1:
            self.check(len(set(dtypes)) == 1 and dtypes[0].kind == "f", "needs one float type")
        kept = [extent for axis, extent in enumerate(shape) if axis not in self.axes]
        return [Array.of(kept, dtype).ir for dtype in dtypes]


class ScanOp(TensorOp):
    """Element i along `axis` is the reduction of elements 0 to i."""

    name = "tensor.scan"
    syntax = "$reducer $source along $axis"
    reducer = Prop(one_of(("sum", "prod", "max", "min")))
    source = Operand("array")
    axis = Prop(INT)

    def infer(self) -> Sequence[Attribute]:
        source = array_of(self.source)
        self.check_axes([self.axis], source.rank)
        self.check(not source.dtype.is_narrow_float, "cast narrow floats to f32 first")
        return [Array.of(source.shape, source.dtype).ir]


class ProductOp(TensorOp):
    """Sums products over the last axis of `left`."""

    left = Operand("array")
    right = Operand("array")


class MatmulOp(ProductOp):
    """[..., m, k] times [..., k, n], with equal batch axes. Narrow floats give float32.

    The two kinds of fp8 may be mixed. One of int8 that `widens` gives int32.
    """

    name = "tensor.matmul"
    syntax = "$left, $right{ widens$widens}"
    widens = Prop(FLAG, False)

    def infer(self) -> Sequence[Attribute]:
        a, b = array_of(self.left), array_of(self.right)
        alike = a.dtype is b.dtype or {a.dtype, b.dtype} == {F8E4M3, F8E5M2}
        self.check(alike, f"cannot multiply {a.dtype} by {b.dtype}")
        self.check(not self.widens or a.dtype is I8, "only int8 widens")
        self.check(a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2], "batch axes differ")
        self.check(a.shape[-1] is b.shape[-2], f"K is {a.shape[-1]} and {b.shape[-2]}")
        dtype = F32 if a.dtype.is_narrow_float else I32 if self.widens else a.dtype
        return [Array.of([*a.shape[:-1], b.shape[-1]], dtype).ir]


class GroupedMatmulOp(ProductOp):
    """A matmul for each group of positions. A group runs from the largest earlier end to its own.

    [m, k] by [g, k, n] has groups of rows, each with its matrix. Rows past all ends give 0.
    [m, k] by [k, n] has groups along k, and gives a matrix for each: [g, m, n].
    """

    name = "tensor.grouped_matmul"
    syntax = "$left, $right by $ends"
    ends = Operand("array")

    def infer(self) -> Sequence[Attribute]:
        a, b, ends = map(array_of, self.operands)
        self.check(a.dtype is b.dtype, f"cannot multiply {a.dtype} by {b.dtype}")
        self.check(a.rank == 2 and b.rank in (2, 3), "needs operands of rank 2, and 2 or 3")
        self.check(a.shape[1] is b.shape[-2], f"K is {a.shape[1]} and {b.shape[-2]}")
        self.check(ends.dtype.kind in "iu" and ends.rank == 1, "needs a list of integer ends")
        self.check(b.shape[:-2] in ((), ends.shape), "needs an end for each matrix")
        shape = [*ends.shape * (b.rank == 2), a.shape[0], b.shape[-1]]
        return [Array.of(shape, F32 if a.dtype.is_narrow_float else a.dtype).ir]


class GatherOp(TensorOp):
    """Element p is `source[i0[p], i1[p], ...]`, or 0 where an index is out of range."""

    name = "tensor.gather"
    syntax = "$source at$indices"
    source = Operand("array")
    indices = Operands("array")

    def infer(self) -> Sequence[Attribute]:
        source, shape = array_of(self.source), self.common_shape(self.indices)
        check_indices(self, self.indices, source.rank, shape)
        return [Array.of(shape, source.dtype).ir]


class ScatterOp(TensorOp):
    """`base`, with `updates` put where `tensor.write` would put them for these indices."""

    name = "tensor.scatter"
    syntax = "$updates into $base at$indices{ combine $combine}"
    base = Operand("array")
    updates = Operand("array")
    indices = Operands("array")
    combine = Prop(one_of(ATOMIC_OPS), "")

    def infer(self) -> Sequence[Attribute]:
        base, updates = array_of(self.base), array_of(self.updates)
        self.check(base.dtype is updates.dtype, f"cannot put {updates.dtype} in {base.dtype}")
        self.check(not self.combine or combines(self.combine, base.dtype), ATOMIC_TYPES)
        check_indices(self, self.indices, base.rank, updates.shape)
        return [Array.of(base.shape, base.dtype).ir]


OPS: list[type[Op]] = [
    ConstantOp, IotaOp, SizeOp, MapOp, CastOp, TagOp, ReduceOp, ScanOp, MatmulOp, GatherOp,
    GroupedMatmulOp, ScatterOp,
]  # fmt: skip

"""Builds tensor ops. Front ends and tensor passes share it; type promotion is theirs to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from fuser.dialects.dtypes import DType, Number
from fuser.dialects.errors import IRError
from fuser.dialects.index import ONE, Expr, expr, product
from fuser.dialects.limits import MAX_OPS
from fuser.dialects.op import Op, set_name, walk
from fuser.dialects.tensor import compute, host, views
from fuser.dialects.types import Array, ArrayType, array_of

Shape = Sequence[Expr | int]
_Op = TypeVar("_Op", bound=Op)


def shape_of(value: SSAValue) -> tuple[Expr, ...]:
    return array_of(value).shape


def broadcast_shapes(*shapes: Sequence[Expr]) -> tuple[Expr, ...]:
    """NumPy's rule, by which only a constant 1 stretches."""
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {ONE}
        if len(extents) > 1:
            raise IRError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(extents.pop() if extents else ONE)
    return tuple(result)


class Builder:
    """Appends ops to a new function, or inserts them `before` an op. Misuse raises IRError."""

    def __init__(self, before: Operation | None = None) -> None:
        self.before = before
        self.block = Block() if before is None or before.parent is None else before.parent
        self.location: LocationAttr | None = None if before is None else before.location
        self._count = 0
        self._checks: dict[SSAValue, str] = {}

    def insert(self, op: _Op) -> _Op:
        self._count += 1
        if self._count > MAX_OPS:
            raise IRError(
                f"a module holds at most {MAX_OPS} ops. Python loops are unrolled, so "
                " call the jitted function in the loop instead"
            )
        if self.location is not None:
            op.location = self.location
        if self.before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.before)
        return op

    def argument(self, array: Array, name: str | None = None) -> SSAValue:
        value = self.block.insert_arg(array.ir, len(self.block.args))
        set_name(value, name)
        return value

    def finish(
        self, name: str, results: Sequence[SSAValue], layouts: Sequence[Shape] = ()
    ) -> ModuleOp:
        """The program that returns `results`, with a declaration of each symbol that it uses."""
        strides = tuple(tuple(map(expr, layout)) for layout in layouts)
        strides = (*strides, *[()] * len(self._checks)) if any(strides) else ()
        values = [*results, *self._checks]
        self.insert(host.ReturnOp(values, strides, tuple(self._checks.values())))
        function = host.FuncOp(name, self.block)
        ops = walk(self.block, Op)
        types = [v.type for v in (*self.block.args, *(r for op in ops for r in op.results))]
        arrays = {t.data for t in types if isinstance(t, ArrayType)}
        used = [e for array in arrays for e in (*array.shape, *array.strides)]
        used += [e for op in ops for e in op.exprs()] + [e for layout in strides for e in layout]
        symbols = sorted({v for e in used for v in e.vars}, key=lambda v: v.name)
        return ModuleOp([*map(host.SymbolOp, symbols), function])

    def require(self, condition: SSAValue, message: str) -> None:
        """Makes the program fail with `message` unless every element of `condition` is true."""
        self._checks[condition] = message

    def constant(self, value: Number, dtype: DType, shape: Shape = ()) -> SSAValue:
        op = compute.ConstantOp(dtype.round(value), type=Array.of(shape, dtype).ir)
        return self.insert(op).result

    def iota(self, shape: Shape, axis: int = 0) -> SSAValue:
        """Each element's index along `axis`."""
        return self.broadcast(self.insert(compute.IotaOp(expr(shape[axis]))).result, shape, [axis])

    def size(self, size: Expr) -> SSAValue:
        return self.insert(compute.SizeOp(size)).result

    def map(self, op: str, *args: SSAValue | Number) -> SSAValue:
        """Broadcasts as NumPy does. A number takes the type of the last array among `args`."""
        arrays = [arg for arg in args if isinstance(arg, SSAValue)]
        shape, dtype = broadcast_shapes(*map(shape_of, arrays)), array_of(arrays[-1]).dtype
        operands = [
            self.broadcast_to(a, shape)
            if isinstance(a, SSAValue)
            else self.constant(a, dtype, shape)
            for a in args
        ]
        return self.insert(compute.MapOp(op, operands)).result

    def cast(self, x: SSAValue, dtype: DType) -> SSAValue:
        return x if array_of(x).dtype is dtype else self.insert(compute.CastOp(x, dtype)).result

    def tag(self, x: SSAValue, label: str) -> SSAValue:
        return self.insert(compute.TagOp(x, label)).result

    def broadcast(self, x: SSAValue, shape: Shape, axes: Sequence[int]) -> SSAValue:
        """Axis i of `x` becomes axis `axes[i]` of `shape`; one of extent 1 may stretch."""
        extents, old = tuple(map(expr, shape)), shape_of(x)
        if extents == old and list(axes) == list(range(len(old))):
            return x
        kept = [(n, a) for n, a in zip(old, axes, strict=True) if n is not ONE or extents[a] is ONE]
        x = self.reshape(x, [n for n, _ in kept])
        return self.insert(views.BroadcastOp(x, extents, [axis for _, axis in kept])).result

    def broadcast_to(self, x: SSAValue, shape: Shape) -> SSAValue:
        extents, old = tuple(map(expr, shape)), shape_of(x)
        if broadcast_shapes(old, extents) != extents:
            raise IRError(f"shape {list(old)} does not broadcast to {list(extents)}")
        return self.broadcast(x, extents, range(len(extents) - len(old), len(extents)))

    def reshape(self, x: SSAValue, shape: Shape) -> SSAValue:
        extents = tuple(map(expr, shape))
        return x if extents == shape_of(x) else self.insert(views.ReshapeOp(x, extents)).result

    def permute(self, x: SSAValue, order: Sequence[int]) -> SSAValue:
        if list(order) == list(range(len(shape_of(x)))):
            return x
        return self.insert(views.PermuteOp(x, tuple(order))).result

    def slice(self, x: SSAValue, starts: Shape, steps: Sequence[int], shape: Shape) -> SSAValue:
        op = views.SliceOp(x, tuple(map(expr, starts)), tuple(steps), tuple(map(expr, shape)))
        return self.insert(op).result

    def pad(self, x: SSAValue, before: Shape, after: Shape, value: Number = 0) -> SSAValue:
        fill = array_of(x).dtype.round(value)
        return self.insert(
            views.PadOp(x, list(map(expr, before)), list(map(expr, after)), fill)
        ).result

    def concat(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        return self.insert(views.ConcatOp(parts, axis)).result

    def reduce(self, reducer: str, x: SSAValue, axes: Sequence[int]) -> Sequence[SSAValue]:
        """The final state of `reducer` over the elements of `x`; see `dialects/reducers.py`.

        A position counts row-major through the reduced axes.
        """
        array, axes = array_of(x), sorted(axes)
        state = [x]
        if reducer in ("argmax", "argmin"):
            reduced = [array.shape[axis] for axis in axes]
            positions = self.reshape(self.iota([product(reduced)]), reduced)
            state = [x, self.broadcast(positions, array.shape, axes)]
        elif reducer == "max_sum_exp":
            state = [x, self.constant(1, array.dtype, array.shape)]
        elif reducer == "mean_var":
            one, zero = (self.constant(v, array.dtype, array.shape) for v in (1, -0.0))
            state = [one, x, zero]
        return self.insert(compute.ReduceOp(reducer, state, axes)).results

    def scan(self, reducer: str, x: SSAValue, axis: int) -> SSAValue:
        return self.insert(compute.ScanOp(reducer, x, axis)).result

    def matmul(self, a: SSAValue, b: SSAValue) -> SSAValue:
        """Of operands of rank 2 or more, whose batch axes broadcast."""
        batch = broadcast_shapes(shape_of(a)[:-2], shape_of(b)[:-2])
        a, b = (self.broadcast_to(x, (*batch, *shape_of(x)[-2:])) for x in (a, b))
        return self.insert(compute.MatmulOp(a, b)).result

    def grouped_matmul(self, a: SSAValue, b: SSAValue, ends: SSAValue) -> SSAValue:
        return self.insert(compute.GroupedMatmulOp(a, b, ends)).result

    def gather(self, x: SSAValue, indices: Sequence[SSAValue]) -> SSAValue:
        """With one i64 index array for each axis of `x`; they broadcast against each other."""
        shape = broadcast_shapes(*map(shape_of, indices))
        return self.insert(
            compute.GatherOp(x, [self.broadcast_to(i, shape) for i in indices])
        ).result

    def scatter(
        self, base: SSAValue, updates: SSAValue, indices: Sequence[SSAValue], combine: str = ""
    ) -> SSAValue:
        """With one i64 index array for each axis of `base`; they and `updates` broadcast."""
        shape = broadcast_shapes(*map(shape_of, (updates, *indices)))
        updates, *indices = (self.broadcast_to(x, shape) for x in (updates, *indices))
        return self.insert(compute.ScatterOp(base, updates, indices, combine)).result

    def write(
        self, value: SSAValue, argument: SSAValue, at: Sequence[SSAValue] = (), combine: str = ""
    ) -> None:
        """Makes `value` what the caller finds in `argument`, or `at` indices, after the call."""
        self.insert(host.WriteOp(value, argument, at, combine))

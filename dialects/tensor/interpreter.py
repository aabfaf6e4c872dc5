"""The NumPy meaning of the tensor dialect: the reference for every level below it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from fuser.dialects.dtypes import BY_NUMPY, F64, DType
from fuser.dialects.errors import ArgumentError, IndexOutOfRangeError, IRError
from fuser.dialects.index import Expr, Var, evaluate, stride_of
from fuser.dialects.op import Op, ops_in
from fuser.dialects.reducers import REDUCERS, State, identity_of
from fuser.dialects.scalar_ops import SCALAR_OPS, compute, convert
from fuser.dialects.tensor import compute as ops
from fuser.dialects.tensor import host, ordered, views
from fuser.dialects.types import Array, array_of

Values = NDArray[Any]


def interpret(
    module: ModuleOp,
    arrays: Sequence[ArrayLike],
    symbols: Mapping[str, int] | None = None,
    exact: bool = False,
) -> list[Values]:
    """Runs a program, segmented or not. It updates `arrays` in place and returns the results.

    Symbols that `symbols` lacks are read from the arrays' shapes. With `exact`, every float is
    computed and returned as a float64; so an argument that is updated should be one too.
    """
    function = host.entry_point(module)
    types = [array_of(argument) for argument in function.body.args]
    if len(arrays) != len(types):
        raise ArgumentError(f"the program takes {len(types)} arguments, not {len(arrays)}")
    given = [
        np.asarray(array, type.dtype.numpy if type.memory == "value" else None)
        for array, type in zip(arrays, types, strict=True)
    ]
    interpreter = _Interpreter(module, _bind(types, given, dict(symbols or {})), exact)
    with np.errstate(all="ignore"):
        return interpreter.run(function, given)


def _bind(
    types: Sequence[Array], arrays: Sequence[Values], known: dict[str, int]
) -> dict[str, int]:
    """Adds to `known` each symbol in which some extent is linear."""
    for type, array in zip(types, arrays, strict=True):
        for extent, actual in zip(type.shape, array.shape, strict=False):
            unknown: list[Var] = [v for v in extent.vars if v.name not in known]
            if len(unknown) == 1 and (slope := stride_of(extent, unknown[0])) is not None:
                rest = evaluate(extent - slope * unknown[0], known)
                known[unknown[0].name] = (actual - rest) // (evaluate(slope, known) or 1)
    return known


def _apply(op: str, *operands: Any) -> Values:
    typed: list[Any] = []
    for operand in operands:
        is_number = type(operand) in (bool, int, float)
        typed.append(np.asarray(operand, typed[-1].dtype) if is_number else operand)
    return compute(op, *typed)


def _in_range(indices: Sequence[Values], shape: Sequence[int]) -> Values:
    inside = [(index >= 0) & (index < n) for index, n in zip(indices, shape, strict=True)]
    return np.asarray(np.logical_and.reduce(inside))


def _put(target: Values, updates: Values, indices: Sequence[Values], combine: str) -> Values:
    inside = _in_range(indices, target.shape)
    at = tuple(index[inside] for index in indices)
    if combine:
        ufunc: Any = SCALAR_OPS[combine].numpy
        ufunc.at(target, at, updates[inside])
    else:
        target[at] = updates[inside]
    return target


def _sort(op: ordered.SortOp, rows: list[Values]) -> list[Values]:
    block, done = op.block or max(len(rows[0]), 1), []
    for start in range(0, len(rows[0]), block):
        run = [x[start : start + block] for x in rows]
        order = np.lexsort(run[::-1], axis=0)[: op.keep or None]
        done.append([np.take_along_axis(x, order, 0) for x in run])
    return [np.concatenate(runs) for runs in zip(*done, strict=True)] or rows


class _Interpreter:
    def __init__(self, module: ModuleOp, symbols: Mapping[str, int], exact: bool) -> None:
        self.functions = host.functions(module)
        self.symbols, self.exact = symbols, exact

    def dtype(self, dtype: DType) -> DType:
        return F64 if self.exact and dtype.kind == "f" else dtype

    def ints(self, exprs: Sequence[Expr]) -> tuple[int, ...]:
        try:
            return tuple(int(evaluate(e, self.symbols)) for e in exprs)
        except KeyError as missing:
            raise ArgumentError(f"the symbol {missing} needs a value") from None

    def run(self, function: host.Function, arrays: Sequence[Values]) -> list[Values]:
        memory: dict[SSAValue, Values] = dict(zip(function.body.args, arrays, strict=True))
        values: dict[SSAValue, Values] = {}
        for argument, array in memory.items():
            type = array_of(argument)
            if array.shape != self.ints(type.shape):
                raise ArgumentError(f"an array of shape {array.shape} is no <{type}>")
            values[argument] = convert(array, self.dtype(type.dtype)).copy()
        for op in ops_in(function.body):
            operands = [values[operand] for operand in op.operands]
            match op:
                case host.ReturnOp():
                    count = len(operands) - len(op.checks)
                    for holds, message in zip(operands[count:], op.checks, strict=True):
                        if not holds.all():
                            raise IndexOutOfRangeError(message, op.where)
                    return [operand.copy() for operand in operands[:count]]
                case host.WriteOp():
                    target = memory[op.target]
                    updates = convert(operands[0], BY_NUMPY[target.dtype])
                    if op.indices:
                        _put(target, updates, operands[2:], op.combine)
                    else:
                        target[...] = updates
                case host.CallOp():
                    callee = self.functions[op.callee]
                    op.check(isinstance(callee, host.KernelOp), "the callee is already lowered")
                    self.run(callee, [memory[arg] for arg in op.args])
                case host.EmptyOp():
                    type = array_of(op.result)
                    fresh = np.zeros(self.ints(type.shape), self.dtype(type.dtype).numpy)
                    memory[op.result] = values[op.result] = fresh
                case host.FreeOp():
                    del memory[op.array], values[op.array]
                case ops.ReduceOp():
                    values.update(zip(op.results, self.reduce(op, operands), strict=True))
                case ordered.OrderedOp():
                    values.update(zip(op.results, self.order(op, operands), strict=True))
                case _:
                    values[op.result] = np.asarray(self.compute(op, *operands))
        return []

    def reduce(self, op: ops.ReduceOp, state: State) -> list[Values]:
        def fold(name: str, part: Callable[[State], Any]) -> Any:
            x = part(state)
            ufunc: Any = SCALAR_OPS[name].numpy
            initial = identity_of(name, BY_NUMPY[x.dtype])
            wide = np.float64 if x.dtype.kind == "f" and name == "add" else x.dtype
            return ufunc.reduce(x, op.axes, wide, keepdims=True, initial=initial).astype(x.dtype)

        merged = REDUCERS[op.reducer].merge(_apply, fold)
        return [np.asarray(part).squeeze(op.axes) for part in merged]

    def order(self, op: ordered.OrderedOp, parts: Sequence[Values]) -> list[Values]:
        rows = [np.moveaxis(x, op.axis, 0) for x in parts]
        if isinstance(op, ordered.SortOp):
            rows = _sort(op, rows)
        elif isinstance(op, ordered.AssociativeScanOp):
            if op.into is None:
                rows = self.scan(op, rows)
            else:
                *rows, places = rows
                starts = range(0, len(places), op.block)
                blocks = [self.scan(op, [x[at : at + op.block] for x in rows]) for at in starts]
                rows = [np.concatenate(runs) for runs in zip(*blocks, strict=True)] or rows
                shape = (int(evaluate(op.into, self.symbols)), *places.shape[1:])
                at = [places, *np.indices(places.shape)[1:]]
                rows = [_put(np.zeros(shape, x.dtype), x, at, "") for x in rows]
        return [np.moveaxis(x, 0, op.axis) for x in rows]

    def scan(self, op: ordered.AssociativeScanOp, parts: list[Values]) -> list[Values]:
        algebra = ordered.Algebra(
            compute,
            lambda x, dtype: convert(x, self.dtype(dtype)),
            lambda value, dtype: np.asarray(dtype.round(value), self.dtype(dtype).numpy),
        )
        parts, distance = [x.copy() for x in parts], 1
        while distance < len(parts[0]):
            earlier, later = (
                [x[:-distance].copy() for x in parts],
                [x[distance:].copy() for x in parts],
            )
            for x, combined in zip(parts, op.combine(algebra, earlier, later), strict=True):
                x[distance:] = combined
            distance *= 2
        return parts

    def compute(self, op: Op, *operands: Values) -> ArrayLike:
        if not isinstance(op, ops.TensorOp):
            raise IRError(f"{op.name} is not at the tensor level", op.where)
        shape, dtype = self.ints(op.array.shape), self.dtype(op.array.dtype)
        match op:
            case ops.ConstantOp():
                literal = np.asarray(op.array.dtype.round(op.value), dtype.numpy)
                return np.broadcast_to(literal, shape)
            case ops.IotaOp():
                return np.arange(shape[0], dtype=np.int64)
            case ops.SizeOp():
                return np.int64(self.ints([op.size])[0])
            case ops.MapOp() if not SCALAR_OPS[op.op].results:
                return compute(op.op, *operands)
            case ops.MapOp():  # It reads the bits of the declared type, not those of a float64.
                source = convert(operands[0], array_of(op.args[0]).dtype)
                return convert(compute(op.op, source), dtype)
            case ops.CastOp() | ops.TagOp():
                return convert(operands[0], dtype)
            case ops.ScanOp():
                ufunc: Any = SCALAR_OPS[REDUCERS[op.reducer].folds[0]].numpy
                return np.asarray(ufunc.accumulate(operands[0], op.axis, dtype.numpy))
            case ops.MatmulOp():
                return np.asarray(np.matmul(*(convert(x, dtype) for x in operands)))
            case ops.GroupedMatmulOp():
                left, right = (convert(x, dtype) for x in operands[:2])
                result, start = np.zeros(shape, dtype.numpy), 0
                for group, end in enumerate(np.maximum.accumulate(operands[2].clip(0))):
                    own, start = slice(start, end), end
                    if right.ndim == 3:
                        result[own] = left[own] @ right[group]
                    else:
                        result[group] = left[:, own] @ right[own]
                return result
            case ops.GatherOp():
                source, *indices = operands
                inside = _in_range(indices, source.shape)
                result = np.zeros(shape, dtype.numpy)
                result[inside] = source[tuple(index[inside] for index in indices)]
                return result
            case ops.ScatterOp():
                return _put(operands[0].copy(), operands[1], operands[2:], op.combine)
            case views.BroadcastOp():
                added = [axis for axis in range(len(shape)) if axis not in op.axes]
                ordered = operands[0].transpose(np.argsort(op.axes))
                return np.broadcast_to(np.expand_dims(ordered, added), shape)
            case views.ReshapeOp():
                return operands[0].reshape(shape)
            case views.PermuteOp():
                return operands[0].transpose(op.order)
            case views.SliceOp():
                if 0 in shape:
                    return np.zeros(shape, dtype.numpy)
                axes = zip(self.ints(op.starts), op.steps, shape, strict=True)
                return operands[0][np.ix_(*(s + step * np.arange(n) for s, step, n in axes))]
            case views.PadOp():
                result = np.full(shape, op.array.dtype.round(op.value), dtype.numpy)
                spans = zip(self.ints(op.before), operands[0].shape, strict=True)
                result[tuple(slice(start, start + n) for start, n in spans)] = operands[0]
                return result
            case views.ConcatOp():
                return np.concatenate(operands, op.axis)
        raise IRError(f"{op.name} has no NumPy meaning", op.where)

"""What a program must give: its float64 evaluation, and how near to it a run has to come."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.errors import ArgumentError
from fuser.dialects.index import evaluate
from fuser.dialects.op import walk
from fuser.dialects.tensor import compute, host
from fuser.dialects.tensor.interpreter import interpret
from fuser.dialects.tensor.ordered import AssociativeScanOp
from fuser.dialects.types import array_of, dtype_of
from fuser.runtime.accuracy import mismatch, tolerance

Values = NDArray[Any]


class Reference:
    """Evaluates tensor IR on copies of `arguments`. Make it before a run that updates them."""

    def __init__(
        self, module: ModuleOp, arguments: Sequence[Any], symbols: Mapping[str, int]
    ) -> None:
        types = [array_of(argument) for argument in host.entry_point(module).body.args]
        if len(types) != len(arguments):
            raise ArgumentError(f"the reference takes {len(types)} arguments, not {len(arguments)}")
        self.arguments = [
            np.array(x, np.float64 if type.dtype.kind == "f" else type.dtype.numpy)
            for x, type in zip(arguments, types, strict=True)
        ]
        self.results = interpret(module, self.arguments, symbols, exact=True)
        ops = walk(module, compute.TensorOp)
        floats = {dtype_of(op.result).numpy for op in ops if dtype_of(op.result).kind == "f"}
        self.through = max(floats, key=tolerance, default=None)
        self.reduction = max((_terms(op, symbols) for op in ops), default=1)

    def mismatch(self, arguments: Sequence[Any], results: Sequence[Values]) -> str:
        """Says how the results of a run, or the arguments after it, are off; or gives ""."""
        if len(results) != len(self.results):
            return f"there are {len(results)} results, not {len(self.results)}"
        groups = ("result", results, self.results), ("argument", arguments, self.arguments)
        for kind, found, wanted in groups:
            for position, (actual, exact) in enumerate(zip(found, wanted, strict=True)):
                if isinstance(actual, np.ndarray) and (
                    problem := mismatch(
                        actual, exact, reduction=self.reduction, through=self.through
                    )
                ):
                    return f"{kind} {position}: {problem}"
        return ""


def _terms(op: compute.TensorOp, symbols: Mapping[str, int]) -> int:
    """How many elements `op` combines into one."""
    match op:
        case compute.ReduceOp():
            axes = op.axes
        case compute.ScanOp() | AssociativeScanOp():
            axes = (op.axis,)
        case compute.ProductOp():
            axes = (-1,)
        case _:
            return 1
    shape = array_of(op.operands[0]).shape
    return math.prod(int(evaluate(shape[axis], symbols)) for axis in axes)

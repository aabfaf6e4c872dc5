"""Traces a function and runs its tensor-level program with NumPy, so that no pass takes part."""

import numpy as np

from fuser.dialects.dtypes import BY_NUMPY, F64
from fuser.dialects.index import evaluate, row_major, symbol
from fuser.dialects.module import verify
from fuser.dialects.tensor.interpreter import interpret
from fuser.dialects.types import Array
from fuser.tracing import Spec, trace


class Interpreted:
    """`fn`, traced on `args`. With `symbolic`, each extent above 1 is a symbol of its own."""

    def __init__(self, fn, *args, symbolic=False):
        self.axes = {}
        specs = [self._spec(i, arg, symbolic) for i, arg in enumerate(args)]
        self.traced = trace(fn, specs)
        verify(self.traced.module)

    def _spec(self, position, arg, symbolic):
        if isinstance(arg, float):
            return Spec(Array.of([], F64, memory="value"), weak=True, number=arg)
        if not isinstance(arg, np.ndarray):
            return arg
        shape = list(arg.shape)
        for axis, extent in enumerate(shape):
            if symbolic and extent > 1:
                shape[axis] = symbol(f"n{position}_{axis}", 2, hint=extent)
                self.axes[shape[axis].name] = position, axis
        dense = Array.of(shape, BY_NUMPY[arg.dtype])
        strides = [stride // arg.itemsize for stride in arg.strides]
        strides = row_major(dense.shape) if arg.flags.c_contiguous else strides
        return Spec(Array.of(shape, dense.dtype, strides))

    def _symbols(self, args):
        return {name: args[i].shape[axis] for name, (i, axis) in self.axes.items()}

    def fits(self, *args):
        """Whether the facts that the trace relied on hold for these arguments."""
        arguments, symbols = (
            [x for x in args if isinstance(x, float | np.ndarray)],
            self._symbols(args),
        )
        holds = all(evaluate(fact, symbols) for fact in self.traced.conditions)
        return holds and self.traced.arithmetic.holds(arguments, symbols)

    def __call__(self, *args):
        assert self.fits(*args)
        arguments = [arg for arg in args if isinstance(arg, float | np.ndarray)]
        arithmetic, symbols = self.traced.arithmetic, self._symbols(args)
        numbers, passed = arithmetic.evaluation(symbols)(arguments), len(arithmetic.passed)
        arrays = [*arguments, *self.traced.constants, *numbers[:passed]]
        results = interpret(self.traced.module, arrays, symbols)
        return self.traced.rebuild(results, arguments, numbers[passed:])

"""The one table of reductions. Each has a tuple as its state, an identity, and a way to merge.

`merge(apply, fold)` combines any number of states. It sees them only through `fold(op, f)`, the
result of the scalar op `op` over `f(state)` for all of them. So the same definition serves a pair
in a loop, a tile in registers, the lanes of a warp, the blocks of a grid and a NumPy array.
`apply(op, *operands)` applies a scalar op; a Python number takes the type of the operand before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuser.dialects.dtypes import DType, Number

State = Sequence[Any]
Apply = Callable[..., Any]
Fold = Callable[[str, Callable[[State], Any]], Any]


@dataclass(frozen=True)
class Reducer:
    """`folds` names, for each part of the state, the op whose identity it starts as."""

    name: str
    folds: tuple[str, ...]
    merge: Callable[[Apply, Fold], State]

    @property
    def width(self) -> int:
        return len(self.folds)

    def identity(self, dtypes: Sequence[DType]) -> list[Number]:
        return [identity_of(op, dtype) for op, dtype in zip(self.folds, dtypes, strict=True)]


def identity_of(op: str, dtype: DType) -> Number:
    low, high = dtype.limits
    return dtype.round({"add": 0, "mul": 1, "max": low, "min": high}[op])


def _plain(name: str, op: str) -> Reducer:
    return Reducer(name, (op,), lambda apply, fold: [fold(op, lambda state: state[0])])


def _position_of(name: str, op: str) -> Reducer:
    """The state is (value, position). The first extreme wins, and a NaN is the extreme."""

    def merge(apply: Apply, fold: Fold) -> State:
        best = fold(op, lambda state: state[0])

        def candidate(state: State) -> Any:
            wins = apply("or", apply("eq", state[0], best), apply("ne", state[0], state[0]))
            return apply("where", wins, state[1], 2**63 - 1)

        return [best, fold("min", candidate)]

    return Reducer(name, (op, "min"), merge)


def _max_sum_exp(apply: Apply, fold: Fold) -> State:
    """The state is (m, the sum of exp(x - m)). An element x enters as (x, 1)."""
    top = fold("max", lambda state: state[0])
    shift = apply("where", apply("ne", top, float("-inf")), top, 0.0)
    return [top, fold("add", lambda s: apply("mul", s[1], apply("exp", apply("sub", s[0], shift))))]


def _mean_var(apply: Apply, fold: Fold) -> State:
    """The state is (count, mean, the sum of squared deviations). x enters as (1, x, -0.0)."""
    count = fold("add", lambda state: state[0])
    weighted = fold("add", lambda state: apply("mul", state[0], state[1]))
    mean = apply("div", weighted, apply("max", count, 1.0))

    def squares(state: State) -> Any:
        deviation = apply("sub", state[1], mean)
        return apply("fma", apply("mul", state[0], deviation), deviation, state[2])

    return [count, mean, fold("add", squares)]


REDUCERS = {
    reducer.name: reducer
    for reducer in (
        _plain("sum", "add"),
        _plain("prod", "mul"),
        _plain("max", "max"),
        _plain("min", "min"),
        _position_of("argmax", "max"),
        _position_of("argmin", "min"),
        Reducer("max_sum_exp", ("max", "add"), _max_sum_exp),
        Reducer("mean_var", ("add", "add", "add"), _mean_var),
    )
}


def partition(names: Sequence[str], values: Sequence[Any]) -> list[tuple[Reducer, list[Any]]]:
    """Deals `values`, the states of several reducers laid end to end, out to their reducers."""
    rest = iter(values)
    return [(REDUCERS[name], [next(rest) for _ in REDUCERS[name].folds]) for name in names]

"""Chooses what the next compilation may assume about sizes, strides and integer arguments.

Each of those is a constant until a call changes it. Then it is a symbol with two facts, a divisor
and a power-of-two bound. A call that breaks a fact loosens it, by enough that the fourth
compilation has neither left: so changes of one size never cost more than four.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from fuser.dialects.index import ONE, Expr, const, estimate, row_major, symbol
from fuser.dialects.index.expr import UNBOUNDED
from fuser.dialects.types import Array
from fuser.runtime.view import View

COMPILATIONS = 4
"""How many compilations the changes of one size may cost, the first included."""
MOST_DIVISOR = 16
"""A larger divisor gains nothing, since so many elements of any type fill the widest access."""
USEFUL_DIVISOR = 4
"""When one of a symbol's two facts has to go, a smaller divisor goes before the bound does."""
LEAST_BOUND = 128
"""A size that has just become a symbol may grow at least to this with no new compilation."""
HEADROOM = 4
"""A bound that was outgrown is set so many times higher than it has to be."""
NARROW = 1 << 30
"""Indices into an array of up to so many elements fit 32 bits, with room for a ragged tile."""


def _ceiling(n: int) -> int:
    return 1 << (n - 1).bit_length()


@dataclass(frozen=True)
class _Facts:
    """What is assumed of one size, stride or integer, whose latest value is `value`.

    With a `divisor` of 0 it is a constant. Otherwise it is a multiple of `divisor`, and at most
    `bound` unless that is 0. Its changes may cause `left` more compilations.
    """

    value: int
    left: int = COMPILATIONS - 1
    divisor: int = 0
    bound: int = 0

    @property
    def tight(self) -> int:
        """How many of its two facts a later call could still break."""
        return (self.divisor != 1) + (self.bound > 0 or not self.divisor)

    def after(self, value: int) -> _Facts:
        """The facts once a call has had `value`. Those of a symbol still fit its earlier values."""
        n, left = abs(value), max(self.left - 1, 0)
        if not self.divisor:
            if value == self.value:
                return self
            past = abs(self.value)
            divisor = math.gcd(n, past * (past > 1), MOST_DIVISOR)
            new = _Facts(value, left, divisor, _ceiling(max(n, past, LEAST_BOUND)))
        elif n % self.divisor or 0 < self.bound < n:
            bound = HEADROOM * _ceiling(n) if 0 < self.bound < n else self.bound
            new = _Facts(value, left, math.gcd(n, self.divisor), bound)
        else:
            return dataclasses.replace(self, value=value)
        if new.tight > left and new.divisor < USEFUL_DIVISOR:
            new = dataclasses.replace(new, divisor=1)
        if new.tight > left:
            new = dataclasses.replace(new, bound=0)
        return dataclasses.replace(new, divisor=1) if new.tight > left else new


class History:
    """The calls that one family of arguments has been compiled for."""

    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._facts: dict[Hashable, _Facts] = {}
        self._symbols: dict[_Facts, Expr] = {}

    def describe(
        self, views: Mapping[int, View], integers: Mapping[int, int]
    ) -> tuple[dict[int, Array], dict[int, Expr]]:
        """The types of the arrays and the values of the integers, for compiling this call.

        Numbers with the same value and the same facts share a symbol.
        """
        self._symbols = {}
        sizes = {
            i: [self._learn((i, axis), n, bool(self._dynamic)) for axis, n in enumerate(view.shape)]
            for i, view in views.items()
        }
        growth = min(map(_growth, sizes.values()), default=NARROW)
        types = {}
        for i, view in views.items():
            shape = [self._spell(facts, growth) for facts in sizes[i]]
            strides = self._strides(i, view, shape, growth)
            types[i] = Array.of(shape, view.dtype, strides, view.align)
        values = {i: self._spell(self._learn(i, n), growth) for i, n in integers.items()}
        return types, values

    def describe_sizes(self, sizes: Sequence[int], elements: int) -> list[Expr]:
        """As `describe`, for a caller that knows only the sizes that vary, and not the arrays.

        At these sizes, the largest array has so many `elements`.
        """
        self._symbols = {}
        learned = [self._learn(i, n, bool(self._dynamic)) for i, n in enumerate(sizes)]
        growth = _growth([*learned, _Facts(elements // max(math.prod(sizes), 1))])
        return [self._spell(facts, growth) for facts in learned]

    def is_too_large(self, position: int, value: int) -> bool:
        """Whether an integer has changed, and only its size kept it from becoming a symbol."""
        changed = self._dynamic is not False and self._facts[position].value != value
        return changed and abs(value) > UNBOUNDED

    def _learn(self, name: Hashable, value: int, at_once: bool = False) -> _Facts:
        """Notes a number's value in this call. With `at_once`, a new number starts as a symbol."""
        old, n = self._facts.get(name), abs(value)
        if self._dynamic is False or not 0 < n <= UNBOUNDED:
            self._facts.setdefault(name, _Facts(value))
            return _Facts(value)
        if old is None:
            new = _Facts(value)
            if at_once and n > 1:
                divisor = math.gcd(n, MOST_DIVISOR)
                new = _Facts(value, divisor=divisor, bound=_ceiling(max(n, 2 * divisor)))
        elif n == 1 and old.value != value and old.left > old.tight:
            # A size of 1 takes an axis away, which is worth a compilation while there are enough.
            self._facts[name] = dataclasses.replace(old, left=old.left - 1)
            return _Facts(value)
        else:
            new = old.after(value)
        self._facts[name] = new
        return new

    def _spell(self, facts: _Facts, growth: float) -> Expr:
        """The number as an index expression: a constant, or its divisor times a symbol."""
        if not facts.divisor:
            return const(facts.value)
        facts = dataclasses.replace(facts, left=0)
        if facts not in self._symbols:
            n, unit = abs(facts.value), facts.divisor
            bound = facts.bound or (_ceiling(int(n * growth) + 1) // 2 if growth > 2 else UNBOUNDED)
            count = symbol(f"s{len(self._symbols)}", 1, bound // unit, n // unit)
            self._symbols[facts] = count * (unit if facts.value > 0 else -unit)
        return self._symbols[facts]

    def _strides(self, position: int, view: View, shape: list[Expr], growth: float) -> list[Expr]:
        """A stride that steps just over the axes inside it is their product, whatever they are."""
        if view.is_empty:
            return list(row_major(shape))
        strides = list(row_major(shape))
        inside: Expr = ONE
        axes = [axis for axis, extent in enumerate(shape) if extent is not ONE]
        for axis in sorted(axes, key=lambda a: (abs(view.strides[a]), view.shape[a], -a)):
            step = view.strides[axis]
            if abs(step) == estimate(inside):
                strides[axis] = inside if step > 0 else -inside
            else:
                facts = self._learn((position, axis, "stride"), step, bool(self._dynamic))
                strides[axis] = self._spell(dataclasses.replace(facts, bound=0), growth)
            if step:
                inside = strides[axis] * shape[axis] * (1 if step > 0 else -1)
        return strides


def _growth(sizes: list[_Facts]) -> float:
    """How many times each size without a tight bound can grow before 32 bits are too few."""
    loose = sum(1 for facts in sizes if facts.divisor and not facts.bound)
    elements = math.prod(facts.bound or facts.value or 1 for facts in sizes)
    return float((NARROW / elements) ** (1 / loose)) if loose else NARROW / elements

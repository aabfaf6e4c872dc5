"""What a warm call runs once its key is found: functions of the leaves of its arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fuser.jitting.arguments import Arguments, aliases
from fuser.jitting.variant import Variant
from fuser.runtime.libraries import Run, library_of
from fuser.runtime.memo import Memo
from fuser.runtime.program import MAX_KEYS
from fuser.tracing import leaves

Launch = Callable[[Sequence[Any]], Any]
UNKNOWN = object()
"""What a launch returns in place of a result if the call has to be looked at anew."""


def launch_of(
    variant: Variant, run: Run, results: int, constants: Sequence[Any], call: Arguments
) -> Launch:
    """Runs a program that has so many `results`, and returns what the function would."""
    traced, positions, written = variant.traced, list(variant.specs), variant.written
    if len(positions) == len(call.leaves) and not constants and not written:
        marks = [object() for _ in range(results)]
        shape = traced.rebuild(marks, [object()] * len(positions))
        if results == 1 and shape is marks[0]:
            return lambda values: run(*values)[0]
        if type(shape) is tuple and list(map(id, shape)) == list(map(id, marks)):
            return lambda values: tuple(run(*values))
    owners = [(i, library) for i in written if (library := library_of(call.leaves[i]))]

    def launch(values: Sequence[Any]) -> Any:
        if variant.borrowed and not variant.is_current():
            return UNKNOWN
        operands = [values[i] for i in positions]
        made = run(*operands, *constants)
        for i, library in owners:
            library.mark_written(values[i])
        return traced.rebuild(made, operands)

    return launch


class Choice:
    """Serves a key that leaves something open: nests, numbers, or which arrays are one."""

    def __init__(self, call: Arguments) -> None:
        self._is_flat = call.is_flat
        self._arrays, self._integers = list(call.views), list(call.integers)
        self._tables: dict[object, tuple[Callable[[Sequence[Any]], object], Memo[Launch]]] = {}

    @staticmethod
    def is_needed(variant: Variant, call: Arguments) -> bool:
        return bool(not call.is_flat or call.integers or variant.written or variant.pinned)

    def __call__(self, given: Sequence[Any]) -> Any:
        values = given if self._is_flat else leaves(given)
        for key, launches in self._tables.values():
            if launch := launches.get(key(values)):
                return launch(values)
        return UNKNOWN

    def add(self, variant: Variant, call: Arguments, launch: Launch) -> None:
        arrays, fixed, written = self._arrays, tuple(variant.integers), tuple(variant.written)
        pinned = tuple(variant.pinned)
        free = [i for i in self._integers if i not in fixed]
        pick = operator.itemgetter(*fixed) if fixed else lambda values: None

        def key(values: Sequence[Any]) -> object:
            fit = not free or all(-(2**63) <= values[i] < 2**63 for i in free)
            numbers = tuple(repr(values[i]) for i in pinned) if pinned else ()
            return pick(values), fit, numbers, written and aliases(values, arrays, written)

        kind = fixed, pinned, written
        if kind not in self._tables:  # Other threads may be reading the old dict.
            self._tables = {kind: (key, Memo(MAX_KEYS)), **self._tables}
        self._tables[kind][1].put(key(call.leaves), launch)

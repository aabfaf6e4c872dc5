"""Local buffers: a value for each element, which is never changed in place."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fuser.backend_sim.lanes import Lanes, Value, varies
from fuser.backend_sim.wave import Wave
from fuser.dialects.op import Op
from fuser.dialects.types import Array


class Registers:
    """`values[i]` is element i, which the lanes `written[i]` have set. Only `scope` can use any."""

    def __init__(self, wave: Wave, name: str, array: Array, size: int, scope: Lanes) -> None:
        self.wave, self.name, self.array, self.scope = wave, name, array, scope
        self.values: list[Value] = [array.dtype.numpy.type(0)] * size
        self.written: list[Lanes | None] = [None] * size

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.values, twin.written = self.values.copy(), self.written.copy()
        return twin

    def load(self, op: Op, lanes: Lanes, index: Value) -> Value:
        if type(index) is int and 0 <= index < len(self.values):
            written = self.written[index]
            if written is self.scope or written is lanes:
                return self.values[index]
        value = None
        for element, some in self._elements(lanes, index, 1, "reads"):
            written = self.written[element] or some.none
            if not written.full and np.count_nonzero(some.mask > written.mask):
                lane = (some.mask > written.mask).argmax()
                raise self.wave.fault("never written", lane, f"reads {self.name}[{element}]")
            found = self.values[element]
            value = found if value is None else np.where(some.mask, found, value)
        return value

    def store(self, op: Op, lanes: Lanes, index: Value, value: Value) -> None:
        if type(index) is int and 0 <= index < len(self.values):
            self._set(index, lanes, value)
        else:
            for element, some in self._elements(lanes, index, 1, "writes"):
                self._set(element, some, value)

    def read(self, op: Op, lanes: Lanes, index: Value, width: int) -> Sequence[Value]:
        """One access to `width` adjacent elements."""
        self._check_alignment(lanes, index, width, "reads")
        return [self.load(op, lanes, index + i) for i in range(width)]

    def write(self, op: Op, lanes: Lanes, index: Value, values: Sequence[Value]) -> None:
        self._check_alignment(lanes, index, len(values), "writes")
        for i, value in enumerate(values):
            self.store(op, lanes, index + i, value)

    def _set(self, element: int, lanes: Lanes, value: Value) -> None:
        written = self.written[element]
        if written is not None and written is not lanes and lanes is not self.scope:
            value = np.where(lanes.mask, value, self.values[element])
            if written is not self.scope:
                written = Lanes(written.mask | lanes.mask)
            lanes = written
        self.values[element], self.written[element] = value, lanes

    def _elements(self, lanes: Lanes, index: Value, width: int, verb: str) -> list[tuple[int, Any]]:
        """Each value that `index` takes, with the lanes in which it does."""
        taken = np.unique(lanes.pick(index)).tolist() if varies(index) else [int(index)]
        found = [(element, lanes.where(index == element)) for element in taken]
        for element, some in found:
            if not 0 <= element <= len(self.values) - width:
                problem = f"{verb} {self.name}[{element}], which has {len(self.values)} elements"
                raise self.wave.fault("out of bounds", some.numbers[0], problem)
        return found

    def _check_alignment(self, lanes: Lanes, index: Value, width: int, verb: str) -> None:
        size = width * self.array.dtype.size
        if type(index) is not int or index % width or self.array.align < size:
            for element, some in self._elements(lanes, index, width, verb):
                if element % width or self.array.align < size:
                    problem = f"{verb} {size} bytes at {self.name}[{element}]"
                    raise self.wave.fault("misaligned", some.numbers[0], problem)

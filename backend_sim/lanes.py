"""Threads are lanes of NumPy arrays. A strand is a set of them that runs in lock step."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from fuser.backend_sim.wave import Wave

Ints = NDArray[Any]
Mask = NDArray[Any]
Value = Any
"""What each lane holds: an array with an entry for every lane of the wave, or one for them all."""


def varies(value: Value) -> bool:
    return type(value) is np.ndarray and value.ndim > 0


def in_lane(value: Value, lane: int) -> int:
    return int(value[lane] if varies(value) else value)


class Lanes:
    """Some lanes of a wave. `count` says how many; `full`, whether that is all."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask))
        self.full = self.count == len(mask)

    @cached_property
    def numbers(self) -> Ints:
        return self.mask.nonzero()[0]

    @cached_property
    def none(self) -> Lanes:
        return Lanes(np.zeros_like(self.mask))

    def where(self, condition: Value) -> Lanes:
        """Those of these lanes in which `condition` holds: this very object, if it does in all."""
        if not varies(condition):
            return self if condition else self.none
        fewer = Lanes(condition if self.full else condition & self.mask)
        return self if fewer.count == self.count else fewer

    def without(self, some: Lanes) -> Lanes:
        if some is self:
            return self.none
        return Lanes(self.mask ^ some.mask) if some.count else self

    def pick(self, value: Value) -> NDArray[Any]:
        """An entry for each of these lanes."""
        if not varies(value):
            return np.full(self.count, value)
        picked: NDArray[Any] = value if self.full else value[self.numbers]
        return picked

    def spread(self, picked: NDArray[Any]) -> NDArray[Any]:
        """Undoes `pick` along the last axis. The other lanes get zeros."""
        if self.full:
            return picked
        value = np.zeros((*picked.shape[:-1], len(self.mask)), picked.dtype)
        value[..., self.numbers] = picked
        return value


class Strand:
    """Threads with one program counter. `lanes` are those that the enclosing conditions let in.

    `slots` hold every index, scalar and buffer. `branches` has, for each enclosing `kernel.if`, the
    lanes that reached it and those that take its `else`. `stalled` are the lanes that cannot go on.
    """

    def __init__(self, wave: Wave, slots: list[Any]) -> None:
        self.wave = wave
        self.slots = slots
        self.position = 0
        self.lanes = self.stalled = Lanes(np.ones(wave.size, bool))
        self.branches: list[tuple[Lanes, Lanes]] = []

    @property
    def members(self) -> Lanes:
        return self.branches[0][0] if self.branches else self.lanes

    def part(self, mask: Mask) -> Strand:
        """A strand that goes on from here with only some of the threads."""
        part = copy.copy(self)
        part.slots = [held.fork() if hasattr(held, "fork") else held for held in self.slots]
        part.lanes = self.lanes.where(mask)
        part.branches = [(outer.where(mask), rest.where(mask)) for outer, rest in self.branches]
        return part

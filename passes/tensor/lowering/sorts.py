"""A sort is a bitonic network: a fixed sequence of exchanges between pairs of elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from fuser.dialects.dtypes import DType, Number
from fuser.dialects.index import TRUE, Expr, equal, less
from fuser.dialects.tensor.ordered import OrderedOp, SortOp
from fuser.passes.iterdomain import values
from fuser.passes.iterdomain.schedule import Stage
from fuser.passes.iterdomain.values import Value
from fuser.passes.tensor.graph import elements
from fuser.passes.tensor.lowering.networks import (
    HELD_BYTES,
    VECTOR,
    Network,
    Spread,
    columns,
    half_of,
    most_held,
    powers,
)

SORTED_BYTES = 32 << 10
"""The most that goes through shared memory at once."""
SORTING_THREADS = SORTED_BYTES // HELD_BYTES
BUSY = 1024
"""A sort with fewer threads than this for each multiprocessor halves what a thread holds."""
FEWEST_HELD = 4
"""It does not go below so many elements, which make one vector."""


def longest_sort(op: OrderedOp) -> int:
    """The most elements of the axis that one block of threads can sort."""
    return SORTING_THREADS * most_held(op)


def largest_keys(dtypes: Sequence[DType]) -> list[Number]:
    """The keys that come after all others, with which a sort is padded."""
    return [math.nan if len(dtypes) == 1 and t.kind == "f" else t.limits[1] for t in dtypes]


def exchange(
    apply: Callable[..., Any], own: Sequence[Any], other: Sequence[Any], is_first: Any, dtype: DType
) -> list[Any]:
    """Of two tuples of keys, the lesser where `is_first` holds, and else the greater."""
    if len(own) == 1:  # One NaN goes last: `fmin` drops it, and `max` keeps it.
        lesser = apply("fmin" if dtype.kind == "f" else "min", *own, *other)
        return [apply("where", is_first, lesser, apply("max", *own, *other))]
    is_less = apply("lt", own[-1], other[-1])
    for a, b in zip(own[-2::-1], other[-2::-1], strict=True):
        is_less = apply("or", apply("lt", a, b), apply("and", apply("eq", a, b), is_less))
    stays = apply("eq", is_less, is_first)
    return [apply("where", stays, a, b) for a, b in zip(own, other, strict=True)]


def _in_half(place: Expr, distance: int, half: Expr | int, mirrored: bool = False) -> Expr:
    """Where `place` would lie if it were in that `half` of its run of twice `distance`.

    If `mirrored`, it is counted from the other end of the half.
    """
    inner = distance - 1 - place % distance if mirrored else place % distance
    return place // (2 * distance) * (2 * distance) + half * distance + inner


class Sort(Network[SortOp]):
    def spread(self, widest: int) -> Spread:
        """Where the blocks are too few to fill the device, more threads each hold less."""
        op = self.op
        held, most = min(most_held(op), op.block), SORTING_THREADS
        wanted = BUSY * self.schedule.target.multiprocessors
        if held > FEWEST_HELD and elements(op.args[0]) // held < wanted:
            held, most = held // 2, most * 2
        return Spread(held, min(columns(op) * op.block // held, most))

    def padded(self, parts: Sequence[Value], inside: Expr) -> Sequence[Value]:
        fills = zip(parts, largest_keys([x.dtype for x in parts]), strict=True)
        padded = [
            values.apply("where", values.test(inside), x, values.constant(fill, x.dtype))
            for x, fill in fills
        ]
        return parts if inside is TRUE else padded

    def places(self, position: Expr) -> tuple[Expr, Expr]:
        keep = self.op.keep or self.op.block
        return self.number * keep + self.place, less(self.place, keep)

    def compute(self, stage: Stage) -> Sequence[Value]:
        op = self.op
        for run in powers(op.block // 2 if op.merges else 1, op.block):
            for distance in reversed([*powers(1, 2 * run)]):
                stage = self._compare(stage, distance, mirrored=distance == run and not op.merges)
        return stage.read_all()

    def _compare(self, stage: Stage, distance: int, mirrored: bool) -> Stage:
        """One step of the network. A partner in another thread comes through shared memory."""
        thread, register, dtype = self.thread, self.register, stage.dtypes[0]
        if distance < self.held:
            half = half_of(register, distance)
            other = self.read(stage, thread, _in_half(register, distance, 1 - half, mirrored))
        else:
            half = half_of(thread, distance := distance // self.held)
            partner = _in_half(thread, distance, 1 - half, mirrored)
            offered = self.stage("offered", stage.read_all(), vector=VECTOR // 4, memory="shared")
            theirs = self.read(offered, partner, register)
            fetched = self.stage("fetched", theirs, vector=VECTOR // 4)
            other = self.read(fetched, thread, self.held - 1 - register if mirrored else register)
        is_first = values.test(equal(half, 0))
        return self.stage(
            "exchanged", exchange(values.apply, stage.read_all(), other, is_first, dtype)
        )

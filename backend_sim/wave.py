"""A launch runs as a series of waves. The blocks of a wave are resident together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fuser.backend_sim.lanes import Ints, Lanes, Mask, Value, varies
from fuser.backend_sim.ordering import SLOT, SLOT_BITS, Ordering
from fuser.backend_sim.shadow import Shadow
from fuser.backend_sim.traffic import Traffic
from fuser.dialects.errors import SanitizerError
from fuser.dialects.index import evaluate
from fuser.dialects.kernel.control import Launch

T = TypeVar("T")


class Grid:
    """One launch. Blocks are numbered as in CUDA, x first, so a cluster's are in a row."""

    def __init__(self, launch: Launch, symbols: Mapping[str, int], traffic: Traffic | None) -> None:
        self.launch, self.symbols, self.traffic = launch, symbols, traffic
        self.shape = tuple(max(int(evaluate(extent, symbols)), 0) for extent in launch.grid)
        self.clusters = math.prod(self.shape)
        self.blocks = self.clusters * launch.cluster

    @cached_property
    def order(self) -> Ordering:
        return Ordering(self.blocks, self.launch.threads)

    def describe_block(self, block: int) -> str:
        cluster, rank = divmod(int(block), self.launch.cluster)
        where = _point(cluster, self.shape)
        return f"block {rank} of cluster {where}" if self.launch.cluster > 1 else f"block {where}"

    def describe(self, agent: int) -> str:
        block = int(agent) >> SLOT_BITS
        if block >= self.blocks:
            return self.order.streams[block - self.blocks]
        return f"thread {_point(agent & SLOT, self.launch.block)} of {self.describe_block(block)}"


def _coordinates(numbers: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return np.unravel_index(numbers, shape, order="F")


def _point(number: int, shape: tuple[int, ...]) -> str:
    return str(tuple(map(int, _coordinates(number, shape))))


class Wave:
    """Whole clusters. Lane `i * threads + t` is thread t of `blocks[i]`, and i is its `place`."""

    def __init__(self, grid: Grid, clusters: Ints) -> None:
        self.grid, self.order = grid, grid.order
        self.threads, self.cluster = grid.launch.threads, grid.launch.cluster
        self.blocks = (clusters[:, None] * self.cluster + np.arange(self.cluster)).ravel()
        self.size = len(self.blocks) * self.threads
        self.place, self.thread = np.divmod(np.arange(self.size), self.threads)
        self.agents = self.blocks[self.place] << SLOT_BITS | self.thread
        self.shadows: list[Shadow] = []
        """Those of its shared memory."""
        self.regions: dict[object, Any] = {}
        self._parts: dict[Callable[[Wave], Any], Any] = {}

    def __getitem__(self, kind: Callable[[Wave], T]) -> T:
        """This wave's one instance of some state, such as its barriers, made on first use."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        part: T = self._parts[kind]
        return part

    def variables(self) -> list[Any]:
        """The values of the launch's variables, in its order. One that is uniform is an int."""
        clusters, ranks = np.divmod(self.blocks, self.cluster)
        of_blocks = [*_coordinates(clusters, self.grid.shape), ranks]
        of_threads = _coordinates(np.arange(self.threads), self.grid.launch.block)
        return [
            values[chosen] if np.count_nonzero(values != values[0]) else int(values[0])
            for group, chosen in ((of_blocks, self.place), (of_threads, self.thread))
            for values in group
        ]

    def by_block(self, lanes: Lanes) -> Iterator[tuple[int, Ints]]:
        """The place of each block that has some of `lanes`, and the numbers of those threads."""
        for place, row in enumerate(lanes.mask.reshape(-1, self.threads)):
            threads = row.nonzero()[0]
            if len(threads):
                yield place, threads

    def cohorts(self, lanes: Lanes, *values: Value) -> Iterator[tuple[int, Ints, Sequence[Any]]]:
        """Like `by_block`, but apart for each choice of `values`, which it gives too."""
        for place, threads in self.by_block(lanes):
            while len(threads):
                numbers, same = place * self.threads + threads, np.ones(len(threads), bool)
                chosen = [int(value[numbers[0]]) if varies(value) else value for value in values]
                for value, first in zip(values, chosen, strict=True):
                    if varies(value):
                        same &= value[numbers] == first
                yield place, threads[same], chosen
                threads = threads[~same]

    def groups(self, mask: Mask, size: int) -> Mask:
        """Which aligned runs of `size` threads have a lane of `mask`, by block and run."""
        rows = mask.reshape(-1, self.threads)
        if self.threads % size:
            padded = np.zeros((len(rows), self.threads + -self.threads % size), bool)
            padded[:, : self.threads] = rows
            rows = padded
        return np.asarray(rows.reshape(len(rows), -1, size).any(2))

    def ungroup(self, groups: Mask, size: int) -> Mask:
        """The lanes of the runs of `size` threads that `groups` marks, by block and run."""
        return groups.repeat(size, 1)[:, : self.threads].ravel()

    def whole(self, lanes: Lanes, size: int) -> Mask:
        """Which runs of `size` threads are among `lanes`. It is a fault if one is only in part."""
        present = self.groups(lanes.mask, size)
        if not lanes.full:
            absent = self.ungroup(present, size) & ~lanes.mask
            if absent.any():
                problem = f"does not reach it with the others of its {size} threads"
                raise self.fault("divergent", absent.argmax(), problem)
        return present

    def peers(self, lanes: Lanes, ranks: Any) -> Ints:
        """For each of `lanes`, the place of the block of that rank in its cluster."""
        ranks, places = lanes.pick(ranks), lanes.pick(self.place)
        stray = (ranks < 0) | (ranks >= self.cluster)
        if stray.any():
            problem = f"names block {ranks[stray][0]} of a cluster of {self.cluster}"
            raise self.fault("out of bounds", lanes.numbers[stray][0], problem)
        found: Ints = places - places % self.cluster + ranks
        return found

    def fault(self, kind: str, lane: Any, problem: str) -> SanitizerError:
        return SanitizerError(f"{kind}: {self.grid.describe(self.agents[lane])} {problem}")

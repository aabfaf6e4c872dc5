"""A block must outlive each access to its shared memory by a peer or an asynchronous op."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from fuser.backend_sim.lanes import Ints
from fuser.backend_sim.wave import Wave
from fuser.dialects.errors import SanitizerError
from fuser.dialects.op import Op


class Visits:
    """For each block of a wave, the last time that each peer or asynchronous op touched it."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.latest: dict[int, dict[int, tuple[int, Op]]] = defaultdict(dict)

    def add(self, op: Op, places: Ints | list[int], agents: Ints | list[int]) -> None:
        visit = self.wave.order.now, op
        for place, agent in zip(
            np.asarray(places).tolist(), np.asarray(agents).tolist(), strict=True
        ):
            self.latest[place][agent] = visit

    def check(self) -> None:
        """At the end of a wave: some thread of each block has seen each visit end."""
        wave = self.wave
        for place, visits in self.latest.items():
            block = int(wave.blocks[place])
            agents, times = np.array(list(visits)), np.array([time for time, _ in visits.values()])
            clock = wave.order.release(block, np.arange(wave.threads))
            known = clock.knows(agents, times, shared=True)
            if not known.all():
                agent = int(agents[known.argmin()])
                op, grid = visits[agent][1], wave.grid
                problem = f"{grid.describe_block(block)} may exit while {grid.describe(agent)}"
                message = f"{op.name}: early exit: {problem} still uses its shared memory"
                raise SanitizerError(message, op.where)

"""Counts what a kernel asks of the memory system, so that it can be tuned without a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fuser.backend_sim.lanes import Ints
from fuser.backend_sim.ordering import SLOT
from fuser.dialects.target import WARP

SECTOR = 32
BANKS, BANK_BYTES = 32, 4


@dataclass
class Traffic:
    """Totals over launches. A sector is 32 bytes of global memory; each request counts its own.

    A bank conflict is one more pass over shared memory than a request would need at best.
    """

    sectors_read: int = 0
    sectors_written: int = 0
    bank_conflicts: int = 0

    def count_global(self, threads: Ints, addresses: Ints, writes: bool) -> None:
        sectors = len(_pairs(threads // WARP, addresses // SECTOR)[0])
        if writes:
            self.sectors_written += sectors
        else:
            self.sectors_read += sectors

    def count_shared(self, threads: Ints, addresses: Ints, size: int) -> None:
        """One pass serves as many adjacent lanes as could fill the banks."""
        word = max(size, BANK_BYTES)
        banks = BANKS * BANK_BYTES // word
        passes, words = _pairs(threads - (threads & SLOT) % banks, addresses // word)
        passes = np.unique(passes, return_inverse=True)[1]
        load = np.bincount(passes * banks + words % banks, minlength=(passes.max() + 1) * banks)
        self.bank_conflicts += int((load.reshape(-1, banks).max(1) - 1).sum())


def _pairs(first: Ints, second: Ints) -> Ints:
    """The distinct pairs, as two rows."""
    return np.unique(np.stack(np.broadcast_arrays(first, second)), axis=1)

"""The few numbers that the heuristics aim for. Autotuning tries each of `KNOBS`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Knobs:
    threads: int = 256
    """In a block, where the shape leaves the choice."""
    in_flight: int = 64
    """Bytes that a thread loads before it uses any."""
    held: int = 32 << 10
    """Bytes of a long row that one block of a cluster keeps on chip."""
    in_registers: int = 128
    """The most bytes of a row that a thread keeps; more go to shared memory."""
    occupancy: int = 1024
    """Threads on each multiprocessor that a reduction spreads out to reach."""
    spare: int = 0
    """Registers that a thread may use besides those for its data; 0 for any number."""
    prefetch: int = 3
    """Buffers for the rows that a block walks through in turn."""


KNOBS = (
    Knobs(),
    Knobs(threads=128),
    Knobs(in_flight=32, prefetch=2),
    Knobs(threads=128, in_flight=128, occupancy=512),
    Knobs(threads=512, occupancy=2048, held=64 << 10),
    Knobs(in_registers=64, held=64 << 10, prefetch=1),
)

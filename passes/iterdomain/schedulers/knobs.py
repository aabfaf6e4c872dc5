"""The few numbers that the heuristics aim for. Autotuning tries each of `KNOBS`."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Knobs:
    threads: int = 256
    """In a block, where the shape leaves the choice."""
    in_flight: int = 32
    """Bytes that a thread loads before it uses any."""
    in_registers: int = 64
    """The most bytes of a row that a thread keeps in registers."""
    in_shared: int = 256
    """Bytes of a longer row that a thread keeps in shared memory."""
    held: int = 32 << 10
    """Bytes of a still longer row that each block of a cluster keeps."""
    occupancy: int = 1024
    """Threads on each multiprocessor that a reduction spreads out to reach."""
    share: int = 256 << 10
    """Bytes that a block reads of a reduction that is finished by a later launch."""
    prefetch: int = 2
    """Buffers for the rows that a block walks through in turn."""
    runner_up: int = 0
    """How many tiles of a chain that seem faster are passed over."""


KNOBS = (
    Knobs(),
    Knobs(threads=128, in_shared=128, runner_up=1),
    Knobs(in_flight=64, prefetch=3, share=1 << 20, runner_up=2),
    Knobs(threads=128, in_flight=64, in_registers=128, held=64 << 10, runner_up=3),
    Knobs(threads=512, occupancy=2048, held=16 << 10, runner_up=4),
    Knobs(in_flight=16, in_registers=32, share=128 << 10, runner_up=5),
)

"""The meaning of each op. Importing this package registers them all with `translate`."""

from fuser.backend_sim.ops import atomics, barriers, control, memory, queues, scalars

__all__ = ["atomics", "barriers", "control", "memory", "queues", "scalars"]

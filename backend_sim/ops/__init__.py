"""The meaning of each op. Importing this package registers them all with `translate`.

The layouts of TMA and of matrix descriptors are written here from the PTX manual, in byte
addresses. They share no code with the passes that emit those ops, so a slip in either shows as a
wrong result.
"""

from fuser.backend_sim.ops import (  # noqa: F401
    allocation,
    atomics,
    barriers,
    control,
    fences,
    mbarriers,
    memory,
    products,
    queues,
    scalars,
    tma,
    warpgroups,
)

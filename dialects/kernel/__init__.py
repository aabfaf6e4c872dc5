"""The kernel dialect says what one thread does: loops, conditions, accesses and synchronisation.

A buffer is addressed by one index, in elements from its element 0. State that changes lives in
local buffers, so loops and conditions have no results. Arithmetic is the `scalar` ops'.
"""

from xdsl.ir import Dialect

from fuser.dialects.kernel import control, hopper, memory, sync
from fuser.dialects.target import TargetAttr

Kernel = Dialect(
    "kernel", [*control.OPS, *memory.OPS, *sync.OPS, *hopper.OPS], [TargetAttr, *hopper.ATTRIBUTES]
)

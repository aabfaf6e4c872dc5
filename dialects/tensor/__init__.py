"""The tensor dialect says what is computed: pure SSA on whole arrays.

Broadcasts and casts are explicit. An extent is a constant, or an expression of symbols that is at
least 1 in every call. A layout matters only on a function's arguments and results.
"""

from xdsl.ir import Dialect

from fuser.dialects.op import Property
from fuser.dialects.tensor import compute, host, ordered, views
from fuser.dialects.types import ArrayType

Tensor = Dialect(
    "tensor", [*host.OPS, *compute.OPS, *ordered.OPS, *views.OPS], [ArrayType, Property]
)

"""The index algebra: integer expressions that know their range and simplify as they are built."""

from fuser.dialects.index.algebra import (
    add,
    ceildiv,
    divides,
    maximum,
    minimum,
    multiply,
    product,
    total,
    xor,
)
from fuser.dialects.index.conditions import all_of, conjuncts, equal, holds_for_all, less
from fuser.dialects.index.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Var,
    bounded,
    const,
    expr,
    loop_var,
    symbol,
)
from fuser.dialects.index.walk import (
    estimate,
    evaluate,
    flatten,
    is_size,
    row_major,
    stride_of,
    substitute,
    unflatten,
)

__all__ = [
    "FALSE", "ONE", "TRUE", "ZERO", "Const", "Expr", "Var", "add", "all_of", "bounded", "ceildiv",
    "conjuncts", "const", "divides", "equal", "estimate", "evaluate", "expr", "flatten",
    "holds_for_all", "is_size", "less", "loop_var", "maximum", "minimum", "multiply", "product",
    "row_major", "stride_of", "substitute", "symbol", "total", "unflatten", "xor",
]  # fmt: skip

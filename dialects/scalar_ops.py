"""The one table of scalar ops: type rule, NumPy meaning, CUDA form and error bound."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dialects.dtypes import BOOL, DType

_TESTS = "eq ne lt le gt ge isnan isinf isfinite signbit"


def result_dtype(op: str, dtypes: Sequence[DType]) -> DType:
    return BOOL if op in _TESTS.split() else dtypes[-1]

"""Turns a NumPy function into a tensor-level program, by running it on stand-ins."""

from fuser.tracing import contractions, creation, elementwise, indexing, reductions, shapes
from fuser.tracing.trace import Spec, Traced, trace
from fuser.tracing.tree import leaves, map_leaves

__all__ = [
    "Spec", "Traced", "contractions", "creation", "elementwise", "indexing", "leaves",
    "map_leaves", "reductions", "shapes", "trace",
]  # fmt: skip
